"""The prefix cache's second tier, which is on disk and outlives the process.

Before a request is queued, its task brings what the disk has of its prompt into the prefix cache,
where the scheduler finds it like any other hit. After it ends, a background task saves the prompt.
The files are read and written in Trio's worker threads; the step thread only copies memory.
"""

import logging
import math
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from hashlib import blake2b
from typing import TypeVar

import trio

from tercet_engine.disk_cache.block_transfer import BlockTransfer
from tercet_engine.disk_cache.cache_folder import OVERHEAD, Bytes, CacheFolder
from tercet_engine.runtime.bridge import Bridge
from tercet_engine.runtime.lease import Lease
from tercet_engine.scheduler.prefix_entries import PrefixEntries
from tercet_engine.types.errors import EngineError
from tercet_engine.types.plan import Request

logger = logging.getLogger(__name__)

T = TypeVar("T")

_BATCH_BYTES = 32 * 2**20  # copied between two steps
_MAX_UNSAVED = 256  # prompts; beyond that, the disk cannot keep up
_RESTORE_SECONDS = 30  # after which the prompt is computed instead
_PAUSE_SECONDS = 300  # and the disk is left alone for this long
_FLUSH_SECONDS = 10


class _Prompt:
    def __init__(self, entries: PrefixEntries, salt: bytes) -> None:
        self.entries = entries
        self.names = {key: blake2b(salt + key, digest_size=20).hexdigest() for key in entries.keys}


class DiskPrefixes:
    """`salts` has a hash of all that blocks depend on for each adapter, and last for none."""

    def __init__(
        self,
        folder: CacheFolder,
        bridge: Bridge,
        transfer: BlockTransfer,
        entries_of: Callable[[Request], PrefixEntries],
        salts: Sequence[str],
        block_bytes: int,
    ) -> None:
        self._folder, self._bridge, self._transfer = folder, bridge, transfer
        self._entries_of, self._salts, self._block_bytes = entries_of, salts, block_bytes
        self._send_unsaved, self._unsaved = trio.open_memory_channel[_Prompt | trio.Event](
            _MAX_UNSAVED
        )
        self._restoring = trio.Lock()  # so that requests with one prefix read it once
        self._threads = trio.CapacityLimiter(4)
        self._paused_until = -math.inf
        self._saving = trio.CancelScope(shield=True)

    @asynccontextmanager
    async def lease(self, requests: Sequence[Request]) -> AsyncIterator[Lease]:
        """`Bridge.lease`, with the prompts restored before it and saved after it."""
        is_paused = trio.current_time() < self._paused_until
        prompts = [] if is_paused else await self._restore_all(requests)
        try:
            async with self._bridge.lease(requests) as lease:
                yield lease
        finally:
            with suppress(trio.WouldBlock):
                for prompt in prompts:
                    self._send_unsaved.send_nowait(prompt)

    def disable(self) -> None:
        """For when the device's blocks may no longer be those that the salts stand for."""
        if self._transfer.is_enabled:
            logger.warning("the model's files have changed, so prefixes on disk are no longer used")
        self._transfer.is_enabled, self._paused_until = False, math.inf

    async def run(self) -> None:
        """Save prompts until `aclose`. Cancellation does not end it."""
        with self._saving:
            async for item in self._unsaved:
                if isinstance(item, trio.Event):
                    item.set()
                else:
                    with suppress(EngineError):
                        await self._save(item)

    async def flush(self) -> None:
        """Wait, for a limited time, until the prompts of the requests that have ended are saved."""
        with trio.move_on_after(_FLUSH_SECONDS):
            if not self._saving.cancel_called:
                await self._send_unsaved.send(reached := trio.Event())
                await reached.wait()

    async def aclose(self) -> None:
        """It needs the step thread to be running still."""
        with trio.CancelScope(shield=True):
            await self.flush()
        self._saving.cancel()

    async def _restore_all(self, requests: Sequence[Request]) -> list[_Prompt]:
        prompts = []
        with trio.move_on_after(_RESTORE_SECONDS) as wait, suppress(EngineError):
            # The replies to one prompt share its tuple.
            for request in {id(request.prompt): request for request in requests}.values():
                prompts.append(prompt := await self._in_thread(self._prompt, request))
                if not request.sampling.scores_prompt:  # or it has to be computed anyway
                    await self._restore(prompt)
        if wait.cancelled_caught and self._paused_until < trio.current_time():
            logger.warning(
                "prefixes on disk are too slow, and are skipped for %d s", _PAUSE_SECONDS
            )
            self._paused_until = trio.current_time() + _PAUSE_SECONDS
        return prompts

    async def _restore(self, prompt: _Prompt) -> None:
        if not (on_disk := await self._in_thread(self._on_disk, prompt)):
            return
        # Asking the step thread takes a step. Under the lock, one request would start in each.
        if not (await self._to_restore(prompt, on_disk))[0]:
            return
        async with self._restoring:
            # Another round follows a damaged entry, as a shorter prefix may still be whole.
            while await self._restore_longest(prompt, on_disk):
                pass

    async def _restore_longest(self, prompt: _Prompt, on_disk: set[bytes]) -> bool:
        """Whether it has found an entry to be missing, and taken it out of `on_disk`."""
        needed, in_memory = await self._to_restore(prompt, on_disk)
        for batch in self._batches(needed, in_memory):
            found = await self._in_thread(self._read, prompt, batch)
            await self._bridge.run_between_steps(partial(self._transfer.copy_in, found, needed))
            if missing := set(batch) - found.keys():
                on_disk -= missing
                return True
        return False

    async def _to_restore(
        self, prompt: _Prompt, on_disk: set[bytes]
    ) -> tuple[dict[bytes, int], set[bytes]]:
        """The entries of a longer hit than memory has, if any, and those that are in memory."""
        entries = prompt.entries
        memory = await self._bridge.run_between_steps(partial(self._transfer.survey, entries.keys))
        needed = await self._in_thread(
            entries.to_restore, memory.present, on_disk, memory.available_blocks
        )
        return needed, memory.present

    async def _save(self, prompt: _Prompt) -> None:
        between_steps = self._bridge.run_between_steps
        memory = await between_steps(partial(self._transfer.survey, prompt.entries.keys))
        wanted, on_disk = await self._in_thread(
            self._make_room, prompt, memory.present, memory.retained
        )
        for batch in self._batches(wanted, on_disk):
            found = await between_steps(partial(self._transfer.copy_out, batch))
            if not await self._in_thread(self._write, prompt, found):
                break
        await self._in_thread(self._folder.touch, [prompt.names[key] for key in wanted])

    def _make_room(
        self, prompt: _Prompt, present: set[bytes], retained: set[bytes]
    ) -> tuple[dict[bytes, int], set[bytes]]:
        """The entries to have on disk, and those that already are."""
        on_disk = self._on_disk(prompt)
        most_blocks = self._folder.limit // (self._block_bytes + OVERHEAD)
        wanted = prompt.entries.to_save(present | on_disk, retained, most_blocks)
        blocks = sum(size for key, size in wanted.items() if key not in on_disk)
        names = (prompt.names[key] for key in wanted)
        fits = not blocks or self._folder.make_room(blocks * (self._block_bytes + OVERHEAD), names)
        return wanted if fits else {}, on_disk

    def _batches(self, entries: Mapping[bytes, int], skipped: set[bytes]) -> Iterator[list[bytes]]:
        batch: list[bytes] = []
        blocks = 0
        for key, size in entries.items():
            if key not in skipped:
                batch.append(key)
                blocks += size
            if blocks * self._block_bytes >= _BATCH_BYTES:
                yield batch
                batch, blocks = [], 0
        if batch:
            yield batch

    def _prompt(self, request: Request) -> _Prompt:
        return _Prompt(self._entries_of(request), self._salts[request.adapter].encode())

    def _on_disk(self, prompt: _Prompt) -> set[bytes]:
        return {key for key, name in prompt.names.items() if name in self._folder}

    def _read(self, prompt: _Prompt, keys: Sequence[bytes]) -> dict[bytes, Bytes]:
        found = {key: self._folder.read(prompt.names[key]) for key in keys}
        return {key: data for key, data in found.items() if data is not None}

    def _write(self, prompt: _Prompt, entries: Mapping[bytes, Bytes]) -> bool:
        return all(self._folder.write(prompt.names[key], [data]) for key, data in entries.items())

    async def _in_thread(self, work: Callable[..., T], *arguments: object) -> T:
        """A cancel does not wait for a disk that hangs."""
        return await trio.to_thread.run_sync(
            work, *arguments, abandon_on_cancel=True, limiter=self._threads
        )
