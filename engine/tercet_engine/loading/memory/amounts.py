"""The plain data of the memory budget."""

import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


def device_id(device: object) -> str:
    """It has the machine's name, as a worker may be on another."""
    return f"{socket.gethostname()}/{device}"


def gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


@dataclass(frozen=True)
class Estimate:
    """What a model that is not loaded will need."""

    least: Counter[str] = field(default_factory=Counter)
    """Bytes, by `device_id`."""
    sharing: Sequence[str] = ()
    """The devices on which it also takes a share of what is left, as a default KV cache does."""


@dataclass(frozen=True)
class Reserved:
    """The free memory that a load must leave to others."""

    unwritten: Mapping[str, int] = field(default_factory=dict)
    """The rest of the loaded models' caches, by `device_id`."""
    later_models: Sequence[Estimate] = ()
    """A default cache leaves room for those of them that can fit, in this order."""
    on_demand_models: Sequence[Estimate] = ()
    """These can take turns, so it then leaves room only for the largest that can fit."""
    request_bytes: int = 0
    """What a server may hold of its requests. A default cache leaves room for it."""
