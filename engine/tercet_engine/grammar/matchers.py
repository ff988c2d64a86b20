"""Follows each constrained reply through its grammar, on the step thread."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from llguidance import LLExecutor, LLMatcher
from numpy.typing import NDArray

from tercet_engine.grammar.vocabulary import GrammarVocabulary, explain
from tercet_engine.types.plan import Chunk, Failure, Request, Token, TokenView

_RECENT_TOKENS = 64
_AS_BEFORE = 0.9  # the chance that forced text ends in the same token as it did last time


class Lookahead:
    """A reply's matcher, as it follows drafts."""

    def __init__(self, matcher: LLMatcher, recent: Sequence[int]) -> None:
        self.consumed = 0
        self._matcher, self._recent = matcher, recent

    def correct(self, guess: tuple[int, float] | None) -> tuple[int, float] | None:
        """Consumes and returns the next draft, with its chance: a forced token, or the guess."""
        matcher = self._matcher
        if matcher.is_stopped():
            return None
        guesses = [guess] if guess else []
        if forced := matcher.compute_ff_tokens():
            guesses = [(forced[0], 1)]
        elif matcher.compute_ff_bytes():  # such as a key's last quote, which may be `"` or `":`
            guesses[:0] = [(token_id, _AS_BEFORE) for token_id in dict.fromkeys(self._recent[::-1])]
        for token_id, chance in guesses:
            if matcher.try_consume_tokens([token_id]):
                self.consumed += 1
                return token_id, chance
        return None


class GrammarMatchers:
    """One llguidance matcher for each request. After a rollback, it is rebuilt from the tokens."""

    def __init__(self, vocabulary: GrammarVocabulary, threads: int) -> None:
        self._words = -(-vocabulary.tokens.vocab_size // 32)
        self._model_words = -(-vocabulary.model_size // 32)
        self._executor = LLExecutor(threads)
        self._matchers: dict[int, tuple[LLMatcher, int]] = {}  # and how many tokens it has consumed

    def masks(self, chunks: Sequence[tuple[Chunk, TokenView]]) -> dict[int, NDArray[np.int32]]:
        """For each request, a bitmask for the token after its output, and one after each draft.

        They are made in two calls at most, as each call has to win the GIL back.
        """
        rows = sum(1 + len(chunk.drafts) for chunk, _ in chunks)
        # The rows after a draft that breaks the grammar allow anything. They are never used.
        masks = np.full((rows, self._words), -1, np.int32)
        plain, drafted, by_request, row = [], [], {}, 0
        for chunk, output in chunks:
            matcher, count = self._matcher_after(chunk.request, output), 1 + len(chunk.drafts)
            if chunk.drafts:
                drafted.append((matcher, row, list(chunk.drafts)))
            else:
                plain.append((matcher, row))
            by_request[chunk.request.id] = masks[row : row + count, : self._model_words]
            row += count
        target = masks.ctypes.data, 4 * self._words, rows
        if plain:
            self._executor.unsafe_compute_mask_ptr(plain, *target)
        if drafted:
            self._executor.unsafe_compute_mask_ptr_with_draft_token(drafted, *target)
            for chunk, output in chunks:
                if chunk.drafts and self._matchers[chunk.request.id][0].is_error():
                    self._mask_one_by_one(chunk, output, by_request[chunk.request.id])
        return by_request

    def advance(self, chunk: Chunk, sampled: Sequence[Token]) -> list[Token] | Failure:
        """Consume and return the tokens up to the first rejected draft or the grammar's end."""
        matcher, consumed = self._matchers.pop(chunk.request.id)
        tokens = []
        for token, draft in zip(sampled, [*chunk.drafts, None], strict=False):
            if not matcher.consume_token(token.id):
                return Failure(f"the grammar could not be followed: {explain(matcher)}")
            tokens.append(token._replace(completes_grammar=matcher.is_stopped()))
            if matcher.is_stopped() or token.id != draft:
                break
        self._matchers[chunk.request.id] = matcher, consumed + len(tokens)
        return tokens

    @contextmanager
    def looking_ahead(self, request: Request, output: list[int]) -> Iterator[Lookahead]:
        matcher = self._matcher_after(request, view := TokenView(output, len(output)))
        yield (lookahead := Lookahead(matcher, output[-_RECENT_TOKENS:]))
        if not matcher.rollback(lookahead.consumed) or matcher.is_error():
            self._rebuild(request, view)

    def forget(self, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            self._matchers.pop(request_id, None)

    def _mask_one_by_one(self, chunk: Chunk, output: TokenView, masks: NDArray[np.int32]) -> None:
        """A draft has taken the matcher past a limit, which must not fail the reply."""
        trial = self._rebuild(chunk.request, output).deep_copy()
        for mask, draft in zip(masks, [*chunk.drafts, 0], strict=True):
            mask[:] = np.frombuffer(trial.compute_bitmask(), np.int32)[: len(mask)]
            if not trial.consume_token(draft):
                break

    def _matcher_after(self, request: Request, output: TokenView) -> LLMatcher:
        matcher, consumed = self._matchers.get(request.id, (None, 0))
        return matcher if matcher and consumed == len(output) else self._rebuild(request, output)

    def _rebuild(self, request: Request, output: TokenView) -> LLMatcher:
        assert request.grammar is not None
        matcher = request.grammar.matcher.deep_copy()
        matcher.consume_tokens(output.to_list())
        self._matchers[request.id] = matcher, len(output)
        return matcher
