"""What the ranks of a group compute together: with NCCL on GPUs, and with gloo on CPUs."""

import os
from collections.abc import Sequence
from datetime import timedelta

import psutil
import torch
from torch import Tensor, distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.nn import functional

from tercet_engine.distributed import wire

_NEVER = timedelta(days=1)  # it is for the supervisor to say that a group has hung
_TO_MEET = timedelta(minutes=5)


def open_store(host: str) -> TCPStore:
    """Where the ranks meet. Left to itself, a store would listen on every interface."""
    listener = wire.listen(host)
    port = listener.getsockname()[1]
    return TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def join(store: tuple[str, int], host: str, rank: int, size: int, device: torch.device) -> None:
    """`host` is the address that the other ranks reach this one at."""
    local = host.startswith("127.")
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == ("127.0.0.1" if local else host) for each in addresses):
            for variable in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
                if local or variable not in os.environ:
                    os.environ[variable] = name
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=TCPStore(*store, timeout=_TO_MEET),
        rank=rank,
        world_size=size,
        timeout=_NEVER,
    )


def total(x: Tensor) -> Tensor:
    """The sum of every rank's `x`."""
    if x.is_cuda:
        distributed.all_reduce(x := x.clone())
        return x
    # An all-reduce adds in an order that depends on a row's place in the batch.
    first, *others = _of_every_rank(x.float())
    return sum(others, first).to(x.dtype)


def side_by_side(widths: Sequence[int], x: Tensor) -> Tensor:
    """The first `widths[rank]` columns of each rank's `x`."""
    parts = _of_every_rank(functional.pad(x, (0, max(widths) - x.shape[1])))
    return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)


def from_first(x: Tensor) -> Tensor:
    """The first rank's `x`."""
    distributed.broadcast(x, 0)
    return x


def _of_every_rank(x: Tensor) -> list[Tensor]:
    parts = x.new_empty(distributed.get_world_size(), *x.shape)
    if x.is_cuda:
        distributed.all_gather(list(parts), x.contiguous())
    elif len(x):  # gloo gathers around a ring, which takes twice as long as this
        distributed.all_to_all_single(parts, x.expand_as(parts).contiguous())
    return list(parts)
