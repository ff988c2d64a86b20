"""The cpu backend's weights and KV cache, in the layouts that the C++ kernels read."""

from collections.abc import Iterable, Sequence

import torch

from tercet_kernels.cpu import _native
from tercet_kernels.cpu.memory import Arena, reserve, trim_heap
from tercet_kernels.cpu.packing import pack
from tercet_kernels.cpu.recorder import Recorder
from tercet_kernels.interface import (
    BackendError,
    CacheShape,
    Capacity,
    Forward,
    Program,
    ReadySamples,
    Sample,
    Samples,
    SamplingRow,
    Weight,
    constant_dtype,
)


class CpuBackend:
    """The KV cache and unquantized weights are bfloat16. Operations take and return float32."""

    asynchronous = False

    def __init__(self, name: str, threads: int) -> None:
        self.name = name
        self.device = torch.device("cpu")
        self.dtype = torch.bfloat16
        self._processor = _native.Processor(name.removeprefix("cpu-"), threads)
        self._arena = Arena()

    def matrix(self, weight: Weight, bias: torch.Tensor | None = None) -> _native.Matrix:
        trim_heap()
        return pack(weight, None if bias is None else self.constant(bias), self._arena)

    def stack(self, weights: Iterable[Weight]) -> list[_native.Matrix]:
        return [self.matrix(weight) for weight in weights]

    def constant(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(constant_dtype(values), copy=True).contiguous()

    def cache(self, shape: CacheShape, blocks: int) -> _native.Cache:
        if shape.head_dim > _native.MAX_HEAD_DIM:
            raise BackendError(
                f"heads of {shape.head_dim} are too large (the limit is {_native.MAX_HEAD_DIM}); "
                "use the reference backend"
            )
        memory = reserve(blocks * self.block_bytes(shape))
        return _native.Cache(memory.numpy(), shape.kv_heads, shape.head_dim)

    def block_bytes(self, shape: CacheShape) -> int:
        return _native.block_bytes(shape.kv_heads, shape.head_dim)

    def record(self, forward: Forward, capacity: Capacity) -> Program:
        recorder = Recorder(self._processor, self._arena, capacity.rows, capacity.spans)
        return recorder.finish(forward(recorder))

    def sample(self, logits: torch.Tensor, sampling_rows: Sequence[SamplingRow]) -> Samples:
        samples = self._processor.sample(logits.numpy()[: len(sampling_rows)], sampling_rows)
        return ReadySamples([sample and Sample(*sample) for sample in samples])

    def synchronize(self) -> None:
        """Nothing to wait for: every call is synchronous."""
