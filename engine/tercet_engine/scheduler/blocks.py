"""The pool of blocks that every kind of cache draws on, and the prefix cache over it."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import TypeAlias

Allocation: TypeAlias = tuple[int, ...]
"""Blocks that are allocated, shared and evicted together. The pool knows it by its first block."""

_LOW_PRIORITY_SHARE = 4  # one in this many of the blocks that no sequence needs


class BlockPool:
    """A block is empty, held by sequences, or cached.

    A cached block has a reference count of 0. It is evicted only when no empty block is left, and
    in LRU order within its priority. Low priority is for what is bulky and seldom hit. It is
    evicted first, but only down to a quota, or a cache full of stale prefixes would keep it out.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.cached = 0
        self._ref_counts = [0] * size
        # A stack, so that memory pages which are already resident are used first.
        self._empty = list(reversed(range(size)))
        self._lru: OrderedDict[int, Allocation] = OrderedDict()
        self._low_lru: OrderedDict[int, Allocation] = OrderedDict()
        self._low: set[int] = set()  # held or cached
        self._retained: set[int] = set()  # `free` does not lower their priority
        self._low_held = self._low_cached = 0  # in blocks
        self._by_key: dict[bytes, Allocation] = {}
        self._keys: dict[int, bytes] = {}
        self._hits: dict[bytes, int] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._by_key

    @property
    def available(self) -> int:
        return len(self._empty) + self.cached

    @property
    def available_at_low_priority(self) -> int:
        return max(len(self._empty) + self._low_cached, self._low_quota - self._low_held)

    @property
    def _low_quota(self) -> int:
        return (self.available + self._low_held) // _LOW_PRIORITY_SHARE

    def ref_count(self, allocation: Allocation) -> int:
        return self._ref_counts[allocation[0]]

    def peek(self, key: bytes) -> Allocation | None:
        """What the prefix cache has under this key. It does not count as a use."""
        return self._by_key.get(key)

    def is_retained(self, key: bytes) -> bool:
        return key in self._by_key and self._by_key[key][0] in self._retained

    def allocate(self, count: int, *, low_priority: bool = False) -> Allocation:
        """Hold blocks to write in. That many must be available."""
        while len(self._empty) < count:
            over_quota = self._low_held + self._low_cached + count * low_priority > self._low_quota
            lru = self._low_lru if (self._low_lru and over_quota) or not self._lru else self._lru
            self.evict([self._keys[next(iter(lru))]])
        allocation = tuple(self._empty[-count:])
        del self._empty[-count:]
        self._ref_counts[allocation[0]] = 1
        self._set_priority(allocation, low=low_priority)
        return allocation

    def share(self, key: bytes) -> Allocation:
        """Hold what the prefix cache has under this key."""
        allocation = self._by_key[key]
        first = allocation[0]
        if not self._ref_counts[first]:
            self.cached -= len(allocation)
            if first in self._low:
                self._low_cached -= len(allocation)
                self._low_held += len(allocation)
            del (self._low_lru if first in self._low else self._lru)[first]
        self._ref_counts[first] += 1
        return allocation

    def free(self, allocations: Sequence[Allocation], *, low_priority: bool = False) -> None:
        # Last first, so that a prefix outlives its continuations.
        for allocation in reversed(allocations):
            first = allocation[0]
            if self._ref_counts[first] > 1:
                self._ref_counts[first] -= 1
            elif first in self._keys:
                if low_priority and first not in self._retained:
                    self._set_priority(allocation, low=True)
                self._ref_counts[first] = 0
                self.cached += len(allocation)
                if first in self._low:
                    self._low_held -= len(allocation)
                    self._low_cached += len(allocation)
                (self._low_lru if first in self._low else self._lru)[first] = allocation
            else:
                self._set_priority(allocation, low=False)
                self._ref_counts[first] = 0
                self._empty += allocation

    def cache(self, allocation: Allocation, key: bytes) -> bool:
        """Add held blocks, now computed, to the prefix cache. False if it keeps an older copy."""
        if (older := self._by_key.get(key)) is not None:
            in_use = self._ref_counts[older[0]] or older[0] in self._retained
            if in_use and older[0] not in self._low:
                return False
            self.evict([key])  # it is nearer to eviction, which would cut off all that follows it
        self._by_key[key], self._keys[allocation[0]] = allocation, key
        return True

    def count_hit(self, key: bytes) -> int:
        """How often this has been called since the entry was cached. 0 if there is none."""
        if key in self._by_key:
            self._hits[key] = self._hits.get(key, 0) + 1
        return self._hits.get(key, 0)

    def retain(self, key: bytes) -> None:
        """Give an entry normal priority from now on, and make it the most recently used."""
        if key in self._by_key:
            allocation = self.share(key)
            self._retained.add(allocation[0])
            self._set_priority(allocation, low=False)
            self.free([allocation])

    def demote(self, key: bytes) -> None:
        """Undo `retain`."""
        if key in self._by_key:
            allocation = self.share(key)
            self._retained.discard(allocation[0])
            self.free([allocation], low_priority=True)

    def evict(self, keys: Iterable[bytes]) -> None:
        """Take entries out of the prefix cache. Sequences that hold their blocks keep them."""
        for key in keys:
            if key in self._by_key:
                allocation = self.share(key)
                del self._by_key[key], self._keys[allocation[0]]
                self._retained.discard(allocation[0])
                self._hits.pop(key, None)
                self.free([allocation])

    def evict_all(self) -> None:
        self.evict(list(self._by_key))

    def _set_priority(self, held: Allocation, *, low: bool) -> None:
        if low != (held[0] in self._low):
            self._low ^= {held[0]}
            self._low_held += len(held) if low else -len(held)
