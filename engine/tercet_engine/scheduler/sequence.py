"""A request as the scheduler sees it: its tokens, how many are computed, and its caches."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tercet_engine.scheduler.block_hashes import BlockHashes
from tercet_engine.scheduler.blocks import BlockPool
from tercet_engine.scheduler.coordinator import CacheCoordinator
from tercet_engine.types.plan import CacheGroups, Chunk, Request, TokenView


class SequenceState:
    def __init__(
        self,
        request: Request,
        credit: int,
        pool: BlockPool,
        groups: CacheGroups,
        block_size: int,
        step_tokens: int,
    ) -> None:
        self.request = request
        self.output = list(request.sampling.resume_token_ids)
        """Only ever appended to, so that chunks can share it."""
        self._resumed = len(self.output)
        self.stalled = False
        """Whether its reader has stopped, rather than fallen behind for a moment."""
        self.arrival = 0
        """Lower for a sequence that joined the queue earlier."""
        self.turn = math.inf
        """Lower for a sequence that was first considered for admission earlier."""
        self.computed = 0
        """Tokens that are in its caches, or will be after the steps in flight."""
        self.max_committed = 0
        """The furthest that a committed step has come. Unlike `computed`, preemption keeps it."""
        self.steps_in_flight = 0
        self.cached_tokens = 0
        self._tokens = [*request.prompt, *self.output]
        self._length = len(self._tokens)  # with the tokens that steps in flight are sampling
        self._max_length = len(request.prompt) + request.max_tokens
        self._first_length = self._length
        self._needs_only_ids = not request.grammar and request.sampling.logprobs is None
        self.grant(credit)
        self._hashes = BlockHashes(request, self._tokens, block_size)
        self._block_size = block_size
        max_chunk = step_tokens + max(map(len, request.atomic_spans), default=0)
        self.cache = CacheCoordinator(pool, groups, self._hashes, max_chunk)

    @property
    def uncomputed(self) -> int:
        """Tokens left to compute before it can sample: many in prefill, and 1 in decode."""
        if self._length >= self._max_length:
            return 0  # its last token is being sampled
        return max(self._length - self.computed, 0)  # drafts in flight take `computed` past it

    @property
    def is_plain_decode(self) -> bool:
        """Whether its next step can be a row of a `DecodeBatch`. Its first token's never is."""
        return (
            self._needs_only_ids
            and self.computed + 1 == self._length
            and self._first_length < self._length < self._length_limit
        )

    @property
    def has_sampled(self) -> bool:
        return len(self.output) > self._resumed

    @property
    def paused(self) -> bool:
        return self._length >= self._credited_length

    @property
    def tokens_allowed(self) -> int:
        """How many more its `max_tokens` and its credit allow."""
        return self._length_limit - len(self._tokens)

    @property
    def blocks_needed(self) -> int:
        """How many more blocks its uncomputed tokens take."""
        if self._length <= self.cache.room:
            return 0
        return self.cache.blocks_needed(self.computed, self.computed + self.uncomputed)

    @property
    def transient_blocks(self) -> int:
        """How many blocks it holds only until its steps in flight are committed."""
        return self.cache.transient_blocks(self.computed) if self.steps_in_flight else 0

    @property
    def _first_logits_position(self) -> int:
        """The first position that needs logits: the last, unless known tokens are scored."""
        last = len(self._tokens) - 1
        if self.request.sampling.scores_prompt and not self.output:
            return min(self.max_committed, last)
        if self.request.rescored_tokens and not self.has_sampled:
            return min(max(self.max_committed, last - self.request.rescored_tokens), last)
        return last

    def longest_chunk(self, logit_rows: int) -> int:
        """The most tokens that it can compute in a step, if only this many may have logits."""
        without_logits = max(self._first_logits_position - self.computed, 0)
        return min(self.uncomputed, without_logits + logit_rows)

    def span_split_by(self, length: int) -> range | None:
        """The atomic span that a chunk of this length would end in, from `computed`."""
        for span in self.request.atomic_spans:
            if span.start < self.computed + length < span.stop:
                return range(span.start - self.computed, span.stop - self.computed)
        return None

    def grant(self, credit: int) -> None:
        """It may generate this many tokens in all before its reader must catch up."""
        self._credited_length = self._first_length + credit
        self._length_limit = min(self._credited_length, self._max_length)
        self.stalled = False

    def append(self, token_id: int) -> None:
        self._tokens.append(token_id)
        self.output.append(token_id)
        self._length += 1

    def shareable_hashes(self, length: int) -> list[bytes]:
        """The hashes of the blocks of its next `length` tokens that may come from the prefix cache.

        A block with a token whose logits are needed has to be computed.
        """
        return self._hashes_up_to(-(-(self.computed + length) // self._block_size))

    def awaits_prefix(self, filled_by: Mapping[bytes, int]) -> bool:
        """Whether another request is computing its next blocks, so that a hit is on its way."""
        hashes, me = self._hashes_up_to(self.cache.next_hit_bound(self.computed)), self.request.id
        return any(filled_by.get(block_hash, me) != me for block_hash in hashes)

    def take_cached_prefix(self) -> None:
        """Skip ahead over the tokens that are in the prefix cache."""
        if not self.steps_in_flight:
            limit = self._first_logits_position // self._block_size
            self.computed = self.cache.take_hit(self.computed, limit)

    def schedule(self, length: int, drafts: Sequence[int] = (), spare_blocks: int = 0) -> Chunk:
        """Allocate blocks for its next `length` tokens and the drafts, and describe that work.

        It may take up to `spare_blocks` more, for the prefix cache.
        """
        start, placeholder = self.computed, self._length > len(self._tokens)
        token_ids = [0] if placeholder else self._tokens[start : start + length]
        samples = length == self.uncomputed
        scored: Sequence[int] = ()
        if len(self.output) == self._resumed:  # each row's logits predict the token after it
            first = max(start, self._first_logits_position)
            scored = self._tokens[first + 1 : start + length + 1]
        self.computed += length + len(drafts)
        state, saves = self.cache.allocate(start, start + length, len(drafts), spare_blocks)
        self.steps_in_flight += 1
        self._length += samples
        return Chunk(
            self.request,
            TokenView(self.output, len(self.output)),
            start,
            token_ids,
            self.cache.tables,
            samples,
            placeholder,
            drafts,
            scored,
            state,
            saves,
        )

    def schedule_decode(self) -> tuple[Any, ...]:
        """`schedule(1)` for a plain decode. Returns its row of the `DecodeBatch`."""
        start, tokens = self.computed, self._tokens
        token_id = tokens[start] if start < len(tokens) else None
        self.computed = end = start + 1
        state, saves = self.cache.allocate(start, end, 0, 0) if end > self.cache.room else ((), ())
        self.steps_in_flight += 1
        self._length += 1
        return self.request, self.output, start, token_id, self.cache.tables, state, saves

    def commit_decode(self, token_id: int) -> None:
        """`end_step`, `append` and `commit`, for a plain decode."""
        self.steps_in_flight -= 1
        self.max_committed = end = len(self._tokens)
        self._tokens.append(token_id)
        self.output.append(token_id)
        if self.cache.has_windows_or_state or not end % self._block_size:
            self.cache.commit(end - 1, end)

    def end_step(self, chunk: Chunk) -> None:
        """The chunk's step is no longer in flight, whether it succeeded or not."""
        self.steps_in_flight -= 1
        self._length -= chunk.samples

    def commit(self, chunk: Chunk) -> None:
        """After a chunk's new tokens are appended: drop rejected drafts, and cache full blocks."""
        end = chunk.start + len(chunk.token_ids)
        if chunk.drafts:  # drop the keys and values of those that were rejected
            end = self.computed = len(self._tokens) - 1
            self.cache.truncate(end)
        if end > self.max_committed:
            self.max_committed = end
        self.cache.commit(chunk.start, end)

    def rollback(self, chunk: Chunk) -> None:
        self.computed = chunk.start
        self.cache.rollback(chunk.start)

    def free(self) -> None:
        """Give back all its blocks. It would start again from the prefix cache."""
        self.computed = 0
        self.cache.free()

    def evict(self) -> None:
        """Take all that it has read or written out of the prefix cache."""
        self.cache.evict(min(max(self.computed, self.max_committed), len(self._tokens)))

    def _hashes_up_to(self, boundary: int) -> list[bytes]:
        last = min(boundary, self._first_logits_position // self._block_size)
        return [self._hashes[index] for index in range(self.computed // self._block_size, last)]
