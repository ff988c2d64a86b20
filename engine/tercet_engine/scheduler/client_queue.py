"""One client's waiting requests, by priority and then by arrival."""

from bisect import bisect_left, insort
from collections.abc import Container, Mapping
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from tercet_engine.types.encoding import EncoderRequest
from tercet_engine.types.plan import Request
from tercet_engine.types.speech import WindowRequest


class Queued(Protocol):
    @property
    def request(self) -> Request | EncoderRequest | WindowRequest: ...
    @property
    def arrival(self) -> int: ...


Entry = TypeVar("Entry", bound=Queued)

_order = attrgetter("request.client.priority", "arrival")


class ClientQueue(Generic[Entry]):
    """A group is the `n` replies of one request. Each request runs one reply before any runs two.

    Finding the first takes no longer when there are many.
    """

    def __init__(self) -> None:
        self._by_group: dict[int, list[Entry]] = {}
        self._heads: list[Entry] = []  # the first of each group

    def add(self, entry: Entry) -> None:
        group = self._by_group.setdefault(entry.request.group, [])
        insort(group, entry, key=_order)
        if group[0] is entry:
            if len(group) > 1:
                _remove(self._heads, group[1])
            insort(self._heads, entry, key=_order)

    def remove(self, entry: Entry) -> None:
        group = self._by_group[entry.request.group]
        if _remove(group, entry) == 0:
            _remove(self._heads, entry)
            if group:
                insort(self._heads, group[0], key=_order)
            else:
                del self._by_group[entry.request.group]

    def first(self, running: Mapping[int, int], skipped: Container[int]) -> Entry | None:
        """Both arguments are by group."""
        candidates = []
        for head in self._heads:
            if head.request.group in skipped:
                continue
            if head.request.group not in running:
                return head
            candidates.append(head)
        return min(candidates, key=lambda head: running[head.request.group], default=None)


def _remove(ordered: list[Entry], entry: Entry) -> int:
    index = bisect_left(ordered, _order(entry), key=_order)
    del ordered[index]
    return index
