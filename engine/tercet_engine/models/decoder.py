"""The decoder of every family, written once against the operations of `tercet_kernels`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from tercet_engine.models.architecture import Architecture
from tercet_engine.models.shard import Shard
from tercet_kernels.interface import Cache, CacheShape, Matrix, Operations, Rows, Stack


class CausalLM(Protocol):
    """`Decoder`, or `FallbackModel`."""

    @property
    def cache_shapes(self) -> Sequence[CacheShape]: ...

    def forward(self, ops: Operations[Any], caches: Sequence[Cache]) -> Any:
        """The logits of the rows that sample."""


@dataclass(frozen=True)
class Projection:
    matrix: Matrix
    order: torch.Tensor | None = None
    """The permutation of the inputs that GPTQ's `desc_act` needs, if any."""
    lora: tuple[Stack, Stack] | None = None  # every adapter's A, and every adapter's B
    gather: tuple[Shard, Sequence[int]] | None = None
    """Each rank's input width, if `order` spans the ranks and so needs an all-gather first."""

    def __call__(self, ops: Operations[Rows], x: Rows, adapters: Rows | None) -> Rows:
        inputs = self.gather[0].all_gather(ops, x, self.gather[1]) if self.gather else x
        inputs = inputs if self.order is None else ops.columns(inputs, self.order)
        y = ops.linear(inputs, self.matrix)
        if self.lora is None or adapters is None:
            return y
        return ops.add_adapted(y, x, adapters, *self.lora)


@dataclass(frozen=True)
class DenseMLP:
    gate_up: Projection
    down: Projection

    def __call__(self, ops: Operations[Rows], x: Rows, adapters: Rows | None) -> Rows:
        x = ops.gated_silu(self.gate_up(ops, x, adapters))  # [rows, intermediate]
        return self.down(ops, x, adapters)


@dataclass(frozen=True)
class MoE:
    router: Projection
    gate_up: Stack
    down: Stack
    top_k: int
    normalize: bool

    def __call__(self, ops: Operations[Rows], x: Rows, adapters: Rows | None) -> Rows:
        scores = self.router(ops, x, adapters)  # [rows, experts]
        return ops.experts(x, scores, self.gate_up, self.down, self.top_k, self.normalize)


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: torch.Tensor
    qkv: Projection
    head_norms: torch.Tensor | None  # [heads + kv_heads, head_dim]
    window: int | None
    attention_output: Projection
    attention_output_norm: torch.Tensor | None
    mlp_norm: torch.Tensor
    mlp: DenseMLP | MoE
    mlp_output_norm: torch.Tensor | None


@dataclass(frozen=True, kw_only=True)
class Decoder:
    architecture: Architecture
    embeddings: Matrix
    layers: Sequence[Layer]
    final_norm: torch.Tensor
    head: Projection
    rotations: torch.Tensor  # [positions, head_dim]
    has_adapters: bool
    shard: Shard

    @property
    def cache_shapes(self) -> Sequence[CacheShape]:
        return self.shard.cache_shapes(self.architecture)

    def forward(self, ops: Operations[Rows], caches: Sequence[Cache]) -> Rows:
        """The logits of the rows that sample: `[sampled rows, vocabulary]`."""
        eps = self.architecture.norm_eps
        scale = self.architecture.head_dim**-0.5
        # Each norm is fused with the preceding residual add, so each layer runs the next norm.
        norms = [*(layer.attention_norm for layer in self.layers), self.final_norm]

        def normed(x: Rows, weight: torch.Tensor | None) -> Rows:
            return x if weight is None else ops.rms_norm(x, weight, eps)

        def all_reduce(x: Rows) -> Rows:
            return self.shard.all_reduce(ops, x, self.architecture.hidden)

        adapters = ops.adapters() if self.has_adapters else None
        residual = all_reduce(ops.embed(self.embeddings))  # [rows, hidden]
        x = normed(residual, norms[0])
        for layer, cache, next_norm in zip(self.layers, caches, norms[1:], strict=True):
            x = layer.qkv(ops, x, adapters)
            if layer.head_norms is not None:
                x = ops.head_norm(x, layer.head_norms, eps)
            x = ops.rope_and_store(x, self.rotations, cache)
            x = ops.attention(x, cache, scale, layer.window)  # [rows, heads * head_dim]
            # The last layer's keys and values are stored, so only rows that sample need the rest.
            if layer is self.layers[-1]:
                x, residual = ops.sampled_rows(x), ops.sampled_rows(residual)
                adapters = None if adapters is None else ops.sampled_rows(adapters)
            x = normed(
                all_reduce(layer.attention_output(ops, x, adapters)), layer.attention_output_norm
            )
            x, residual = ops.add_rms_norm(x, residual, layer.mlp_norm, eps)
            x = normed(all_reduce(layer.mlp(ops, x, adapters)), layer.mlp_output_norm)
            x, residual = ops.add_rms_norm(x, residual, next_norm, eps)
        widths = self.shard.widths(self.architecture.vocabulary)
        return self.shard.all_gather(ops, self.head(ops, x, adapters), widths)
