"""The collectives of tensor parallelism: over NCCL on GPUs, and over gloo on CPUs."""

from collections.abc import Sequence

import torch
from torch import Tensor, distributed
from torch.nn import functional


def all_reduce(x: Tensor, *, exact: bool) -> Tensor:
    """The sum of every rank's `x`."""
    if x.is_cuda and not exact:
        distributed.all_reduce(x := x.clone())
        return x
    # A library's all-reduce adds in an order that depends on a row's position in the batch.
    first, *others = _of_every_rank(x.float())
    return sum(others, first).to(x.dtype)


def all_gather(widths: Sequence[int], x: Tensor) -> Tensor:
    """The first `widths[rank]` columns of each rank's `x`."""
    parts = _of_every_rank(functional.pad(x, (0, max(widths) - x.shape[1])))
    return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)


def _of_every_rank(x: Tensor) -> list[Tensor]:
    parts = x.new_empty(distributed.get_world_size(), *x.shape)
    if x.is_cuda:
        distributed.all_gather(list(parts), x.contiguous())
    elif len(x):  # gloo gathers around a ring, which takes twice as long as this
        distributed.all_to_all_single(parts, x.expand_as(parts).contiguous())
    return list(parts)
