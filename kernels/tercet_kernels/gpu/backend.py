"""The triton backend and its operations."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
import triton
from torch import Tensor
from torch.nn import functional

from tercet_kernels.caches import BLOCK_SIZE, CacheLayout, CacheSpec, KVSpec
from tercet_kernels.gpu import rows
from tercet_kernels.gpu.attention import Hardware, attention
from tercet_kernels.gpu.matmul import Routes, quantized_linear
from tercet_kernels.gpu.padding import NULL_BLOCKS, Buffers, Inputs
from tercet_kernels.gpu.programs import GraphProgram, eager_program, use_device
from tercet_kernels.gpu.sampling import Sampler
from tercet_kernels.interface import (
    Activation,
    BackendError,
    Caches,
    Capacity,
    Forward,
    Operations,
    Program,
    RopeTable,
    Routing,
    Samples,
    SamplingRow,
    TensorFunction,
    Weight,
)
from tercet_kernels.quantized import Quantized
from tercet_kernels.reference.backend import TorchTensors
from tercet_kernels.reference.operations import Linear, LinearStack, choose_experts, rotations_at

logger = logging.getLogger(__name__)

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
        self._has_widened = False

    def matrix(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        return super().matrix(
            self._readable(weight) if isinstance(weight, Quantized) else weight, bias
        )

    def _readable(self, weight: Quantized) -> Weight:
        """The kernels read int4 and int8, with a scale and a zero point for each group."""
        if weight.format in ("int4", "int8") and weight.mins is weight.super_scales is None:
            middle = torch.full_like(weight.scales, 2 ** (weight.bits - 1), dtype=torch.uint8)
            return replace(weight, zeros=middle if weight.zeros is None else weight.zeros)
        if not self._has_widened:
            logger.warning("on the triton backend, some quantized weights are widened to 16 bits")
        self._has_widened = True
        return weight.to(self.device).values(self.dtype)

    def cache_layout(self, specs: Sequence[CacheSpec]) -> CacheLayout:
        """The kernels take one block table, so window layers keep their blocks too."""
        return super().cache_layout([replace(_checked(spec), window=None) for spec in specs])

    def caches(self, layout: CacheLayout, blocks: int) -> Caches:
        specs = map(_checked, layout.specs)
        sizes = [(NULL_BLOCKS + blocks, 2, s.kv_heads, BLOCK_SIZE, s.head_dim) for s in specs]
        layers = [torch.empty(size, device=self.device, dtype=self.dtype) for size in sizes]
        return Caches(layers, (layer[NULL_BLOCKS:] for layer in layers))

    def record(self, forward: Forward, capacity: Capacity) -> Program:
        hardware, device = self.hardware, self.device

        def step(inputs: Inputs) -> Tensor:
            use_device(device)
            output: Tensor = forward(cast(Operations[Tensor], TritonOperations(inputs, hardware)))
            return output

        buffers = Buffers(capacity, device, self.dtype)
        return GraphProgram(step, buffers, device) if self.graphs else eager_program(step, buffers)

    def sample(self, logits: Tensor, sampling_rows: Sequence[SamplingRow]) -> Samples:
        use_device(self.device)
        return self._sampler.sample(logits, sampling_rows)


class TritonOperations:
    """The `Operations` that Llama-like families need, over one bucket's rows, padding included."""

    head_norm = staticmethod(rows.head_norm)
    add_rms_norm = staticmethod(rows.add_rms_norm)

    def __init__(self, inputs: Inputs, hardware: Hardware) -> None:
        self._inputs = inputs
        self._hardware = hardware
        self._lora_routes: tuple[Tensor, Routes] | None = None

    def embed(
        self,
        table: Linear,
        scale: float = 1.0,
        first_token: int | None = None,
        image_token: int | None = None,
    ) -> Tensor:
        assert (scale, image_token) == (1, None)
        return self._inputs.embed(table, first_token)

    def rotations(self, table: RopeTable) -> Tensor:
        return rotations_at(self._inputs.columns.positions[:, None], table)

    def gated(self, gate_up: Tensor, activation: Activation) -> Tensor:
        assert activation == "silu"
        return rows.gated_silu(gate_up)

    def linear(self, x: Tensor, matrix: Linear) -> Tensor:
        if isinstance(matrix.weight, Quantized):
            return quantized_linear(x, matrix.weight, matrix.bias)
        return functional.linear(x, matrix.weight, matrix.bias)

    def concat(self, parts: Sequence[Tensor], heads: int = 1) -> Tensor:
        return torch.cat([part.unflatten(1, (heads, -1)) for part in parts], -1).flatten(1)

    def columns(self, x: Tensor, order: Tensor) -> Tensor:
        return x.index_select(1, order)

    def host_call(self, x: Tensor, function: TensorFunction, width: int) -> Tensor:
        return function(x)

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        gate_up: LinearStack,
        down: LinearStack,
        routing: Routing,
        activation: Activation = "silu",
    ) -> Tensor:
        weights, chosen = choose_experts(logits, routing)
        routes = Routes(chosen.flatten(), down.matrices)
        results = routes.linear(self.gated(routes.linear(x, gate_up), activation), down)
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


def _checked(spec: CacheSpec) -> KVSpec:
    if not isinstance(spec, KVSpec) or spec.head_dim > _MAX_HEAD_DIM:
        raise BackendError(
            f"the triton backend caches only keys and values, with heads of up to {_MAX_HEAD_DIM}; "
            "use the reference backend"
        )
    return spec


def _hardware(device: torch.device) -> Hardware:
    use_device(device)
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Hardware(properties["multiprocessor_count"], properties["max_shared_mem"])
