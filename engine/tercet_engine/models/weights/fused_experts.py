"""Reads one expert's matrix from a tensor that holds all of a layer's, as floats or in MXFP4."""

from typing import NamedTuple

import torch
from torch import Tensor

from tercet_engine.models.weights.safetensors import Weights

_MXFP4_GROUP = 32
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # a code's top bit is its sign


class FusedExpert(NamedTuple):
    number: int
    total: int
    hidden: int

    def weight(self, weights: Weights, name: str, outputs: int, inputs: int) -> Tensor:
        if name not in weights and f"{name}_blocks" in weights:
            return self._from_mxfp4(weights, name, outputs, inputs)
        if self._are_transposed(weights, name.rpartition(".")[0]):
            return weights.read(name, self.total, inputs, outputs)[self.number].T
        return weights.read(name, self.total, outputs, inputs)[self.number]

    def bias(self, weights: Weights, name: str, outputs: int) -> Tensor:
        return weights.read(f"{name}_bias", self.total, outputs)[self.number]

    def _are_transposed(self, weights: Weights, module: str) -> bool:
        """Whether they are `[experts, inputs, outputs]`. One may be square, but never both."""
        gate_up, down = (weights.shape(f"{module}.{name}_proj") for name in ("gate_up", "down"))
        return bool(gate_up and down and {*gate_up[2:], *down[1:2]} != {self.hidden})

    def _from_mxfp4(self, weights: Weights, name: str, outputs: int, inputs: int) -> Tensor:
        """A byte has two codes, the low one first, and a group's scale is `2 ** (byte - 127)`."""
        groups = self.total, outputs, inputs // _MXFP4_GROUP
        blocks = weights.read(f"{name}_blocks", *groups, _MXFP4_GROUP // 2, dtype=torch.uint8)
        exponents = weights.read(f"{name}_scales", *groups, dtype=torch.uint8)
        values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.bfloat16)
        pairs = torch.cartesian_prod(values, values).flip(1)  # for each byte
        scales = (exponents[self.number] - 127.0).exp2().bfloat16()
        return (pairs[blocks[self.number].int()].flatten(2) * scales[..., None]).flatten(1)
