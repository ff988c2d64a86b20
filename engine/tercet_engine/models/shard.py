"""Tensor parallelism: which part of a decoder each rank holds.

The mixers' heads, each MLP's intermediate dimension and the vocabulary are sharded, and the rest
is replicated. The embedding, mixer and MLP outputs are all-reduced; the logits, all-gathered.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tercet_engine.models import collectives
from tercet_engine.types.errors import LoadError
from tercet_kernels.interface import Operations, Rows
from tercet_kernels.quantized import GROUP

_MAX_ROWS = 2**26


class IndivisibleError(Exception):
    """Its message is what the model has that does not divide among the ranks."""


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1
    exact: bool = False
    """Whether the ranks' results must be added in one order even on GPUs."""

    def heads(self, total: int, kind: str = "heads", *, replicate: bool = False) -> Tensor:
        """This rank's heads. With `replicate` and too few heads, adjacent ranks share one."""
        if total % self.size and (self.size % total or not replicate):
            raise IndivisibleError(f"{total} {kind}")
        return total * self.rank // self.size + torch.arange(max(total // self.size, 1))

    def widths(self, total: int) -> list[int]:
        """Each rank's part of `total` columns, in whole quantization groups where possible."""
        if total < self.size:
            raise IndivisibleError(f"a matrix of {total} columns")
        unit = GROUP if total >= GROUP * self.size else 1
        starts = [total // unit * rank // self.size * unit for rank in range(self.size)]
        return [end - start for start, end in zip(starts, [*starts[1:], total], strict=True)]

    def own_slice(self, widths: Sequence[int]) -> slice:
        return slice(sum(widths[: self.rank]), sum(widths[: self.rank + 1]))

    def own_rows(self, total: int) -> Tensor:
        if total > _MAX_ROWS:  # even their indexes would not fit
            raise LoadError(f"not enough memory: config.json implies a matrix of {total} rows")
        return torch.arange(total)[self.own_slice(self.widths(total))]

    def all_reduce(self, ops: Operations[Rows], x: Rows, width: int) -> Rows:
        if self.size == 1:
            return x
        return ops.host_call(x, partial(collectives.all_reduce, exact=self.exact), width)

    def all_gather(self, ops: Operations[Rows], x: Rows, widths: Sequence[int]) -> Rows:
        if self.size == 1:
            return x
        return ops.host_call(x, partial(collectives.all_gather, widths), sum(widths))


UNSHARDED = Shard()
