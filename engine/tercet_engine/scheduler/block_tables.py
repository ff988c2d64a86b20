"""One sequence's keys and values, for full attention and for sliding windows.

Groups with the same window have the same life cycle, so one manager has all their block tables.
"""

from array import array
from collections.abc import Callable, Iterable, Sequence

from tercet_engine.scheduler.block_hashes import BlockHashes
from tercet_engine.scheduler.blocks import Allocation, BlockPool
from tercet_engine.scheduler.capacity import max_window_blocks


def window_start(window: int, position: int, block_size: int) -> int:
    """The first block that a row at this position reads."""
    return max(position - window + 1, 0) // block_size


class FullAttentionManager:
    """Holds a block in each of `groups` tables for every `block_size` tokens."""

    _low_priority = False

    def __init__(self, pool: BlockPool, hashes: BlockHashes, groups: int) -> None:
        self.held: list[Allocation] = []
        self._first = 0  # the index in the tables of `held[0]`
        self._tables = array("i")  # interleaved
        self._pool = pool
        self._key: Callable[[int], bytes] = hashes.__getitem__
        self._block_size = hashes.block_size
        self._groups = groups

    def table(self, group: int) -> Sequence[int]:
        """A copy. It is an array, as a GPU's step joins every table."""
        return self._tables[group :: self._groups]

    def blocks_needed(self, computed: int, end: int) -> int:
        """How many more blocks it takes to get from `computed` tokens to `end`."""
        return self._missing(end) * self._groups

    def longest_hit(self, own: int, limit: int) -> int:
        """The last block boundary up to `limit` that it can skip to. It has `own` full blocks."""
        return next((i for i in range(own, limit) if self._key(i) not in self._pool), limit)

    def take_hit(self, own: int, boundary: int) -> None:
        self.truncate(own)
        start = self._first + len(self.held)
        self._hold(self._pool.share(self._key(index)) for index in range(start, boundary))

    def allocate(self, end: int) -> None:
        self._hold(self._pool.allocate(self._groups) for _ in range(self._missing(end)))

    def cache(self, indexes: range) -> None:
        for index in indexes:
            self._pool.cache(self.held[index - self._first], self._key(index))

    def truncate(self, length: int) -> None:
        kept = max(length - self._first, 0)
        self._pool.free(self.held[kept:], low_priority=self._low_priority)
        del self.held[kept:], self._tables[length * self._groups :]
        self._first = min(self._first, length)

    def evict(self, length: int) -> None:
        self._pool.evict(map(self._key, range(length)))

    def _hold(self, allocations: Iterable[Allocation]) -> None:
        for allocation in allocations:
            self.held.append(allocation)
            self._tables.extend(allocation)

    def _missing(self, end: int) -> int:
        return -(-end // self._block_size) - self._first - len(self.held)


class SlidingWindowManager(FullAttentionManager):
    """Gives back the blocks behind the window. They are cached at low priority, unless retained."""

    _low_priority = True

    def __init__(
        self, pool: BlockPool, hashes: BlockHashes, groups: int, window: int, max_chunk: int
    ) -> None:
        super().__init__(pool, hashes, groups)
        self._key = lambda index: hashes.block_key(index, window)
        self._window = window
        self._max_chunk = max_chunk
        self._max_held = max_window_blocks(window, hashes.block_size, max_chunk)

    def blocks_needed(self, computed: int, end: int) -> int:
        # The next chunk needs more than `_max_held` only while an earlier one is in flight.
        next_chunk = self._missing(min(end, computed + self._max_chunk))
        later_chunks = min(self._missing(end), self._max_held - len(self.held))
        return max(next_chunk, later_chunks) * self._groups

    def transient_blocks(self, computed: int) -> int:
        """How many blocks it will give back once `computed` tokens are committed."""
        return (self._window_start(computed) - self._first) * self._groups

    def longest_hit(self, own: int, limit: int) -> int:
        while True:
            needed = range(max(self._window_start(limit * self._block_size), own), limit)
            missing = next((i for i in needed if self._key(i) not in self._pool), None)
            if missing is None:
                return limit
            limit = missing  # the window of every boundary in between has that block too

    def take_hit(self, own: int, boundary: int) -> None:
        self.truncate(own)
        self.free_behind_window(boundary * self._block_size)
        super().take_hit(boundary, boundary)

    def free_behind_window(self, committed: int) -> bool:
        """Whether there was any block that no row from `committed` on can read."""
        behind = self._window_start(committed) - self._first
        if behind:
            self._pool.free(self.held[:behind], low_priority=True)
            del self.held[:behind]
            at, count = self._first * self._groups, behind * self._groups
            self._tables[at : at + count] = array("i", [-1]) * count
            self._first += behind
        return behind > 0

    def retain(self, boundary: int) -> None:
        """Give normal priority to the blocks that a hit at this block boundary needs."""
        for index in reversed(range(self._window_start(boundary * self._block_size), boundary)):
            self._pool.retain(self._key(index))

    def _window_start(self, position: int) -> int:
        return window_start(self._window, position, self._block_size)
