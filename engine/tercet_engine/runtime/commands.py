"""The messages between Trio and the step thread: commands go to it, and reports come back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from tercet_engine.types.plan import StepOutput
from tercet_engine.types.statistics import Statistics


class Add(NamedTuple):
    requests: Sequence[Any]
    credit: int


class Grant(NamedTuple):
    request_id: int
    credit: int


class MarkStalled(NamedTuple):
    request_ids: Sequence[int]


class Release(NamedTuple):
    request_ids: Sequence[int]


class Isolate(NamedTuple):
    """This request may have crashed another replica, so it steps alone until it has output."""

    request_id: int


@dataclass
class DeviceTask:
    """A short piece of work for the device between two steps, such as a vision encoder's layer."""

    work: Callable[[], object]
    on_done: Callable[[], None]
    cancelled: bool = False
    crashes: int = 0
    result: Any = None
    error: Exception | None = None


class Resume(NamedTuple):
    """The workers have been replaced, and `attach` points the device at the new ones."""

    attach: Callable[[], None]


class Stop(NamedTuple):
    pass


Command: TypeAlias = Add | Grant | MarkStalled | Release | Isolate | DeviceTask | Resume | Stop


class Report(NamedTuple):
    """Sent once in each iteration of the step loop, after planning and before computing."""

    output: StepOutput
    freed: Sequence[int]
    """Requests that have ended or been released, and whose blocks are now free."""
    scheduled: Sequence[int]
    """Requests in the step that starts now."""
    busy: bool
    """If not, the thread sleeps until the next command."""
    statistics: Statistics
    block_counts: Mapping[int, int]
