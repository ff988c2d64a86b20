"""Which running sequences give way, when blocks run out or the batch is full."""

from collections.abc import Iterable
from operator import attrgetter
from typing import TypeAlias

from tercet_engine.scheduler.sequence import SequenceState

SortKey: TypeAlias = tuple[bool, int, float]
"""The highest gives way first: whether it has stalled, how many of its group run ahead of it, and
its turn. Nothing preempts a sequence with a lower key, so no two can preempt each other.
"""


class PreemptionOrder:
    """The running sequences at one moment."""

    def __init__(self, running: Iterable[SequenceState]) -> None:
        self.running_by_group: dict[int, int] = {}
        self._by_key: dict[SortKey, SequenceState] = {}
        for sequence in sorted(running, key=attrgetter("turn")):
            key = self._key_if_admitted(sequence)
            self._by_key[key] = sequence
            self.running_by_group[sequence.request.group] = key[1] + 1

    def first_victim(self) -> SequenceState:
        return self._by_key[max(self._by_key)]

    def victims_of(self, candidate: SequenceState) -> list[SequenceState]:
        """Those that a waiting sequence may preempt, in order."""
        its_key, client = self._key_if_admitted(candidate), candidate.request.client
        keys = sorted((key for key in self._by_key if key > its_key), reverse=True)
        is_served = keys and any(s.request.client.id == client.id for s in self._by_key.values())

        def gives_way(key: SortKey) -> bool:
            (stalled, _, turn), other = key, self._by_key[key].request.client
            if other.id == client.id:
                return stalled or other.priority >= client.priority
            # Another client's running replies are its fair share, even if they are one request's.
            return stalled or turn > candidate.turn or not is_served

        return [self._by_key[key] for key in keys if gives_way(key)]

    def _key_if_admitted(self, sequence: SequenceState) -> SortKey:
        ahead = self.running_by_group.get(sequence.request.group, 0)
        return sequence.stalled and sequence.paused, ahead, sequence.turn
