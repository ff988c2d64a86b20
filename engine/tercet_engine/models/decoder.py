"""A Llama-style decoder, written once against the operations of `tercet_kernels`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tercet_kernels.interface import Cache, CacheShape, Matrix, Operations, Rows
from tercet_kernels.quantized import bytes_a_weight

TABLE_BITS = 8
"""For the embeddings and the head of any quantized model: their errors reach the logits whole."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    attention_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    rope_frequencies: torch.Tensor  # [head_dim / 2]
    rope_magnitude: float

    @property
    def cache_shapes(self) -> list[CacheShape]:
        return [CacheShape(self.kv_heads, self.head_dim)] * self.layers

    @property
    def parameters(self) -> int:
        """In the matrices, which is nearly all of them."""
        return self.layer_parameters + self._table_parameters

    @property
    def layer_parameters(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.hidden * self.layers * (attention + 3 * self.intermediate)

    @property
    def _table_parameters(self) -> int:
        return self.hidden * (1 if self.tied_embeddings else 2) * self.vocabulary

    def weight_bytes(self, dtype: torch.dtype, bits: int | None) -> int:
        if bits is None:
            return self.parameters * dtype.itemsize
        tables = self._table_parameters * bytes_a_weight(TABLE_BITS)
        return int(self.layer_parameters * bytes_a_weight(bits) + tables)

    def rotations(self, positions: int) -> torch.Tensor:
        angles = torch.outer(torch.arange(positions).float(), self.rope_frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * self.rope_magnitude


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: torch.Tensor
    qkv: Matrix
    attention_output: Matrix
    mlp_norm: torch.Tensor
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True, kw_only=True)
class Decoder:
    architecture: Architecture
    embeddings: Matrix
    layers: Sequence[Layer]
    final_norm: torch.Tensor
    head: Matrix
    rotations: torch.Tensor  # [positions, head_dim]

    def forward(self, ops: Operations[Rows], caches: Sequence[Cache]) -> Rows:
        """The logits of the rows that sample: `[sampled rows, vocabulary]`."""
        eps = self.architecture.norm_eps
        scale = self.architecture.head_dim**-0.5
        # Each norm is fused with the addition before it, so a layer ends with the next one's.
        norms = [*(layer.attention_norm for layer in self.layers), self.final_norm]

        residual = ops.embed(self.embeddings)  # [rows, hidden]
        x = ops.rms_norm(residual, norms[0], eps)
        for layer, cache, next_norm in zip(self.layers, caches, norms[1:], strict=True):
            queries = ops.rope_and_store(ops.linear(x, layer.qkv), self.rotations, cache)
            x = ops.attention(queries, cache, scale)  # [rows, heads * head_dim]
            if layer is self.layers[-1]:  # the other rows are in the cache, which is all they owe
                x, residual = ops.sampled_rows(x), ops.sampled_rows(residual)
            x = ops.linear(x, layer.attention_output)
            x, residual = ops.add_rms_norm(x, residual, layer.mlp_norm, eps)
            x = ops.gated_silu(ops.linear(x, layer.gate_up))  # [rows, intermediate]
            x, residual = ops.add_rms_norm(ops.linear(x, layer.down), residual, next_norm, eps)
        return ops.linear(x, self.head)
