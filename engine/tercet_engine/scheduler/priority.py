"""One order of precedence, which decides both who starts next and who gives way."""

from bisect import bisect_left, insort
from collections.abc import Container, Iterable, Mapping
from operator import attrgetter
from typing import TypeAlias

from tercet_engine.scheduler.sequence import SequenceState

Rank: TypeAlias = tuple[bool, int, int]
"""Lower goes first: whether it has stalled, its place among its request's replies, and its turn.

So every request gets one reply going before any gets two.
"""

_turn = attrgetter("turn")


class Priority:
    """The ranks of the running sequences at one moment."""

    def __init__(self, running: Iterable[SequenceState]) -> None:
        self.running_in: dict[int, int] = {}  # by request
        self._ranked: dict[Rank, SequenceState] = {}
        for sequence in sorted(running, key=_turn):
            rank = self._rank_if_started(sequence)
            self._ranked[rank] = sequence
            self.running_in[sequence.request.group] = rank[1] + 1

    def last(self) -> SequenceState:
        return self._ranked[max(self._ranked)]

    def behind(self, newcomer: SequenceState) -> list[SequenceState]:
        """The running sequences that it outranks, the last of them first."""
        its_rank = self._rank_if_started(newcomer)
        ranks = sorted((rank for rank in self._ranked if rank > its_rank), reverse=True)
        return [self._ranked[rank] for rank in ranks]

    def _rank_if_started(self, sequence: SequenceState) -> Rank:
        place = self.running_in.get(sequence.request.group, 0)
        return sequence.lagging and sequence.paused, place, sequence.turn


class Queue:
    """The waiting sequences. Finding the first takes no longer when there are many."""

    def __init__(self) -> None:
        self._by_id: dict[int, SequenceState] = {}
        self._by_group: dict[int, list[SequenceState]] = {}  # each in order of turn
        self._heads: list[SequenceState] = []  # the first of each group, in order of turn

    def __len__(self) -> int:
        return len(self._by_id)

    def get(self, request_id: int) -> SequenceState | None:
        return self._by_id.get(request_id)

    def add(self, sequence: SequenceState) -> None:
        self._by_id[sequence.request.id] = sequence
        group = self._by_group.setdefault(sequence.request.group, [])
        insort(group, sequence, key=_turn)
        if group[0] is sequence:
            if len(group) > 1:
                _remove(self._heads, group[1])
            insort(self._heads, sequence, key=_turn)

    def __delitem__(self, request_id: int) -> None:
        sequence = self._by_id.pop(request_id)
        group = self._by_group[sequence.request.group]
        if _remove(group, sequence) == 0:
            _remove(self._heads, sequence)
            if group:
                insort(self._heads, group[0], key=_turn)
            else:
                del self._by_group[sequence.request.group]

    def first(self, running_in: Mapping[int, int], passed: Container[int]) -> SequenceState | None:
        """The one that would rank highest, leaving out the groups that are `passed`."""
        candidates = []
        for head in self._heads:
            if head.request.group in passed:
                continue
            if head.request.group not in running_in:
                return head
            candidates.append(head)
        return min(candidates, key=lambda head: running_in[head.request.group], default=None)


def _remove(ordered: list[SequenceState], sequence: SequenceState) -> int:
    index = bisect_left(ordered, sequence.turn, key=_turn)
    del ordered[index]
    return index
