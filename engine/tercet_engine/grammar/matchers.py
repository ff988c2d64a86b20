"""Follows each constrained reply through its grammar, on the step thread."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher
from numpy.typing import NDArray

from tercet_engine.grammar.vocabulary import GrammarVocabulary, explain
from tercet_engine.types.plan import Failure, Request, Token


class Place(NamedTuple):
    """Where a reply stands, and the guesses at what follows."""

    request: Request
    output: tuple[int, ...]
    drafts: Sequence[int]


class GrammarMatchers:
    """Its state only saves time: a matcher that is not where a plan says is made again."""

    def __init__(self, vocabulary: GrammarVocabulary, threads: int) -> None:
        self._words = -(-vocabulary.tokens.vocab_size // 32)
        self._model_words = -(-vocabulary.model_size // 32)
        self._executor = LLExecutor(threads)
        self._followed: dict[int, tuple[LLMatcher, tuple[int, ...]]] = {}  # by request

    def masks(self, places: Sequence[Place]) -> dict[int, NDArray[np.int32]]:
        """For each request, a row for its next token and one for the token after each draft.

        They are made in two calls at most, as each call has to win the GIL back.
        """
        rows = sum(1 + len(place.drafts) for place in places)
        # The rows after a draft that breaks the grammar stay so. Their tokens are never used.
        masks = np.full((rows, self._words), -1, np.int32)
        plain, drafted, by_request, row = [], [], {}, 0
        for request, output, drafts in places:
            matcher = self._matcher_at(request, output)
            if drafts:
                drafted.append((matcher, row, list(drafts)))
            else:
                plain.append((matcher, row))
            by_request[request.id] = masks[row : row + 1 + len(drafts), : self._model_words]
            row += 1 + len(drafts)
        target = masks.ctypes.data, 4 * self._words, rows
        if plain:
            self._executor.unsafe_compute_mask_ptr(plain, *target)
        if drafted:
            self._executor.unsafe_compute_mask_ptr_with_draft_token(drafted, *target)
        return by_request

    def advance(
        self, request_id: int, tokens: Sequence[Token], drafts: Sequence[int]
    ) -> list[Token] | Failure:
        """The tokens that stand, of those that were sampled under the last masks."""
        matcher, output = self._followed[request_id]
        kept = []
        for token, draft in zip(tokens, [*drafts, None], strict=False):
            if not matcher.consume_token(token.id):
                del self._followed[request_id]
                return Failure(f"the grammar could not be followed: {explain(matcher)}")
            output += (token.id,)
            kept.append(token._replace(completes=matcher.is_stopped()))
            if matcher.is_stopped() or token.id != draft:
                break
        self._followed[request_id] = matcher, output
        return kept

    def forget(self, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            self._followed.pop(request_id, None)

    def _matcher_at(self, request: Request, output: tuple[int, ...]) -> LLMatcher:
        assert request.grammar is not None
        matcher, followed = self._followed.get(request.id, (None, None))
        if matcher is None or followed != output:
            matcher = request.grammar.matcher.deep_copy()
            matcher.consume_tokens(list(output))
            self._followed[request.id] = matcher, output
        return matcher
