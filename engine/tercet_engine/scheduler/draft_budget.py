"""How many drafts each reply gets: as many as make a step yield tokens fastest.

A draft lengthens the step for every reply in it. So no reply may fall more than a little behind
where it would be with no drafts at all, by the cost model and the drafts' chances.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from tercet_engine.scheduler.cost_model import CostModel
from tercet_engine.types.plan import Decode, Offer

_TOLERATED_LOSS = 0.02
_CROWDED = 0.9  # the chance that a first draft would need, at which none is looked for


class Allotment(NamedTuple):
    counts: Sequence[int]
    gains: Sequence[float]
    """The time that each reply can expect to save, in steps with no drafts. It may be negative."""


class DraftBudget:
    def __init__(self, cost_model: CostModel) -> None:
        self._cost = cost_model
        self._gains: dict[int, float] = {}  # of each request's steps so far

    def is_crowded(self, decodes: Sequence[Decode]) -> bool:
        """Whether the step is so bound by arithmetic that a draft costs what its token would."""
        positions = _positions(decodes)
        cheapest = self._one_more(len(decodes), max(positions), 1)
        return cheapest * len(decodes) > _CROWDED * self._plain(positions)

    def gain(self, decodes: Sequence[Decode], offer: Offer, index: int) -> float:
        """What one reply could save by this offer, if no other had drafts or had to be spared."""
        offers = [offer if at == index else Offer() for at in range(len(decodes))]
        return self._best(decodes, offers, len(offer.chances), None).gains[index]

    def allot(self, decodes: Sequence[Decode], offers: Sequence[Offer], rows: int) -> Allotment:
        leads = [
            self._gains.get(d.request.id, 0) + _TOLERATED_LOSS * len(d.output) for d in decodes
        ]
        return self._best(decodes, offers, rows, leads)

    def settle(self, decodes: Sequence[Decode], allotment: Allotment) -> None:
        for decode, gain in zip(decodes, allotment.gains, strict=True):
            self._gains[decode.request.id] = self._gains.get(decode.request.id, 0) + gain

    def forget(self, request_ids: Collection[int]) -> None:
        for request_id in request_ids:
            self._gains.pop(request_id, None)

    def _best(
        self,
        decodes: Sequence[Decode],
        offers: Sequence[Offer],
        rows: int,
        leads: Sequence[float] | None,
    ) -> Allotment:
        """It adds the likeliest drafts one by one. With experts, a later one may cost less."""
        positions, size = _positions(decodes), len(decodes)
        time = plain = self._plain(positions)
        counts, accepted, best_rate = [0] * size, [0.0] * size, size / plain
        best = Allotment(counts[:], accepted[:])
        drafts = [(chance, at) for at, offer in enumerate(offers) for chance in offer.chances]
        for step_rows, (chance, at) in enumerate(sorted(drafts, reverse=True)[:rows], size):
            counts[at] += 1
            accepted[at] += chance
            time += self._one_more(step_rows, positions[at], counts[at]) + offers[at].cost
            if (rate := (size + sum(accepted)) / time) > best_rate:
                gains = [1 + each - time / plain for each in accepted]
                if leads is None or min(map(float.__add__, gains, leads)) >= 0:
                    best, best_rate = Allotment(counts[:], gains), rate
        return best

    def _plain(self, positions: Sequence[int]) -> float:
        attention = sum([self._cost.attend(position, 1) for position in positions])
        return self._cost.decode(len(positions)) + attention

    def _one_more(self, step_rows: int, position: int, own_rows: int) -> float:
        cost = self._cost
        attention = cost.attend(position, own_rows + 1) - cost.attend(position, own_rows)
        return cost.decode(step_rows + 1) - cost.decode(step_rows) + attention + cost.per_draft


def _positions(decodes: Sequence[Decode]) -> list[int]:
    return [len(decode.request.prompt) + len(decode.output) for decode in decodes]
