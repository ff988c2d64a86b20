"""Speculative decoding: drafters propose tokens, and the step that follows verifies them.

A draft token is accepted only if it is the very token that was sampled at its position. So drafts
change how many steps a reply takes, and never its tokens, at any temperature.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from tercet_engine.scheduler.scheduler import Scheduler
from tercet_engine.types.plan import Decode, Plan


class Drafter(Protocol):
    """A source of draft tokens, on the step thread. A reply may grow a lot between two calls."""

    def can_draft(self, decode: Decode) -> bool:
        """It must be cheap. Where steps overlap, the output may still lack its newest token."""

    def propose(self, decodes: Sequence[Decode]) -> Mapping[int, Sequence[int]]:
        """By request id, up to `max_drafts` tokens to follow each output. Any may be left out.

        `can_draft` has just said yes to each of these, and no other step is in flight.
        """

    def forget(self, request_ids: Collection[int]) -> None:
        """Free what is kept for these requests, which have ended."""


class Speculation:
    """Each reply gets its drafts from the first drafter that has any. They share rows equally."""

    def __init__(self, scheduler: Scheduler, drafters: Sequence[Drafter]) -> None:
        self._scheduler = scheduler
        self._drafters = drafters

    def add_drafts(self, in_flight: list[Plan]) -> Plan:
        """Replace the newest plan, which is not launched yet, by one with drafts, and return that.

        Drafts must follow the token that an earlier step is still sampling. If there is such a
        step, the plan is withdrawn instead, and the result is empty.
        """
        *earlier, plan = in_flight
        rows, decodes = self._scheduler.room_for_drafts(plan)
        chosen: dict[Drafter, list[Decode]] = {}
        for decode in decodes:
            if drafter := next((each for each in self._drafters if each.can_draft(decode)), None):
                chosen.setdefault(drafter, []).append(decode)
        share = rows // sum(map(len, chosen.values())) if chosen else 0
        # A reply with drafts in flight is not in this plan, and would miss every other step.
        if earlier and (share or (rows and any(chunk.drafts for chunk in earlier[0]))):
            self._scheduler.rollback(in_flight.pop())
            return []
        if share:
            drafts: dict[int, Sequence[int]] = {}
            for drafter, its in chosen.items():
                limited = [each._replace(max_drafts=min(each.max_drafts, share)) for each in its]
                drafts |= drafter.propose(limited)
            in_flight[-1] = self._scheduler.with_drafts(plan, drafts)
        return in_flight[-1]

    def forget(self, request_ids: Collection[int]) -> None:
        for drafter in self._drafters:
            drafter.forget(request_ids)
