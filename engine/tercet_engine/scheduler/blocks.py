"""The pool of KV blocks, and the prefix cache over it."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """A block is empty, held by sequences, or cached.

    A cached block has a reference count of 0. It is evicted only when no empty block is left.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._ref_counts = [0] * size
        # A stack, so that memory pages which are already resident are used first.
        self._empty = list(reversed(range(size)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # in order of eviction
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._cached)

    @property
    def cached(self) -> int:
        return len(self._cached)

    def ref_count(self, block: int) -> int:
        return self._ref_counts[block]

    def allocate(self) -> int:
        """Hold a block to write in. One must be available."""
        if not self._empty:
            self.evict([next(iter(self._cached))])
        block = self._empty.pop()
        self._ref_counts[block] = 1
        return block

    def share(self, prefix_hash: bytes) -> int | None:
        """Hold the full block that ends this prefix, if there is one."""
        block = self._block_by_hash.get(prefix_hash)
        if block is not None:
            self._ref_counts[block] += 1
            self._cached.pop(block, None)
        return block

    def free(self, table: list[int]) -> None:
        # Last block first, so that a prefix outlives its continuations.
        for block in reversed(table):
            self._ref_counts[block] -= 1
            if self._ref_counts[block] > 0:
                continue
            if block in self._hash_by_block:
                self._cached[block] = None
            else:
                self._empty.append(block)

    def cache(self, block: int, prefix_hash: bytes) -> None:
        """Add a held block, now full and computed, to the prefix cache."""
        if self._block_by_hash.setdefault(prefix_hash, block) == block:
            self._hash_by_block[block] = prefix_hash

    def evict(self, blocks: Iterable[int]) -> None:
        """Take blocks out of the prefix cache."""
        for block in blocks:
            if block in self._hash_by_block:
                del self._block_by_hash[self._hash_by_block.pop(block)]
            if block in self._cached:
                del self._cached[block]
                self._empty.append(block)
