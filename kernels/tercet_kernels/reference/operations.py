"""Each operation in plain PyTorch, written to be read."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tercet_kernels.interface import (
    Activation,
    ClampedSwiGLU,
    Function,
    RopeTable,
    Routing,
    TensorFunction,
    Weight,
)
from tercet_kernels.quantized import Quantized
from tercet_kernels.reference.caches import PagedCache
from tercet_kernels.reference.mixing import TokenMixing

_FUNCTIONS: dict[Function, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "gelu_erf": functional.gelu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "signed_sqrt": lambda x: x.sign() * x.abs().clamp(min=1e-6).sqrt(),
}


class Linear(NamedTuple):
    weight: Weight  # [outputs, inputs]
    bias: Tensor | None  # [outputs]
    dtype: torch.dtype

    def rows(self, outputs: Tensor | slice = slice(None)) -> Tensor:
        """These rows of the weight, dequantized if need be."""
        rows = self.weight[outputs]
        return rows.values(self.dtype) if isinstance(rows, Quantized) else rows


class LinearStack(NamedTuple):
    weight: Weight  # [matrices * outputs, inputs]
    matrices: int
    dtype: torch.dtype
    biases: Tensor | None = None  # [matrices, outputs]

    @property
    def outputs(self) -> int:
        return self.weight.shape[0] // self.matrices

    def linear(self, x: Tensor, matrix: int) -> Tensor:
        rows = slice(matrix * self.outputs, (matrix + 1) * self.outputs)
        bias = None if self.biases is None else self.biases[matrix]
        return functional.linear(x, Linear(self.weight, None, self.dtype).rows(rows), bias)


def choose_experts(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """The chosen experts' weights and indexes, each `[rows, top_k]`."""
    logits = logits.float()
    scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
    ranking = scores if routing.bias is None else scores + routing.bias
    if routing.top_groups < routing.groups:
        groups = ranking.unflatten(-1, (routing.groups, -1))
        best = groups.topk(2).values.sum(-1).topk(routing.top_groups).indices
        kept = torch.zeros_like(groups[..., 0], dtype=torch.bool).scatter(-1, best, True)
        ranking = groups.masked_fill(~kept[..., None], -torch.inf).flatten(1)
    chosen = ranking.topk(routing.top_k).indices
    weights = scores.gather(-1, chosen)
    if routing.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights if routing.scales is None else weights * routing.scales[chosen], chosen


def look_up(table: Linear, ids: Tensor, first_token: int | None) -> Tensor:
    """The rows of `table` for these ids. It gives zeros for those outside a vocabulary's shard."""
    if first_token is None:
        return table.rows(ids.clamp(min=0))
    rows = ids - first_token
    inside = (rows >= 0) & (rows < table.weight.shape[0])
    return table.rows(rows * inside).masked_fill(~inside[:, None], 0)


def rotations_at(positions: Tensor, table: RopeTable) -> Tensor:
    """`positions` is `[rows, 1]`, or has a column for each pair of dimensions."""
    angles = positions * table.frequencies
    return torch.cat([angles.cos() * table.magnitudes, angles.sin() * table.magnitudes], dim=-1)


class ElementwiseOperations:
    """Those that sum nothing and read no batch. The triton backend uses them as they are."""

    def split(self, x: Tensor, *widths: int) -> Sequence[Tensor]:
        return torch.split(x, list(widths), dim=-1)

    def concat(self, parts: Sequence[Tensor], heads: int = 1) -> Tensor:
        return torch.cat([part.unflatten(-1, (heads, -1)) for part in parts], dim=-1).flatten(1)

    def columns(self, x: Tensor, order: Tensor) -> Tensor:
        return x.index_select(1, order)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.add(x, y).to(x.dtype)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        heads: Tensor = x.unflatten(-1, (y.shape[1], -1))
        return (heads * y[..., None]).flatten(1).to(x.dtype)


class EagerOperations(ElementwiseOperations, TokenMixing):
    """`Operations` over tensors. Those that read other rows or a cache are in `mixing`."""

    def token_ids(self) -> Tensor:
        return torch.tensor(self._batch.all_token_ids(), device=self._device)

    def embed(
        self,
        table: Linear,
        scale: float = 1.0,
        first_token: int | None = None,
        image_token: int | None = None,
    ) -> Tensor:
        ids = self.token_ids()
        ids = ids if image_token is None else ids.where(ids >= 0, image_token)
        x = look_up(table, ids, first_token) * scale  # [rows, hidden]
        if self._batch.embeddings is not None and image_token is None:
            x[ids < 0] = self._batch.embeddings.to(x)[-1 - ids[ids < 0], : x.shape[1]]
        return x

    def input_features(self, first: int, width: int) -> Tensor:
        ids = self.token_ids()
        x = torch.zeros(len(ids), width, device=self._device)
        if self._batch.embeddings is not None:
            x[ids < 0] = self._batch.embeddings.to(x)[-1 - ids[ids < 0], first : first + width]
        return x

    def token_column(self, image_token: int) -> Tensor:
        ids = self.token_ids()
        return ids.where(ids >= 0, image_token)[:, None].float()

    def by_position(self, values: Tensor) -> Tensor:
        return values[self.row_positions, None]

    def rotations(self, table: RopeTable) -> Tensor:
        if not self._batch.rope_positions:
            return rotations_at(self.row_positions[:, None], table)
        positions = torch.tensor(self._batch.rope_positions, device=self._device)  # [rows, 3]
        return rotations_at(positions[:, table.axes], table)

    def adapters(self) -> Tensor:
        none = [-1] * len(self._batch.token_ids)
        return torch.tensor(self._batch.adapters or none, device=self._device)

    def sampled_rows(self, x: Tensor) -> Tensor:
        return x[self._batch.sampled_rows()]

    def host_call(
        self, x: Tensor, function: TensorFunction, width: int, *, reads_values: bool = False
    ) -> Tensor:
        return function(x)

    def head_sums(self, x: Tensor, heads: int) -> Tensor:
        return torch.sum(x.unflatten(-1, (heads, -1)), dim=-1)

    def activate(self, x: Tensor, function: Function) -> Tensor:
        return _FUNCTIONS[function](x)

    def gated(self, gate_up: Tensor, activation: Activation) -> Tensor:
        if activation == "relu2":
            return gate_up.relu().square()
        gate, up = gate_up.chunk(2, dim=-1)
        if not isinstance(activation, ClampedSwiGLU):
            return _FUNCTIONS[activation](gate) * up
        alpha, limit = activation
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return gate * (alpha * gate).sigmoid() * (up + 1)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = x + residual
        return self.rms_norm(total, weight, eps), total

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        return functional.layer_norm(x.float(), weight.shape, weight, bias, eps).to(x.dtype)

    def head_norm(self, x: Tensor, weights: Tensor, eps: float) -> Tensor:
        heads = x[:, : weights.numel()].unflatten(-1, weights.shape).float()
        normed = functional.rms_norm(heads, weights.shape[1:], eps=eps) * weights
        return torch.cat([normed.flatten(1).to(x.dtype), x[:, weights.numel() :]], dim=-1)

    def rope(self, x: Tensor, rotations: Tensor) -> Tensor:
        cos, sin = rotations[:, None].chunk(2, dim=-1)  # [rows, 1, head_dim / 2]
        low, high = x.unflatten(-1, (-1, rotations.shape[1])).chunk(2, dim=-1)
        rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
        return rotated.flatten(1).to(x.dtype)

    def rope_and_store(self, qkv: Tensor, rotations: Tensor, cache: PagedCache) -> Tensor:
        width = cache.data.shape[-2:].numel()  # of the keys, and of the values
        rotated = self.rope(qkv[:, :-width], rotations)
        self.store(torch.cat([rotated[:, -width:], qkv[:, -width:]], dim=-1), cache)
        return rotated[:, :-width]

    def linear(self, x: Tensor, matrix: Linear) -> Tensor:
        weight = matrix.rows()  # input features come in float32
        return functional.linear(x.to(weight.dtype), weight, matrix.bias)

    def head_linear(self, x: Tensor, matrices: LinearStack) -> Tensor:
        heads = enumerate(x.chunk(matrices.matrices, dim=-1))
        return torch.cat([matrices.linear(head, index) for index, head in heads], dim=-1)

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
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == expert)
            result = down.linear(self.gated(gate_up.linear(x[rows], expert), activation), expert)
            total[rows] += weights[rows, ranks, None] * result
        return total.to(x.dtype)

    def add_adapted(
        self, y: Tensor, x: Tensor, adapters: Tensor, down: LinearStack, up: LinearStack
    ) -> Tensor:
        y = y.clone()
        for adapter in set(self._batch.adapters) - {-1}:
            rows = adapters == adapter
            y[rows] += up.linear(down.linear(x[rows], adapter), adapter)
        return y
