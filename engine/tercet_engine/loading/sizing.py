"""How large the KV cache may be."""

import gc
from functools import partial

import torch

from tercet_engine.loading.machine import available_memory
from tercet_engine.models.decoder import CausalLM
from tercet_engine.runtime.device import LocalDevice
from tercet_engine.runtime.runner import ModelRunner
from tercet_engine.types.errors import NotEnoughMemoryError
from tercet_engine.types.plan import Chunk, Request, TokenView
from tercet_engine.types.sampling import MAX_LOGPROBS, Sampling
from tercet_kernels.caches import BLOCK_SIZE, CacheLayout
from tercet_kernels.capture import empty_cache
from tercet_kernels.cpu.memory import trim_heap
from tercet_kernels.interface import Backend, Capacity

_CPU_CACHE_BYTES = 4 * 2**30
_MAX_DEFAULT_CACHE_TOKENS = 2**20  # a tiny model would get tens of millions
_MAX_DEFAULT_STATES = 256
_STATES_BESIDE_TOKENS = 4  # a sequence reads one state and writes another; the rest are snapshots
_WORKING_BYTES = 256 * 2**20  # activations, and the matrix that is being loaded
_PROFILED_POSITIONS = 4096
_GPU_MEMORY_UTILIZATION = 0.9  # the rest is for fragmentation, and for other users of the device


def free_memory(device: torch.device) -> int:
    return available_memory() if device.type == "cpu" else torch.cuda.mem_get_info(device)[0]


def estimated_room(weight_bytes: int, backend: Backend, local_ranks: int) -> int:
    """Bytes for the cache, worked out before the weights are loaded.

    On a CPU, the memory is shared among the `local_ranks`.
    """
    if backend.device.type == "cuda":
        release_unused_memory()  # an earlier engine may have left much in PyTorch's allocator
    sharers = local_ranks if backend.device.type == "cpu" else 1
    free, needed = free_memory(backend.device), (weight_bytes + _WORKING_BYTES) * sharers
    if needed >= free:
        raise NotEnoughMemoryError(
            f"not enough memory: the model needs {_gib(needed)} and a KV cache, "
            f"and {_gib(free)} is free"
        )
    return (free - needed) // sharers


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
    for plan in wide, long:
        runner.launch(plan)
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


def cache_blocks(
    layout: CacheLayout, backend: Backend, room: int, wanted_tokens: int | None, local_ranks: int
) -> int:
    """`wanted_tokens` asks for a pool in which every layer could keep that many, beside a state."""
    block_bytes, groups = layout.block_bytes, max(len(layout.windows), 1)
    state_blocks = _STATES_BESIDE_TOKENS * layout.state_blocks
    if wanted_tokens is None:
        least = groups + state_blocks
        if room // block_bytes < least:
            raise NotEnoughMemoryError("not enough memory: the model leaves no room for a KV cache")
        on_cpu = backend.device.type == "cpu"
        share = min(room // 2, _CPU_CACHE_BYTES // local_ranks) if on_cpu else room
        most = _MAX_DEFAULT_CACHE_TOKENS // BLOCK_SIZE * groups
        most += _MAX_DEFAULT_STATES * layout.state_blocks
        return max(least, min(share // block_bytes, most))
    blocks = -(-wanted_tokens // BLOCK_SIZE) * groups + state_blocks
    if blocks * block_bytes > room:
        fitting = max(room // block_bytes - state_blocks, 0) // groups * BLOCK_SIZE
        raise NotEnoughMemoryError(
            f"not enough memory: a KV cache of {wanted_tokens} tokens needs "
            f"{_gib(blocks * block_bytes)}, and {_gib(room)} is free beside the model; "
            f"set --kv-cache-tokens to at most {fitting}"
        )
    return blocks


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
