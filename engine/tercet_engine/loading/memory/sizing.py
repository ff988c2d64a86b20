"""Whether a model fits, and how large its KV cache may be."""

import gc
from collections.abc import Mapping
from functools import partial

import torch

from tercet_engine.loading.machine import available_memory
from tercet_engine.loading.memory.amounts import device_id, gib
from tercet_engine.loading.spec import LoadSpec
from tercet_engine.models.decoder import CausalLM
from tercet_engine.runtime.device import LocalDevice
from tercet_engine.runtime.runner import ModelRunner
from tercet_engine.types.errors import NotEnoughMemoryError
from tercet_engine.types.plan import Chunk, Plan, Request, TokenView
from tercet_engine.types.sampling import MAX_LOGPROBS, Sampling
from tercet_kernels.caches import BLOCK_SIZE, CacheLayout
from tercet_kernels.capture import empty_cache
from tercet_kernels.cpu.memory import trim_heap
from tercet_kernels.interface import Backend, Capacity

MAX_DRAFT_CONTEXT = 32768
"""Also the tokens in a draft model's KV cache, for all replies together."""

_CPU_CACHE_BYTES = 4 * 2**30
_MIN_DEFAULT_CACHE_TOKENS = 2048
_MAX_DEFAULT_CACHE_TOKENS = 2**20  # a tiny model would get tens of millions
_MAX_DEFAULT_STATES = 256
_STATES_BESIDE_TOKENS = 4  # a sequence reads one state and writes another; the rest are snapshots
_WORKING_BYTES = 256 * 2**20  # activations, and the matrix that is being loaded
_PROFILED_POSITIONS = 4096
_GPU_MEMORY_UTILIZATION = 0.9  # the rest is for fragmentation, and for other users of the device


def free_memory(device: torch.device) -> int:
    return available_memory() if device.type == "cpu" else torch.cuda.mem_get_info(device)[0]


def least_tokens(wanted: int | None, context: int) -> int:
    """In the smallest KV cache that a model is loaded with."""
    return wanted or min(context, _MIN_DEFAULT_CACHE_TOKENS)


def blocks_for(layout: CacheLayout, tokens: int) -> int:
    """A pool in which every layer could keep that many, beside a state."""
    state_blocks = _STATES_BESIDE_TOKENS * layout.state_blocks
    return -(-tokens // BLOCK_SIZE) * max(len(layout.windows), 1) + state_blocks


class Room:
    """One rank's part of its device's free memory, measured before its weights are loaded.

    On a CPU, the memory is shared among the `local_ranks`.
    """

    def __init__(
        self, spec: LoadSpec, device: torch.device, weight_bytes: int, local_ranks: int
    ) -> None:
        self._spec, self._device, self._on_cpu = spec, device_id(device), device.type == "cpu"
        self._ranks = local_ranks if self._on_cpu else 1
        if not self._on_cpu:
            release_unused_memory()  # an earlier engine may have left much in PyTorch's allocator
        self._unwritten = spec.reserved.unwritten.get(self._device, 0)
        self._free = free_memory(device) - self._unwritten
        self._model_bytes = (weight_bytes + _WORKING_BYTES) * self._ranks
        if spec.draft_profile and self._on_cpu:
            self._model_bytes += spec.draft_profile.cache_bytes

    def set_measured(self, cache_bytes: int) -> None:
        """Replace the estimate with what `measured_room` has found."""
        self._model_bytes = self._free - cache_bytes

    def check(
        self,
        layout: CacheLayout | None = None,
        savings: Mapping[str, int] = {},
        *,
        beside_later_models: bool = False,
    ) -> None:
        """Raise a `NotEnoughMemoryError` unless the model fits, with its smallest cache if any.

        `savings` has the bytes that each way to shrink a rank's weights would save.
        """
        tokens = least_tokens(self._spec.options.kv_cache_tokens, self._spec.context)
        cache_bytes = blocks_for(layout, tokens) * layout.block_bytes * self._ranks if layout else 0
        later = self._spec.reserved.later_models if beside_later_models else ()
        needed = self._model_bytes + cache_bytes + sum(each.least[self._device] for each in later)
        if needed <= self._free:
            return
        subject, hint = "the model needs", ""
        if layout and (fitting := self._fitting_tokens(layout)) > 0:
            subject = f"a KV cache of {tokens} tokens and the model need"
            hint = f"; set --kv-cache-tokens to at most {fitting}"
        ways = (way for way, size in savings.items() if needed - size * self._ranks <= self._free)
        if way := next(ways, None):
            hint += f"; it would fit with {way}"
        free = f"{gib(max(self._free, 0))} is free"
        free += " beside the other models' KV caches" if self._unwritten else ""
        problem = f"not enough memory: {subject} {gib(needed)}, and {free}{hint}"
        raise NotEnoughMemoryError(problem, self._device, needed - self._free)

    def cache_blocks(self, layout: CacheLayout, mtp_bytes: int = 0) -> int:
        """`mtp_bytes` is a multi-token head's part of a block, which is left out of the cap."""
        self.check(layout)
        wanted, block_bytes = self._spec.options.kv_cache_tokens, layout.block_bytes * self._ranks
        least = blocks_for(layout, least_tokens(wanted, self._spec.context))
        if wanted:
            return least
        most = _MAX_DEFAULT_CACHE_TOKENS // BLOCK_SIZE * max(len(layout.windows), 1)
        most += _MAX_DEFAULT_STATES * layout.state_blocks
        if self._on_cpu:
            most = min(most, _CPU_CACHE_BYTES // (block_bytes - mtp_bytes * self._ranks))
        return max(least, min(self._share(least * block_bytes) // block_bytes, most))

    def _fitting_tokens(self, layout: CacheLayout) -> int:
        blocks = (self._free - self._model_bytes) // (layout.block_bytes * self._ranks)
        return (blocks - blocks_for(layout, 0)) // max(len(layout.windows), 1) * BLOCK_SIZE

    def _share(self, least_bytes: int) -> int:
        """The default cache: an equal part of what this model and the later ones leave."""
        room, models, reserved = self._free - self._model_bytes, 1, self._spec.reserved
        for candidates in *([each] for each in reserved.later_models), reserved.on_demand_models:
            sizes = ((it.least[self._device], self._device in it.sharing) for it in candidates)
            fitting = [(size, shares) for size, shares in sizes if size + least_bytes <= room]
            size, shares = max(fitting, default=(0, False))
            room, models = room - size, models + shares
        if not self._on_cpu:
            return room // models
        # Once the loads are over, requests can have most of their working memory.
        beside_requests = room + _WORKING_BYTES - reserved.request_bytes
        # One part stays free, for the rest of the machine and for a model that nobody announced.
        return min(room // (models + 1), beside_requests // models)


def measured_room(model: CausalLM, backend: Backend, capacity: Capacity) -> int:
    """Bytes for the cache on a GPU: what is free at the peak of the largest step.

    That step is recorded and run with a cache of one block, so its graphs and workspaces count.
    """
    release_unused_memory()
    runner = ModelRunner(LocalDevice(model, backend, 1, capacity))
    # The most rows that sample, and then the longest prefill chunk after a long prefix.
    spans, rows = min(capacity.spans, capacity.rows), min(capacity.rows, capacity.positions)
    chunk = partial(_dummy_chunk, backend.cache_layout(model.cache_specs))
    wide = [chunk(index, 0, (rows + index) // spans or 1) for index in range(spans)]
    long = [chunk(0, max(0, min(capacity.positions, _PROFILED_POSITIONS) - rows), rows)]
    for chunks in wide, long:
        runner.launch(Plan(chunks))
        runner.collect()
    free = free_memory(backend.device)  # PyTorch's allocator still holds the peak
    del runner
    release_unused_memory()
    return int(free * _GPU_MEMORY_UTILIZATION)


def _dummy_chunk(layout: CacheLayout, index: int, start: int, length: int) -> Chunk:
    sampling = Sampling(temperature=1, top_p=0.9, logprobs=MAX_LOGPROBS)
    request = Request(index, (0,) * length, 1, frozenset(), sampling, seed=0, group=0)
    tables = ((0,) * -(-(start + length) // BLOCK_SIZE),) * len(layout.windows)
    return Chunk(request, TokenView([], 0), start, request.prompt, tables, samples=True)


def release_unused_memory() -> None:
    gc.collect()
    empty_cache()
    trim_heap()
