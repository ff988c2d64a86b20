"""Replacements for the modules of transformers' towers, which run on the `cpu` kernels.

Each is made from the module that it replaces, which is on the meta device and gives the shapes.
Those that are one family's own are in its file.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from tercet_engine.models.families.common import ACTIVATIONS
from tercet_engine.models.heads import LayerNorm
from tercet_kernels.interface import (
    Backend,
    Batch,
    EncoderOperations,
    Matrix,
    Program,
    RopeTable,
    Rows,
    Span,
)

_MAX_HEAD_DIM = 256  # within the limit of the attention kernel


class Packer:
    """Puts the checkpoint's values for a module's parameters into the backend's layouts."""

    def __init__(self, backend: Backend, read: Callable[[Tensor], Tensor]) -> None:
        self.backend = backend
        self.read = read
        """From a parameter on the meta device to its stored tensor."""

    def matrix(self, *modules: Any) -> Matrix:
        """Their outputs side by side. A convolution takes a flattened patch."""
        weight = torch.cat([self.read(module.weight).flatten(1) for module in modules])
        if modules[0].bias is None:
            return self.backend.matrix(weight)
        return self.backend.matrix(weight, torch.cat([self.read(each.bias) for each in modules]))

    def layer_norm(self, module: Any) -> LayerNorm:
        weight, bias = (self.backend.constant(self.read(p)) for p in (module.weight, module.bias))
        return LayerNorm(weight, bias, module.eps)


class Recorded(nn.Module, ABC):
    """A module whose forward pass is one replay of `compute`, with one tile as its only span."""

    program: Program
    width: int
    """Of a row of its input."""

    @abstractmethod
    def compute(self, ops: EncoderOperations[Rows], x: Rows) -> Rows: ...

    def trace(self, ops: EncoderOperations[Rows]) -> Rows:
        return self.compute(ops, ops.input_features(0, self.width))

    def forward(self, x: Tensor) -> Tensor:
        return self.replay(x)

    def replay(self, x: Tensor, rope_positions: Sequence[tuple[int, int, int]] = ()) -> Tensor:
        """From `[rows, width]` or `[1, rows, width]` to a new tensor with as many dimensions."""
        rows = x.reshape(-1, self.width).contiguous()
        token_ids, span = range(-1, -1 - len(rows), -1), Span(0, len(rows), (), samples=0)
        result = self.program(Batch(token_ids, [span], rows, rope_positions=rope_positions))
        # The next stage, of any image, overwrites the result. PyTorch would copy it with OpenMP's
        # threads, which then spin for milliseconds on the cores that our kernels need.
        return torch.from_numpy(result.numpy().copy()).view(*x.shape[:-2], *result.shape)


Replacements: TypeAlias = Mapping[nn.Module, Callable[[Packer, Any], Recorded]]
"""Modules of a tower, each with what makes its replacement."""


class Linear(Recorded):
    def __init__(self, packer: Packer, linear: Any) -> None:
        super().__init__()
        self.width, self._matrix = linear.weight[0].numel(), packer.matrix(linear)

    def compute(self, ops: EncoderOperations[Rows], x: Rows) -> Rows:
        return ops.linear(x, self._matrix)


class Block(Recorded):
    """A layer of a vision transformer: attention and an MLP, each after a norm."""

    def __init__(
        self,
        packer: Packer,
        norms: Sequence[Any],
        qkv: Sequence[Any],
        linears: Sequence[Any],
        head_dim: int,
        hidden_act: str,
        rope: RopeTable | None = None,
    ) -> None:
        """`linears` has attention's output projection, and then the two of the MLP."""
        super().__init__()
        self.width = qkv[0].in_features
        self._attention_norm, self._mlp_norm = map(packer.layer_norm, norms)
        self._qkv = packer.matrix(*qkv)
        self._out, self._up, self._down = map(packer.matrix, linears)
        self._head_dim, self._activation, self._rope = head_dim, ACTIVATIONS[hidden_act], rope

    @staticmethod
    def supports(hidden_act: str, head_dim: int) -> bool:
        return hidden_act in ACTIVATIONS and head_dim <= _MAX_HEAD_DIM

    def compute(self, ops: EncoderOperations[Rows], x: Rows) -> Rows:
        x = ops.add(x, self._attend(ops, ops.layer_norm(x, *self._attention_norm)))
        up = ops.linear(ops.layer_norm(x, *self._mlp_norm), self._up)
        return ops.add(x, ops.linear(ops.activate(up, self._activation), self._down))

    def _attend(self, ops: EncoderOperations[Rows], x: Rows) -> Rows:
        queries, keys, values = ops.split(ops.linear(x, self._qkv), *[self.width] * 3)
        if self._rope:
            rotations = ops.rotations(self._rope)
            queries, keys = ops.rope(queries, rotations), ops.rope(keys, rotations)
        mixed = ops.span_attention(queries, keys, values, self._head_dim, self._head_dim**-0.5)
        return ops.linear(mixed, self._out)
