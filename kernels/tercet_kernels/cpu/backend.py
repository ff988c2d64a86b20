"""Lays tensors out for the C++ kernels. `src/kernels.h` describes the layouts."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from tercet_kernels.cpu import _native
from tercet_kernels.cpu.memory import Arena, reserve
from tercet_kernels.cpu.recorder import Recorder
from tercet_kernels.interface import (
    BackendError,
    CacheShape,
    Capacity,
    Draw,
    Forward,
    Program,
    ReadySamples,
    Sample,
    Samples,
)


class CpuBackend:
    """Weights, keys and values are bfloat16. Sums and activations are float32."""

    asynchronous = False

    def __init__(self, name: str, threads: int) -> None:
        self.name = name
        self.device = torch.device("cpu")
        self.dtype = torch.bfloat16
        self._processor = _native.Processor(name.removeprefix("cpu-"), threads)
        self._arena = Arena()

    def matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> _native.Matrix:
        outputs, inputs = weight.shape
        weight = weight.to(torch.bfloat16).contiguous()
        if inputs % 2 or outputs % _native.PANEL:
            weight = functional.pad(weight, (0, inputs % 2, 0, -outputs % _native.PANEL))
        pairs = weight.view(torch.int32).unflatten(0, (-1, _native.PANEL)).transpose(1, 2)
        panels = self._arena.zeros(*pairs.shape, dtype=torch.int32)  # [panels, pairs, PANEL]
        panels.copy_(pairs)
        bias_array = None if bias is None else self.constant(bias).numpy()
        return _native.Matrix(panels.numpy(), bias_array, inputs, outputs)

    def constant(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(torch.float32, copy=True).contiguous()

    def cache(self, shape: CacheShape, blocks: int) -> _native.Cache:
        if shape.head_dim > _native.MAX_HEAD_DIM:
            raise BackendError(
                f"heads of {shape.head_dim} are too large (the limit is {_native.MAX_HEAD_DIM}); "
                "use the reference back end"
            )
        memory = reserve(blocks * self.block_bytes(shape))
        return _native.Cache(memory.numpy(), shape.kv_heads, shape.head_dim)

    def block_bytes(self, shape: CacheShape) -> int:
        return _native.block_bytes(shape.kv_heads, shape.head_dim)

    def record(self, forward: Forward, capacity: Capacity) -> Program:
        recorder = Recorder(self._processor, self._arena, capacity.rows, capacity.spans)
        return recorder.finish(forward(recorder))

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> Samples:
        samples = self._processor.sample(logits.numpy()[: len(draws)], draws)
        return ReadySamples([sample and Sample(*sample) for sample in samples])

    def synchronize(self) -> None:
        """Each call has finished when it returns."""
