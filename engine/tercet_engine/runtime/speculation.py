"""Speculative decoding: drafters propose tokens, and the step that follows verifies them.

A draft token is accepted only if it is the very token that was sampled at its position. So drafts
change how many steps a reply takes, and never its tokens, at any temperature.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Protocol

from tercet_engine.scheduler.cost_model import CostModel
from tercet_engine.scheduler.draft_budget import DraftBudget
from tercet_engine.scheduler.scheduler import Scheduler
from tercet_engine.types.plan import Decode, Offer, Plan


class Drafter(Protocol):
    """A source of draft tokens, on the step thread. A reply may grow a lot between two calls."""

    def observe(self, plan: Plan) -> None:
        """It is shown every step that is planned, with or without room for drafts."""
        return

    def offer(self, decode: Decode, batch_size: int) -> Offer:
        """It must be cheap. Where steps overlap, the output may still lack its newest token."""

    def propose(self, decodes: Sequence[Decode]) -> Mapping[int, Sequence[int]]:
        """By request id, up to `max_drafts` tokens to follow each output. Any may be left out.

        It has just made an offer to each of these, and no other step is in flight.
        """

    def forget(self, request_ids: Collection[int]) -> None:
        """Free what is kept for these requests, which have ended."""

    def reset_cache(self) -> None:
        """The workers have been replaced, so what it kept on the device is gone."""
        return


class Speculation:
    """Each reply takes the best of the drafters' offers, as far as the budget finds that it pays.

    With `always`, a reply takes at least one draft, whatever that costs.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        drafters: Sequence[Drafter],
        cost_model: CostModel,
        *,
        always: bool = False,
    ) -> None:
        self._scheduler = scheduler
        self._drafters = drafters
        self._budget = DraftBudget(cost_model)
        self._always = always

    def add_drafts(self, in_flight: list[Plan]) -> Plan:
        """Replace the newest plan, which is not launched yet, by one with drafts, and return that.

        Drafts must follow the token that an earlier step is still sampling. If there is such a
        step, the plan is withdrawn instead, and the result is empty.
        """
        *earlier, plan = in_flight
        for drafter in self._drafters:
            drafter.observe(plan)
        rows, decodes = self._scheduler.room_for_drafts(plan)
        if not rows or (self._budget.is_crowded(decodes) and not self._always):
            return plan
        drafters, offers = zip(*[self._choose(decodes, at) for at in range(len(plan))], strict=True)
        allotment = self._budget.allot(decodes, offers, rows)
        counts = allotment.counts
        if self._always:
            counts = _at_least_one(counts, offers, rows)
        # A reply with drafts in flight is not in this plan, and would miss every other step.
        if earlier and (any(counts) or any(chunk.drafts for chunk in earlier[0].chunks)):
            self._scheduler.rollback(in_flight.pop())
            return Plan()
        if any(counts):
            self._budget.settle(decodes, allotment)
            spare = (rows - sum(counts)) // sum(map(bool, counts))
            drafts = _propose(zip(drafters, decodes, offers, counts, strict=True), spare)
            in_flight[-1] = self._scheduler.with_drafts(plan, drafts)
        return in_flight[-1]

    def forget(self, request_ids: Collection[int]) -> None:
        self._budget.forget(request_ids)
        for drafter in self._drafters:
            drafter.forget(request_ids)

    def reset_cache(self) -> None:
        for drafter in self._drafters:
            drafter.reset_cache()

    def _choose(self, decodes: Sequence[Decode], index: int) -> tuple[Drafter, Offer]:
        offers = [(each, each.offer(decodes[index], len(decodes))) for each in self._drafters]
        first, *others = [pair for pair in offers if pair[1].chances] or offers[:1]
        if not others:
            return first
        return max(first, *others, key=lambda pair: self._budget.gain(decodes, pair[1], index))


def _at_least_one(counts: Sequence[int], offers: Sequence[Offer], rows: int) -> list[int]:
    """As far as the rows go."""
    raised, spare = [*counts], rows - sum(counts)
    for at in [at for at, offer in enumerate(offers) if offer.chances and not counts[at]][:spare]:
        raised[at] = 1
    return raised


def _propose(
    choices: Iterable[tuple[Drafter, Decode, Offer, int]], spare_rows: int
) -> dict[int, Sequence[int]]:
    """Each drafter is called once, so that a model can batch its replies."""
    taken = defaultdict[Drafter, list[Decode]](list)
    for drafter, decode, offer, count in choices:
        if count:
            taken[drafter].append(_with_limits(decode, offer, count, spare_rows))
    return {
        key: its for each, decodes in taken.items() for key, its in each.propose(decodes).items()
    }


def _with_limits(decode: Decode, offer: Offer, count: int, spare_rows: int) -> Decode:
    """A model's chances are an average, so it may go further while it is sure, or stop sooner."""
    most = min(count + min(spare_rows, 2 * count), decode.max_drafts) if offer.cost else count
    # Between the chances of the last draft that pays and of the first that does not.
    least = offer.chances[count - 1] * offer.chances[0] ** 0.25
    return decode._replace(max_drafts=most, min_chance=least)
