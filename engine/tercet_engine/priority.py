"""One order of precedence, which decides both who starts next and who gives way."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from tercet_engine.sequence import Sequence


class Rank(NamedTuple):
    """Lower goes first."""

    stalled: bool
    place: int
    """Among the replies of its request. So every request gets one going before any gets two."""
    turn: int


class Standing:
    """The ranks at one moment."""

    def __init__(self, running: Iterable[Sequence]) -> None:
        self._running_in: Counter[int] = Counter()
        self._ranked: list[tuple[Rank, Sequence]] = []
        for sequence in sorted(running, key=lambda sequence: sequence.turn):
            self._ranked.append((self.rank_if_started(sequence), sequence))
            self._running_in[sequence.request.group] += 1
        self._ranked.sort(key=lambda entry: entry[0], reverse=True)

    def rank_if_started(self, sequence: Sequence) -> Rank:
        stalled = sequence.paused and sequence.lagging
        return Rank(stalled, self._running_in[sequence.request.group], sequence.turn)

    def first(self, waiting: Iterable[Sequence]) -> Sequence | None:
        places = self._running_in.get
        return min(waiting, key=lambda s: (places(s.request.group, 0), s.turn), default=None)

    def last(self) -> Sequence:
        return self._ranked[0][1]

    def behind(self, newcomer: Sequence) -> list[Sequence]:
        """The running sequences that it outranks, the last of them first."""
        its_rank = self.rank_if_started(newcomer)
        return [sequence for rank, sequence in self._ranked if rank > its_rank]
