"""One sequence's recurrent state, and its snapshots in the prefix cache.

State cannot be cut back as a block table can. So a step reads one slot and writes others, and a
commit keeps the one at the last accepted token. A slot is never written twice, which lets it serve
as a snapshot without a copy.
"""

from collections import deque
from collections.abc import Collection

from tercet_engine.scheduler.block_hashes import BlockHashes
from tercet_engine.scheduler.blocks import Allocation, BlockPool

SNAPSHOT_INTERVAL = 8
"""In blocks. A prompt that diverges anywhere finds a snapshot this far back, if memory allows."""


class RecurrentStateManager:
    def __init__(self, pool: BlockPool, hashes: BlockHashes, slot_blocks: int) -> None:
        self._pool = pool
        self._key = hashes.state_key
        self._block_size = hashes.block_size
        self._slot_blocks = slot_blocks
        self._prompt_length = len(hashes.request.prompt)
        self._slot: Allocation = ()  # the state after the committed tokens
        self._in_flight: deque[dict[int, Allocation]] = deque()  # each step's slots, by position
        self._latest = 0  # the block boundary of its reply's latest snapshot
        self._interval = 0  # in blocks, between its periodic snapshots

    @property
    def held(self) -> list[Allocation]:
        written = [slot for step in self._in_flight for slot in step.values()]
        return [self._slot, *written] if self._slot else written

    @property
    def blocks_held(self) -> int:
        return len(self._slot) + sum(map(len, self._in_flight)) * self._slot_blocks

    @property
    def blocks_needed(self) -> int:
        """A slot for the next step to write, and one for it to read unless it has that."""
        return self._slot_blocks if self._slot or self._in_flight else 2 * self._slot_blocks

    @property
    def transient_blocks(self) -> int:
        return max(self.blocks_held - self._slot_blocks, 0)

    def longest_hit(self, own: int, limit: int) -> int:
        return next((b for b in range(limit, own, -1) if self._key(b) in self._pool), own)

    def take_hit(self, own: int, boundary: int) -> None:
        self._replace_slot(self._pool.share(self._key(boundary)))

    def use_hit(self, boundary: int, checkpoints: Collection[int]) -> None:
        """A first hit is most often a conversation moving on, which will not come back here.

        A second shows that the prefix is shared.
        """
        if self.count_hit(boundary) > 1 or boundary in checkpoints:
            self.retain(boundary)
        else:
            self._pool.demote(self._key(boundary))

    def count_hit(self, boundary: int) -> int:
        return self._pool.count_hit(self._key(boundary))

    def allocate(
        self, start: int, end: int, drafts: int, checkpoints: Collection[int], spare_blocks: int
    ) -> tuple[Allocation, tuple[tuple[int, Allocation], ...]]:
        """A chunk's `state` and `saves`. It takes snapshots as far as `spare_blocks` allow."""
        state = self._in_flight[-1][start] if self._in_flight else self._slot
        self._interval = self._interval or self._affordable_interval(start)
        slots = {end: self._pool.allocate(self._slot_blocks)}
        for position in range(end + 1, end + 1 + drafts):  # as drafts must not flush the cache
            slots[position] = self._pool.allocate(self._slot_blocks, low_priority=True)
        if spare_blocks >= self._slot_blocks:
            slots |= self._allocate_snapshots(start, end, checkpoints, spare_blocks)
        self._in_flight.append(slots)
        return state, tuple([(position - start, slots[position]) for position in sorted(slots)])

    def commit(self, end: int, checkpoints: Collection[int]) -> None:
        """The oldest step in flight has taken the sequence to `end` tokens."""
        for position, slot in sorted(self._in_flight.popleft().items()):
            boundary, offset = divmod(position, self._block_size)
            if position <= end and not offset:
                if boundary in checkpoints:
                    self._pool.cache(slot, self._key(boundary))
                elif position > self._prompt_length and boundary == end // self._block_size:
                    self._replace_latest(boundary, slot)
                elif boundary % self._interval == 0:
                    self._pool.cache(slot, self._key(boundary))
            if position == end:
                self._replace_slot(slot)
            else:
                self._pool.free([slot], low_priority=True)

    def rollback(self) -> None:
        """Undo the newest step in flight."""
        self._pool.free(list(self._in_flight.pop().values()))

    def free(self) -> None:
        while self._in_flight:
            self.rollback()
        self._replace_slot(())
        self._latest = self._interval = 0

    def retain(self, boundary: int) -> None:
        self._pool.retain(self._key(boundary))

    def evict(self, length: int) -> None:
        self._pool.evict(map(self._key, range(1, length + 1)))

    def _affordable_interval(self, start: int) -> int:
        """If a prompt took more snapshots than fit, its last would evict its first."""
        blocks = (self._prompt_length - start) // self._block_size
        # Leave room for the slots that its steps write.
        slots = max(self._pool.available_at_low_priority // self._slot_blocks - 2, 1)
        return SNAPSHOT_INTERVAL * max(-(-(blocks // SNAPSHOT_INTERVAL) // slots), 1)

    def _allocate_snapshots(
        self, start: int, end: int, checkpoints: Collection[int], spare_blocks: int
    ) -> dict[int, Allocation]:
        pool, size = self._pool, self._slot_blocks
        inside = range(start // self._block_size + 1, -(-end // self._block_size))
        wanted = [b for b in checkpoints if b in inside and self._key(b) not in pool]
        slots = {b: pool.allocate(size) for b in wanted[: spare_blocks // size]}
        # The other half is left for the checkpoints of the chunks that come after this one.
        room = min((spare_blocks - len(slots) * size) // 2, pool.available_at_low_priority)
        periodic = [b for b in inside if b % self._interval == 0 and b not in checkpoints]
        wanted = [b for b in periodic if self._key(b) not in pool]
        if count := min(room // size, len(wanted)):  # spread evenly, if not all of them fit
            chosen = [wanted[(index + 1) * len(wanted) // count - 1] for index in range(count)]
            slots |= {b: pool.allocate(size, low_priority=True) for b in chosen}
        return {boundary * self._block_size: slot for boundary, slot in slots.items()}

    def _replace_latest(self, boundary: int, slot: Allocation) -> None:
        """A reply may end at any token, so each boundary is cached until the next is."""
        if self._latest % self._interval:
            self._pool.evict([self._key(self._latest)])
        elif self._latest:
            self._pool.demote(self._key(self._latest))
        # An older copy is another reply's, and may be its last.
        self._latest = boundary if self._pool.cache(slot, self._key(boundary)) else 0
        self.retain(boundary)

    def _replace_slot(self, slot: Allocation) -> None:
        if self._slot:
            self._pool.free([self._slot], low_priority=True)
        self._slot = slot
