"""One order of priority, which decides both who is admitted next and who is preempted."""

from bisect import bisect_left, insort
from collections.abc import Container, Iterable, Mapping
from operator import attrgetter
from typing import TypeAlias

from tercet_engine.scheduler.sequence import SequenceState

SortKey: TypeAlias = tuple[bool, int, int]
"""Lower goes first: whether it has stalled, how many of its group run ahead of it, and its arrival.

A group is the `n` replies of one request. So every request runs one reply before any runs two.
"""

_arrival = attrgetter("arrival")


class Priority:
    """The running sequences at one moment, in order of priority."""

    def __init__(self, running: Iterable[SequenceState]) -> None:
        self.running_by_group: dict[int, int] = {}
        self._by_key: dict[SortKey, SequenceState] = {}
        for sequence in sorted(running, key=_arrival):
            key = self._key_if_admitted(sequence)
            self._by_key[key] = sequence
            self.running_by_group[sequence.request.group] = key[1] + 1

    def lowest(self) -> SequenceState:
        return self._by_key[max(self._by_key)]

    def below(self, candidate: SequenceState) -> list[SequenceState]:
        """The running sequences with a lower priority than the candidate, lowest first."""
        its_key = self._key_if_admitted(candidate)
        keys = sorted((key for key in self._by_key if key > its_key), reverse=True)
        return [self._by_key[key] for key in keys]

    def _key_if_admitted(self, sequence: SequenceState) -> SortKey:
        ahead = self.running_by_group.get(sequence.request.group, 0)
        return sequence.stalled and sequence.paused, ahead, sequence.arrival


class WaitingQueue:
    """The waiting sequences. Finding the first takes no longer when there are many."""

    def __init__(self) -> None:
        self._by_id: dict[int, SequenceState] = {}
        self._by_group: dict[int, list[SequenceState]] = {}  # each in order of arrival
        self._heads: list[SequenceState] = []  # the first of each group, in order of arrival

    def __len__(self) -> int:
        return len(self._by_id)

    def get(self, request_id: int) -> SequenceState | None:
        return self._by_id.get(request_id)

    def add(self, sequence: SequenceState) -> None:
        self._by_id[sequence.request.id] = sequence
        group = self._by_group.setdefault(sequence.request.group, [])
        insort(group, sequence, key=_arrival)
        if group[0] is sequence:
            if len(group) > 1:
                _remove(self._heads, group[1])
            insort(self._heads, sequence, key=_arrival)

    def __delitem__(self, request_id: int) -> None:
        sequence = self._by_id.pop(request_id)
        group = self._by_group[sequence.request.group]
        if _remove(group, sequence) == 0:
            _remove(self._heads, sequence)
            if group:
                insort(self._heads, group[0], key=_arrival)
            else:
                del self._by_group[sequence.request.group]

    def first(self, running: Mapping[int, int], skipped: Container[int]) -> SequenceState | None:
        """The one that would have the highest priority. Both arguments are by group."""
        candidates = []
        for head in self._heads:
            if head.request.group in skipped:
                continue
            if head.request.group not in running:
                return head
            candidates.append(head)
        return min(candidates, key=lambda head: running[head.request.group], default=None)


def _remove(ordered: list[SequenceState], sequence: SequenceState) -> int:
    index = bisect_left(ordered, sequence.arrival, key=_arrival)
    del ordered[index]
    return index
