"""Drafts that need no model: what a grammar forces, and what the text so far suggests."""

from collections.abc import Collection, Sequence

from tercet_engine.grammar.matchers import GrammarMatchers, Lookahead
from tercet_engine.runtime.speculation import Drafter
from tercet_engine.speculation.calibration import MIN_CHANCE
from tercet_engine.speculation.history import ReplyHistory
from tercet_engine.speculation.lookup import Lookup
from tercet_engine.types.client import Client
from tercet_engine.types.plan import Decode, Offer, Plan


class TextDrafter(Drafter):
    """The two alternate within one step's drafts, as a JSON key does with its value."""

    def __init__(self, matchers: GrammarMatchers | None) -> None:
        self._matchers = matchers
        self._history = ReplyHistory()
        self._outputs: dict[int, tuple[Client, Sequence[int]]] = {}  # which go on growing
        self._lookups: dict[int, Lookup] = {}
        self._offered: dict[int, list[int]] = {}

    def observe(self, plan: Plan) -> None:
        for chunk in plan.chunks:  # every reply begins with one
            if chunk.request.id not in self._outputs:
                self._outputs[chunk.request.id] = chunk.request.client, chunk.output.tokens

    def offer(self, decode: Decode, batch_size: int) -> Offer:
        request = decode.request
        if (lookup := self._lookups.get(request.id)) is None:
            earlier = self._history.text_for(request.client)
            lookup = self._lookups[request.id] = Lookup(earlier, request.prompt)
        lookup.follow(decode.output)
        if request.grammar and self._matchers:
            with self._matchers.looking_ahead(request, decode.output) as grammar:
                drafts, chances = _draft(lookup, grammar, decode.max_drafts)
        else:
            drafts, chances = _draft(lookup, None, decode.max_drafts)
        self._offered[request.id] = drafts
        return Offer(chances)

    def propose(self, decodes: Sequence[Decode]) -> dict[int, list[int]]:
        return {d.request.id: self._offered[d.request.id][: d.max_drafts] for d in decodes}

    def forget(self, request_ids: Collection[int]) -> None:
        for request_id in request_ids:
            self._lookups.pop(request_id, None)
            self._offered.pop(request_id, None)
            if reply := self._outputs.pop(request_id, None):
                self._history.add(*reply)


def _draft(lookup: Lookup, grammar: Lookahead | None, limit: int) -> tuple[list[int], list[float]]:
    drafts: list[int] = []
    chances, chance, match = [], 1.0, lookup.match
    while len(drafts) < limit:
        guess = lookup.guess(match, drafts)
        guess = grammar.correct(guess) if grammar else guess
        if not guess or (chance := chance * guess[1]) < MIN_CHANCE:
            break
        drafts.append(guess[0])
        chances.append(chance)
        match = lookup.advance(match, drafts)
    return drafts, chances
