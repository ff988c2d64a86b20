"""The triton backend and its operations."""

import os
from collections.abc import Sequence

import torch
import triton
from torch import Tensor
from torch.nn import functional

from tercet_kernels.gpu import rows
from tercet_kernels.gpu.attention import Hardware, attention
from tercet_kernels.gpu.matmul import Routes, quantized_linear
from tercet_kernels.gpu.padding import NULL_BLOCKS, Buffers, Inputs
from tercet_kernels.gpu.programs import GraphProgram, eager_program, use_device
from tercet_kernels.gpu.sampling import Sampler
from tercet_kernels.interface import (
    BLOCK_SIZE,
    BackendError,
    CacheShape,
    Capacity,
    Forward,
    Program,
    Samples,
    SamplingRow,
    TensorFunction,
)
from tercet_kernels.quantized import Quantized
from tercet_kernels.reference.backend import TorchTensors
from tercet_kernels.reference.operations import Linear, LinearStack, choose_experts

_MAX_HEAD_DIM = 256
_INTERPRETER = Hardware(sm_count=2, shared_bytes=163 * 1024)


class TritonBackend(TorchTensors):
    """On a CUDA device or, in Triton's interpreter, on the CPU."""

    name = "triton"
    asynchronous = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        # Triton warns if this is unset.
        os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
        self.graphs = device.type == "cuda"
        self.hardware = _hardware(device) if device.type == "cuda" else _INTERPRETER
        self._sampler = Sampler(device)

    def cache(self, shape: CacheShape, blocks: int) -> Tensor:
        if shape.head_dim > _MAX_HEAD_DIM:
            raise BackendError(
                f"heads of {shape.head_dim} are too large (the limit is {_MAX_HEAD_DIM}); "
                "use the reference backend"
            )
        size = (NULL_BLOCKS + blocks, 2, shape.kv_heads, BLOCK_SIZE, shape.head_dim)
        return torch.empty(size, device=self.device, dtype=self.dtype)

    def record(self, forward: Forward, capacity: Capacity) -> Program:
        hardware, device = self.hardware, self.device

        def step(inputs: Inputs) -> Tensor:
            use_device(device)
            output: Tensor = forward(TritonOperations(inputs, hardware))
            return output

        buffers = Buffers(capacity, device, self.dtype)
        return GraphProgram(step, buffers, device) if self.graphs else eager_program(step, buffers)

    def sample(self, logits: Tensor, sampling_rows: Sequence[SamplingRow]) -> Samples:
        use_device(self.device)
        return self._sampler.sample(logits, sampling_rows)


class TritonOperations:
    """`Operations` over one bucket's rows, padding included."""

    head_norm = staticmethod(rows.head_norm)
    add_rms_norm = staticmethod(rows.add_rms_norm)
    gated_silu = staticmethod(rows.gated_silu)

    def __init__(self, inputs: Inputs, hardware: Hardware) -> None:
        self._inputs = inputs
        self._hardware = hardware
        self._lora_routes: tuple[Tensor, Routes] | None = None

    def embed(self, table: Linear) -> Tensor:
        return self._inputs.embed(table)

    def linear(self, x: Tensor, matrix: Linear) -> Tensor:
        if isinstance(matrix.weight, Quantized):
            return quantized_linear(x, matrix.weight, matrix.bias)
        return functional.linear(x, matrix.weight, matrix.bias)

    def columns(self, x: Tensor, order: Tensor) -> Tensor:
        return x.index_select(1, order)

    def host_call(self, x: Tensor, function: TensorFunction, width: int) -> Tensor:
        return function(x)

    def experts(
        self,
        x: Tensor,
        scores: Tensor,
        gate_up: LinearStack,
        down: LinearStack,
        top_k: int,
        normalize: bool,
    ) -> Tensor:
        weights, chosen = choose_experts(scores, top_k, normalize)
        routes = Routes(chosen.flatten(), down.matrices)
        results = routes.linear(rows.gated_silu(routes.linear(x, gate_up)), down)
        return (results.view(*chosen.shape, -1) * weights[..., None]).sum(1).to(x.dtype)

    def adapters(self) -> Tensor:
        return self._inputs.columns.adapters - 1

    def add_adapted(
        self, y: Tensor, x: Tensor, adapters: Tensor, down: LinearStack, up: LinearStack
    ) -> Tensor:
        if self._lora_routes is None or self._lora_routes[0] is not adapters:  # sort once a step
            self._lora_routes = adapters, Routes(adapters, down.matrices)
        routes = self._lora_routes[1]
        return y + routes.linear(routes.linear(x, down), up)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rows.add_rms_norm(x, None, weight, eps)[0]

    def rope_and_store(self, qkv: Tensor, rotations: Tensor, cache: Tensor) -> Tensor:
        return rows.rope_and_store(qkv, rotations, cache, self._inputs.columns)

    def attention(
        self, queries: Tensor, cache: Tensor, scale: float, window: int | None = None
    ) -> Tensor:
        return attention(queries, cache, scale, window, self._inputs, self._hardware)

    def sampled_rows(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._inputs.columns.sampled_rows)


def _hardware(device: torch.device) -> Hardware:
    use_device(device)
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Hardware(properties["multiprocessor_count"], properties["max_shared_mem"])
