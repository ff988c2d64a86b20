"""The shape of a model that our own decoder computes, in terms that no family owns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from tercet_engine.models.weights.awq_gptq import Packing
from tercet_kernels.quantized import bytes_a_weight

TABLE_BITS = 8
"""For the embeddings and the head of a model that we round: their errors reach the logits whole."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a family stores its weights, where that differs from Llama."""

    renamed: Mapping[str, str] = field(default_factory=dict)
    """Its name for each part of a Llama's tensor's name."""
    qkv: Literal["apart", "stacked", "by key head"] = "apart"
    gate_up: Literal["apart", "stacked"] = "apart"
    interleaved_rope: bool = False
    """Whether it rotates neighbours together, rather than the two halves."""


class Experts(NamedTuple):
    total: int
    chosen: int
    intermediate: int
    normalize: bool
    layers: frozenset[int]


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
    windows: tuple[int | None, ...]
    """For each layer, how many tokens it sees, if not all."""
    norm_eps: float
    head_norms: bool
    output_norms: bool
    """Whether what attention and the network give is normed before it is added."""
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    rope_frequencies: torch.Tensor  # [rotated / 2]
    rope_magnitude: float
    experts: Experts | None
    layout: Layout
    packing: Packing | None

    @property
    def parameters(self) -> int:
        """In the matrices, which is nearly all of them."""
        return self.layer_parameters + self._table_parameters

    @property
    def layer_parameters(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        inner = self.layers * self.intermediate
        if experts := self.experts:
            inner += len(experts.layers) * (
                experts.total * experts.intermediate - self.intermediate
            )
        return self.hidden * (self.layers * attention + 3 * inner)

    @property
    def _table_parameters(self) -> int:
        return self.hidden * (1 if self.tied_embeddings else 2) * self.vocabulary

    def weight_bytes(self, dtype: torch.dtype, bits: int | None) -> int:
        layer_bits = 4 if self.packing else bits
        layers = bytes_a_weight(layer_bits) if layer_bits else dtype.itemsize
        tables = bytes_a_weight(TABLE_BITS) if bits else dtype.itemsize
        return int(self.layer_parameters * layers + self._table_parameters * tables)

    def head_order(self) -> torch.Tensor:
        """An order of a head's dimensions in which its two halves are what is rotated together.

        With queries and keys both in that order their products are the same, so one kernel serves
        partial and interleaved rotations too.
        """
        pairs = len(self.rope_frequencies)
        rotated, still = torch.arange(2 * pairs), torch.arange(2 * pairs, self.head_dim)
        halves = rotated.view(-1, 2).T if self.layout.interleaved_rope else rotated.view(2, -1)
        return torch.cat([halves, still.view(2, len(still) // 2)], dim=1).flatten()

    def rotations(self, positions: int) -> torch.Tensor:
        angles = torch.outer(torch.arange(positions).float(), self.rope_frequencies)
        still = torch.zeros(positions, self.head_dim // 2 - len(self.rope_frequencies))
        cos, sin = angles.cos() * self.rope_magnitude, angles.sin() * self.rope_magnitude
        return torch.cat([cos, still + 1, sin, still], dim=-1)
