"""Copies entries out of the prefix cache and into it. These run on the step thread, between steps.

None of them holds a block after it returns, so the scheduler's counts stay as they were.
"""

import weakref
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tercet_engine.disk_cache.cache_folder import Bytes
from tercet_engine.runtime.device import Device
from tercet_engine.scheduler.blocks import BlockPool


class InMemory(NamedTuple):
    present: set[bytes]
    retained: set[bytes]
    available_blocks: int


class BlockTransfer:
    def __init__(self, pool: BlockPool, device: Device) -> None:
        self.is_enabled = True
        self._pool = pool
        self._device: Device = weakref.proxy(device)  # a closed engine must not keep its model

    def survey(self, keys: Iterable[bytes]) -> InMemory:
        present = {key for key in keys if key in self._pool}
        return InMemory(present, set(filter(self._pool.is_retained, present)), self._pool.available)

    def copy_out(self, keys: Iterable[bytes]) -> dict[bytes, Bytes]:
        """Those that have not been evicted since they were surveyed."""
        found = ((key, self._pool.peek(key)) for key in keys if self.is_enabled)
        return {
            key: self._device.read_blocks(blocks).reshape(-1) for key, blocks in found if blocks
        }

    def copy_in(self, entries: Mapping[bytes, Bytes], prefix: Mapping[bytes, int]) -> None:
        """`prefix` has these and the entries that they are used with, each with its size."""
        pool = self._pool
        # So that the new ones do not evict the others.
        held = {key: pool.share(key) for key in prefix if key in pool}
        try:
            for key, data in entries.items():
                if self.is_enabled and key not in held and prefix[key] <= pool.available:
                    held[key] = blocks = pool.allocate(prefix[key])
                    self._device.write_blocks(blocks, data.reshape(len(blocks), -1))
                    pool.cache(blocks, key)
        finally:
            pool.free([held[key] for key in prefix if key in held])
