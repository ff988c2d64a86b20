"""The cpu backend's weights and KV cache, in the layouts that the C++ kernels read."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import cast

import torch

from tercet_kernels.caches import CacheLayout, CacheSpec, lay_out
from tercet_kernels.cpu import _native
from tercet_kernels.cpu.caches import block_bytes, reserve_caches
from tercet_kernels.cpu.memory import Arena, trim_heap
from tercet_kernels.cpu.packing import PackedMatrix, pack
from tercet_kernels.cpu.recorder import Recorder
from tercet_kernels.cpu.screening import UNDERFLOW, ScreenedHead, coarse_copy
from tercet_kernels.cpu.topology import Core, has_several_nodes, page_nodes
from tercet_kernels.cpu.variants import compresses
from tercet_kernels.interface import (
    CHUNK_ROWS,
    Backend,
    Batch,
    Caches,
    Capacity,
    Forward,
    Program,
    ReadySamples,
    Sample,
    Samples,
    SamplingRow,
    Span,
    Stack,
    Weight,
)

_TRIM_INTERVAL = 2**21  # weights packed between two calls of trim_heap
_SCREEN_CHUNK_ROWS = 256  # so that the temporaries stay in the CPU's cache


class CpuBackend(Backend):
    """Operations take and return float32. Unquantized weights, keys and values are in `dtype`.

    That is bfloat16, or float32 for an encoder, which has no paged cache.
    """

    asynchronous = False

    def __init__(
        self, name: str, threads: int, dtype: torch.dtype = torch.bfloat16, *, int8_kv: bool = False
    ) -> None:
        self.name = name
        self.device = torch.device("cpu")
        self.dtype = dtype
        self.processor = _native.Processor(name.removeprefix("cpu-"), threads)
        self.compresses = compresses(name) and dtype == torch.bfloat16
        self._int8_kv = int8_kv
        self._arena = Arena()
        self._untrimmed = 0
        self._cores: Sequence[Core] = ()

    def pin(self, cores: Sequence[Core]) -> None:
        """Keep each worker on its core, and what is recorded from now on near those who read it.

        The first core is left free for the calling thread, whose children would inherit a pin.
        """
        if all(self.processor.pin(thread, cores[thread].cpus) for thread in range(1, len(cores))):
            self._cores = cores

    def matrix(self, weight: Weight, bias: torch.Tensor | None = None) -> _native.Matrix:
        # Trimming takes milliseconds, which is too long to do for each of thousands of experts.
        self._untrimmed += weight.shape[0] * weight.shape[1]
        if self._untrimmed >= _TRIM_INTERVAL:
            trim_heap()
            self._untrimmed = 0
        outputs, bias = weight.shape[0], None if bias is None else self.constant(bias)
        chunks = (weight[at : at + CHUNK_ROWS] for at in range(0, outputs or 1, CHUNK_ROWS))
        return self._pack(chunks, outputs, bias)

    def matrix_from_chunks(self, chunks: Iterable[Weight], outputs: int) -> _native.Matrix:
        return self._pack(chunks, outputs, None)

    def lm_head(
        self, matrix: PackedMatrix, cached: Callable[[Callable[[], Stack]], Stack]
    ) -> _native.Matrix | ScreenedHead:
        if not self.compresses or matrix.format not in ("bfloat16", "compressed"):
            return matrix
        return ScreenedHead(matrix, *cached(lambda: self._screen(matrix)))

    def stack(
        self, weights: Iterable[Weight], biases: torch.Tensor | None = None
    ) -> list[_native.Matrix]:
        return [
            self.matrix(weight, None if biases is None else biases[index])
            for index, weight in enumerate(weights)
        ]

    def cache_layout(self, specs: Sequence[CacheSpec]) -> CacheLayout:
        return lay_out(specs, partial(block_bytes, int8=self._int8_kv))

    def caches(self, layout: CacheLayout, blocks: int) -> Caches:
        return reserve_caches(layout, blocks, int8=self._int8_kv)

    def record(self, forward: Forward, capacity: Capacity) -> Program:
        return self.record_stages([forward], capacity)[0]

    def record_stages(self, forwards: Iterable[Forward], capacity: Capacity) -> list[Program]:
        """They share their buffers, so a result is valid only until any of them is called."""
        recorder = Recorder(self.processor, self._arena, capacity, self.dtype)
        programs = [recorder.finish(forward(recorder)) for forward in forwards]
        for matrix in recorder.matrices if self._cores and has_several_nodes() else ():
            # A page that may not move, as in some containers, is only slower.
            _native.move_pages(*page_nodes(cast(PackedMatrix, matrix).tensors[0], self._cores))
        return programs

    def sample(self, logits: torch.Tensor, sampling_rows: Sequence[SamplingRow]) -> Samples:
        samples = self.processor.sample(logits.numpy()[: len(sampling_rows)], sampling_rows)
        return ReadySamples([sample and Sample(*sample) for sample in samples])

    def _pack(self, chunks: Iterable[Weight], rows: int, bias: torch.Tensor | None) -> PackedMatrix:
        places = self._arena, self.processor
        return pack(chunks, rows, bias, self.dtype, *places, compresses=self.compresses)

    def _screen(self, head: PackedMatrix) -> Stack:
        """The head's rows are read back, as it may never have been whole in any other form."""
        capacity = Capacity(_SCREEN_CHUNK_ROWS, 1, _SCREEN_CHUNK_ROWS)
        recorder = Recorder(self.processor, Arena(), capacity, self.dtype)
        read, errors = recorder.finish(recorder.embed(head)), []

        def chunk(first: int) -> Weight:
            rows = range(first, min(first + _SCREEN_CHUNK_ROWS, head.outputs))
            copy, its_errors = coarse_copy(read(Batch(rows, [Span(0, len(rows), (), 0)])))
            errors.append(its_errors)
            return copy

        chunks = map(chunk, range(0, head.outputs, _SCREEN_CHUNK_ROWS))
        copy, floor = self._pack(chunks, head.outputs, None), torch.full([head.outputs], UNDERFLOW)
        return [copy, self.matrix(torch.cat(errors), floor)]
