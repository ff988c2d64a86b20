"""A request as the scheduler sees it: its tokens, how many are computed, and its block table."""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

from tercet_engine.scheduler.blocks import BlockPool
from tercet_engine.types.plan import Chunk, Request, TokenView


class SequenceState:
    def __init__(self, request: Request, credit: int, pool: BlockPool, block_size: int) -> None:
        self.request = request
        self.output: list[int] = []
        """Only ever appended to, so that chunks can share it."""
        self.credit = credit
        """The output may grow to this length before its reader must catch up."""
        self.stalled = False
        """Whether its reader has stopped, rather than fallen behind for a moment."""
        self.arrival = 0
        """Its place in the order of joining the queue."""
        self.computed = 0
        """Tokens whose keys and values are in `blocks`, or will be after the steps in flight."""
        self.max_committed = 0
        """The furthest that a committed step has come. Unlike `computed`, preemption keeps it."""
        self.steps_in_flight = 0
        self.cached_tokens = 0
        self.blocks: list[int] = []
        self._tokens = list(request.prompt)
        self._placeholders = 0  # tokens that steps in flight are sampling
        self._hashes: list[bytes] = []
        self._pool = pool
        self._block_size = block_size

    @property
    def uncomputed(self) -> int:
        """Tokens left to compute before it can sample: many in prefill, and 1 in decode."""
        if len(self.output) + self._placeholders >= self.request.max_tokens:
            return 0  # its last token is being sampled
        # Drafts in flight take `computed` past the known tokens.
        return max(0, len(self._tokens) + self._placeholders - self.computed)

    @property
    def paused(self) -> bool:
        return len(self.output) + self._placeholders >= self.credit

    @property
    def blocks_needed(self) -> int:
        """How many more blocks its uncomputed tokens take."""
        return self._blocks_for(self.computed + self.uncomputed) - len(self.blocks)

    @property
    def _first_logits_position(self) -> int:
        """The first position that needs logits: the last, unless prompt logprobs are wanted."""
        last = len(self._tokens) - 1
        wants_prompt_logprobs = self.request.sampling.scores_prompt and not self.output
        return min(self.max_committed, last) if wants_prompt_logprobs else last

    def longest_chunk(self, logit_rows: int) -> int:
        """The most tokens that it can compute in a step, if only this many may have logits."""
        without_logits = max(self._first_logits_position - self.computed, 0)
        return min(self.uncomputed, without_logits + logit_rows)

    def append(self, token_id: int) -> None:
        self._tokens.append(token_id)
        self.output.append(token_id)

    def shareable_hashes(self, length: int) -> list[bytes]:
        """The hashes of the blocks of its next `length` tokens that may come from the prefix cache.

        A block with a token whose logits are needed has to be computed.
        """
        first = self.computed // self._block_size
        limit = self._first_logits_position // self._block_size
        last = min(self._blocks_for(self.computed + length), limit)
        return [self._hash(index) for index in range(first, last)]

    def take_cached_prefix(self) -> None:
        """Skip ahead over the blocks that are in the prefix cache."""
        while not self.steps_in_flight and (hashes := self.shareable_hashes(1)):
            block = self._pool.share(hashes[0])
            if block is None:
                return
            index = self.computed // self._block_size
            self._free_from(index)
            self.blocks.append(block)
            self.computed = (index + 1) * self._block_size

    def schedule(self, length: int, drafts: Sequence[int] = ()) -> Chunk:
        """Allocate blocks for its next `length` tokens and the drafts, and describe that work."""
        start, placeholder = self.computed, self._placeholders > 0
        token_ids = [0] if placeholder else self._tokens[start : start + length]
        samples = length == self.uncomputed
        scored: Sequence[int] = ()
        if not self.output:  # each row's logits predict the token after it
            first = max(start, self._first_logits_position)
            scored = self.request.prompt[first + 1 : start + length + 1]
        self.computed += length + len(drafts)
        while len(self.blocks) * self._block_size < self.computed:
            self.blocks.append(self._pool.allocate())
        self.steps_in_flight += 1
        self._placeholders += samples
        output, tables = TokenView(self.output, len(self.output)), (tuple(self.blocks),)
        return Chunk(
            self.request, output, start, token_ids, tables, samples, placeholder, drafts, scored
        )

    def end_step(self, chunk: Chunk) -> None:
        """The chunk's step is no longer in flight, whether it succeeded or not."""
        self.steps_in_flight -= 1
        self._placeholders -= chunk.samples

    def commit(self, chunk: Chunk) -> None:
        """After a chunk's new tokens are appended: drop rejected drafts, and cache full blocks."""
        end = chunk.start + len(chunk.token_ids)
        if chunk.drafts:  # drop the keys and values of those that were rejected
            self.rewind(end := len(self._tokens) - 1)
        self.max_committed = max(self.max_committed, end)
        for index in range(chunk.start // self._block_size, end // self._block_size):
            self._pool.cache(self.blocks[index], self._hash(index))

    def rewind(self, computed: int) -> None:
        """Keep only the blocks of the first `computed` tokens."""
        self.computed = computed
        self._free_from(self._blocks_for(computed))

    def _free_from(self, index: int) -> None:
        self._pool.free(self.blocks[index:])
        del self.blocks[index:]

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)

    def _hash(self, index: int) -> bytes:
        # Each hash covers the one before, so it names a whole prefix. It is a cryptographic one
        # because a collision would show one client's context to another.
        while len(self._hashes) <= index:
            start = len(self._hashes) * self._block_size
            tokens = array("q", self._tokens[start : start + self._block_size]).tobytes()
            for image in self.request.input_embeddings:
                tokens += image.digest * bool(image.within(start, start + self._block_size))
            parent = self._hashes[-1] if self._hashes else b"%d:" % self.request.adapter
            self._hashes.append(blake2b(parent + tokens, digest_size=16).digest())
        return self._hashes[index]
