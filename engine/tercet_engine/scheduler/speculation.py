"""Speculative decoding: which decodes get draft tokens, and which drafts are accepted.

A draft token is accepted only if it is the very token that was sampled at its position. So drafts
change how many steps a reply takes, and never its tokens, at any temperature.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from tercet_engine.scheduler.sequence import SequenceState
from tercet_engine.speculation.ngram import _Lookup
from tercet_engine.types.plan import Chunk, Request, Token


class Drafter(Protocol):
    """Proposes the draft tokens of one request."""

    def propose(self, output: Sequence[int], limit: int) -> list[int]:
        """Up to `limit` tokens to follow the reply so far. A runner may yet replace them."""


class _Old:
    def __init__(self, request: Request) -> None:
        self._lookup = _Lookup(request.prompt)

    def propose(self, output: Sequence[int], limit: int) -> list[int]:
        self._lookup.follow(output)
        return self._lookup.drafts(limit)


class Speculation:
    """A small batch is memory-bound, so drafts fill it up to `max_rows` tokens. 0 turns it off."""

    def __init__(self, max_rows: int, drafter: Callable[[Request], Drafter] = _Old) -> None:
        self.drafted_tokens = self.accepted_tokens = 0
        self._max_rows = max_rows
        self._make_drafter = drafter
        self._drafters: dict[int, Drafter] = {}

    def propose(
        self, decodes: Collection[SequenceState], budget: int, affordable: Callable[[], int]
    ) -> dict[int, list[int]]:
        """Drafts by request id, sharing equally the spare rows and what the blocks can afford."""
        room, proposals = min(self._max_rows, budget) - len(decodes), {}
        for sequence in decodes if room > 0 else ():
            request = sequence.request
            if request.id not in self._drafters:
                self._drafters[request.id] = self._make_drafter(request)
            limit = min(request.max_tokens, sequence.credit) - len(sequence.output) - 1
            if drafts := self._drafters[request.id].propose(sequence.output, min(room, limit)):
                proposals[request.id] = drafts
        each = proposals and min(room, affordable()) // len(proposals)
        return {key: drafts[:each] for key, drafts in proposals.items()} if each else {}

    def verify(self, chunk: Chunk, sampled: Sequence[Token]) -> Sequence[Token]:
        """The sampled tokens, up to the first that differs from its draft or ends the reply."""
        accepted = 0
        for token, draft in zip(sampled[:-1], chunk.drafts, strict=False):
            if token.id != draft or chunk.request.stops_at(token):
                break
            accepted += 1
        self.drafted_tokens += len(chunk.drafts)
        self.accepted_tokens += accepted
        return sampled[: accepted + 1]

    def forget(self, request_id: int) -> None:
        self._drafters.pop(request_id, None)
