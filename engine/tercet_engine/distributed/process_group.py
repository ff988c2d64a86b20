"""Sets up torch.distributed among a model's workers."""

import os
from datetime import timedelta

import psutil
import torch
from torch import distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from tercet_engine.distributed import wire

_NEVER = timedelta(days=1)  # it is for the supervisor to say that a group has hung
_RENDEZVOUS_TIMEOUT = timedelta(minutes=5)


def open_store(host: str) -> TCPStore:
    """The rendezvous store. By default it would listen on every interface."""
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
        store=TCPStore(*store, timeout=_RENDEZVOUS_TIMEOUT),
        rank=rank,
        world_size=size,
        timeout=_NEVER,
    )
