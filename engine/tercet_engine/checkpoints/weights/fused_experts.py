"""Reads one expert's matrix from a tensor that holds all of a layer's: floats, FP8 or MXFP4."""

from typing import NamedTuple

import torch
from torch import Tensor

from tercet_engine.checkpoints.weights import fp8
from tercet_engine.checkpoints.weights.fp4 import mxfp4
from tercet_engine.checkpoints.weights.quantization import QuantizationConfig
from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_kernels.interface import Weight
from tercet_kernels.quantized import GROUP, columns_of


class FusedExpert(NamedTuple):
    number: int
    total: int
    hidden: int

    def weight(
        self,
        weights: Weights,
        quantization: QuantizationConfig | None,
        name: str,
        shape: tuple[int, int],
        columns: slice,
    ) -> Weight:
        if name not in weights and f"{name}_blocks" in weights:
            return columns_of(self._from_mxfp4(weights, name, *shape), columns)
        is_transposed = self._are_transposed(weights, name.rpartition(".")[0])
        dtype = fp8.FP8 if quantization and weights.dtype(name) == fp8.FP8 else None
        stored = weights.read(name, self.total, *shape[:: -1 if is_transposed else 1], dtype=dtype)
        own = stored[self.number].T if is_transposed else stored[self.number]
        if not (quantization and dtype):
            return own[:, columns]
        fp8.ignore_activation_scales(weights, name, "_")
        scales, scales_name = fp8.read_scales(weights, name)
        scales = scales[self.number] if scales.shape[:1] == (self.total,) else scales
        scales = scales.T if is_transposed and scales.ndim == 2 else scales
        return fp8.with_scales(own, scales, scales_name, quantization, columns)

    def bias(self, weights: Weights, name: str, outputs: int) -> Tensor:
        return weights.read(f"{name}_bias", self.total, outputs)[self.number]

    def _are_transposed(self, weights: Weights, module: str) -> bool:
        """Whether they are `[experts, inputs, outputs]`. One may be square, but never both."""
        gate_up, down = (weights.shape(f"{module}.{name}_proj") for name in ("gate_up", "down"))
        return bool(gate_up and down and {*gate_up[2:], *down[1:2]} != {self.hidden})

    def _from_mxfp4(self, weights: Weights, name: str, outputs: int, inputs: int) -> Weight:
        groups = self.total, outputs, inputs // GROUP
        blocks = weights.read(f"{name}_blocks", *groups, GROUP // 2, dtype=torch.uint8)
        exponents = weights.read(f"{name}_scales", *groups, dtype=torch.uint8)
        return mxfp4(blocks[self.number].flatten(1), exponents[self.number])
