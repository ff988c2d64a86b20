"""All that an engine's tasks need of what computes for them, wherever that is."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from tercet_engine.runtime.lease import OpenLease
from tercet_engine.runtime.leases import Leases
from tercet_engine.types.images import Tile

RunVisionStage = Callable[[int, Tile], Awaitable[Tile]]


class Core(NamedTuple):
    leases: Leases
    open_lease: OpenLease
    """That of `leases`, or a wrapper that keeps prefixes on disk."""
    run_vision_stage: RunVisionStage
    flush: Callable[[], Awaitable[None]]
    is_recovering: Callable[[], bool]
