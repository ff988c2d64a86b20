"""One memory budget for all the engines of a process.

The system knows what they have taken. But a KV cache on a CPU takes memory only as it is written,
so the rest of it looks free: the budget keeps that from being promised twice.
"""

import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import trio

from tercet_engine.loading.memory.amounts import Estimate, Reserved, device_id

if TYPE_CHECKING:
    from tercet_engine.loading.spec import LoadSpec, MemoryProfile

_ENGINE_BYTES = 64 * 2**20  # a tokenizer, and a step's buffers
_WORKER_BYTES = 256 * 2**20  # an interpreter with torch
_POLL_SECONDS = 0.05


def overhead(workers: int) -> Counter[str]:
    """What an engine takes beside its weights and its cache."""
    return Counter({device_id("cpu"): _ENGINE_BYTES + workers * _WORKER_BYTES})


class Claim:
    """One engine's part of the budget."""

    def __init__(
        self,
        later_models: Sequence[Estimate] = (),
        request_bytes: int = 0,
        on_demand: Sequence[Estimate] = (),
    ) -> None:
        self.others = Reserved({}, later_models, on_demand, request_bytes)
        self.size = Counter[str]()
        """Once it has loaded, about the bytes that it holds with a full cache, by `device_id`."""


class MemoryBudget:
    """Engines in any thread may share it, each under its own `trio.run`."""

    def __init__(self) -> None:
        self._loading = threading.Lock()
        self._unwritten: dict[Claim, Callable[[], Mapping[str, int]]] = {}

    @asynccontextmanager
    async def loading(self, claim: Claim) -> AsyncIterator[Reserved]:
        """One load at a time, or two would count on the same free memory."""
        while not self._loading.acquire(blocking=False):  # noqa: ASYNC110 (it spans threads)
            await trio.sleep(_POLL_SECONDS)
        try:
            unwritten = Counter(claim.others.unwritten)
            for measure in self._unwritten.copy().values():
                unwritten.update(measure())
            yield replace(claim.others, unwritten=unwritten)
        finally:
            self._loading.release()

    @contextmanager
    def holding(
        self, claim: Claim, spec: "LoadSpec", profile: "MemoryProfile", written: Callable[[], int]
    ) -> Iterator[None]:
        """Enter it before `loading` exits. `written` counts the blocks that are in memory."""
        drafts = [profile.draft] if profile.draft else []

        def unwritten() -> Mapping[str, int]:
            sizes = Counter[str]()
            for its, blocks in (profile, written()), *((draft, 0) for draft in drafts):
                for device in (each for each in its.devices if each.endswith("/cpu")):
                    sizes[device] += (its.blocks - blocks) * its.block_bytes
            return sizes

        claim.size = overhead(spec.options.tp if spec.options.has_workers else 0)
        for each in profile, *drafts:
            for device in each.devices:
                claim.size[device] += each.weight_bytes + each.cache_bytes
        self._unwritten[claim] = unwritten
        try:
            yield
        finally:
            del self._unwritten[claim]


BUDGET = MemoryBudget()
