"""A request as the scheduler sees it: tokens known, tokens computed, and the blocks between."""

from array import array
from hashlib import blake2b

from tercet_engine.scheduler.blocks import BlockPool
from tercet_engine.scheduler.ngram import Drafter
from tercet_engine.types.plan import Chunk, Request


class SequenceState:
    def __init__(self, request: Request, credit: int, pool: BlockPool, block_size: int) -> None:
        self.request = request
        self.output: tuple[int, ...] = ()
        self.credit = credit
        """The reply may grow to this length before its reader must catch up."""
        self.lagging = False
        """Whether its reader has stopped, rather than fallen behind for a moment."""
        self.turn = 0
        """When it joined the queue."""
        self.computed = 0
        """Tokens whose keys and values are in `blocks`, or will be after the steps in flight."""
        self.steps_in_flight = 0
        self.reached = 0
        """The furthest that a committed step has come, so that recomputing is not counted again."""
        self.cached_tokens = 0
        self.blocks: list[int] = []
        self.drafter: Drafter | None = None
        self._tokens = list(request.prompt)
        self._awaited = 0  # tokens that steps in flight are sampling
        self._hashes: list[bytes] = []
        self._pool = pool
        self._block_size = block_size

    @property
    def gap(self) -> int:
        if len(self.output) + self._awaited >= self.request.max_tokens:
            return 0  # its last token is on the way
        return max(0, len(self._tokens) + self._awaited - self.computed)  # drafts run past the end

    @property
    def paused(self) -> bool:
        return len(self.output) + self._awaited >= self.credit

    @property
    def blocks_needed(self) -> int:
        """How many more blocks it takes to close the gap."""
        return self._blocks_for(self.computed + self.gap) - len(self.blocks)

    def longest_chunk(self, draws: int) -> int:
        """The most tokens that can be computed with the logits of this many rows."""
        if not self._scoring:
            return self.gap
        return min(self.gap, max(self.reached - self.computed, 0) + draws)

    def append(self, token_id: int) -> None:
        self._tokens.append(token_id)
        self.output += (token_id,)
        if self.drafter:
            self.drafter.append(token_id)

    def shareable_hashes(self, length: int) -> list[bytes]:
        """The hashes of the blocks that the next `length` tokens fall in, if others can fill them.

        That leaves out the tokens whose logits are needed: the last, and any still to be scored.
        """
        first = self.computed // self._block_size
        needed = self.reached if self._scoring else len(self._tokens) - 1
        last = min(self._blocks_for(self.computed + length), needed // self._block_size)
        return [self._hash(index) for index in range(first, last)]

    def adopt_prefix(self) -> None:
        """Skip ahead over the blocks that are in the prefix index."""
        while not self.steps_in_flight and (hashes := self.shareable_hashes(1)):
            block = self._pool.share(hashes[0])
            if block is None:
                return
            index = self.computed // self._block_size
            self._give_back_from(index)
            self.blocks.append(block)
            self.computed = (index + 1) * self._block_size

    def chunk(self, length: int, most_drafts: int = 0) -> Chunk:
        """Take the blocks for the next `length` tokens and any drafts, and describe the work."""
        drafts = self._guess(most_drafts) if most_drafts else ()
        start, follows, samples = self.computed, self._awaited > 0, length == self.gap
        token_ids = [0] if follows else self._tokens[start : start + length]
        self.computed += length + len(drafts)
        while len(self.blocks) * self._block_size < self.computed:
            self.blocks.append(self._pool.take())
        self.steps_in_flight += 1
        self._awaited += samples
        request, blocks = self.request, tuple(self.blocks)
        first = max(start, self.reached) + 1  # each row predicts the token after it
        scored = request.prompt[first : start + length + 1] if self._scoring else ()
        return Chunk(
            request, self.output, start, token_ids, blocks, samples, follows, drafts, scored
        )

    def land(self, chunk: Chunk) -> None:
        """The chunk's step is no longer in flight, whatever became of it."""
        self.steps_in_flight -= 1
        self._awaited -= chunk.samples

    def publish(self, chunk: Chunk) -> None:
        """Once a chunk's tokens are appended, offer the blocks that it has filled to others."""
        end = chunk.start + len(chunk.token_ids)
        if chunk.drafts:  # the keys and values of the wrong ones are of no use
            self.rewind(end := len(self._tokens) - 1)
        self.reached = max(self.reached, end)
        for index in range(chunk.start // self._block_size, end // self._block_size):
            self._pool.publish(self.blocks[index], self._hash(index))

    def rewind(self, computed: int) -> None:
        """Keep only the blocks of the first `computed` tokens."""
        self.computed = computed
        self._give_back_from(self._blocks_for(computed))

    @property
    def _scoring(self) -> bool:
        return self.request.sampling.scores_prompt and self.reached < len(self.request.prompt) - 1

    def _guess(self, most: int) -> list[int]:
        room = min(self.request.max_tokens, self.credit) - len(self.output) - 1
        return self.drafter.guess(min(most, room)) if self.drafter else []

    def _give_back_from(self, index: int) -> None:
        self._pool.give_back(self.blocks[index:])
        del self.blocks[index:]

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)

    def _hash(self, index: int) -> bytes:
        # Each hash covers the one before, so it names a whole prefix. It is a cryptographic one
        # because a collision would show one client's context to another.
        while len(self._hashes) <= index:
            start = len(self._hashes) * self._block_size
            tokens = array("q", self._tokens[start : start + self._block_size]).tobytes()
            for patch in self.request.patches:
                tokens += patch.digest * bool(patch.within(start, start + self._block_size))
            parent = self._hashes[-1] if self._hashes else b"%d:" % self.request.adapter
            self._hashes.append(blake2b(parent + tokens, digest_size=16).digest())
        return self._hashes[index]
