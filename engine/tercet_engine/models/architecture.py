"""The hyperparameters of a model that our own decoder runs, in the same terms for every family."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from tercet_engine.models.weights.awq_gptq import QuantizationConfig
from tercet_kernels.quantized import bytes_per_weight

EMBEDDING_BITS = 8
"""`--quantize` keeps the embeddings and LM head at this width: the logits are sensitive to them."""


@dataclass(frozen=True, kw_only=True)
class WeightLayout:
    """How a family stores its weights, where that differs from Llama."""

    renamed: Mapping[str, str] = field(default_factory=dict)
    """Maps a dot-separated part of a Llama tensor name to this family's name for it."""
    qkv: Literal["separate", "fused", "by KV head"] = "separate"
    gate_up: Literal["separate", "fused"] = "separate"
    interleaved_rope: bool = False
    """Whether RoPE pairs adjacent dimensions (GPT-J style), not the two halves (NeoX style)."""


class Experts(NamedTuple):
    total: int
    top_k: int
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
    """Each layer's sliding window in tokens, or None for full attention."""
    norm_eps: float
    head_norms: bool  # QK-norm
    output_norms: bool
    """Whether the attention and MLP outputs are normalized before the residual addition."""
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    rope_frequencies: torch.Tensor  # [rotary_dim / 2]
    rope_magnitude: float  # multiplies cos and sin: transformers' `attention_scaling`
    experts: Experts | None
    layout: WeightLayout
    quantization: QuantizationConfig | None

    @property
    def parameters(self) -> int:
        """An estimate, which leaves out norms, biases and MoE routers."""
        return self.layer_parameters + self._embedding_parameters

    @property
    def layer_parameters(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        intermediate = self.layers * self.intermediate
        if experts := self.experts:
            intermediate += len(experts.layers) * (
                experts.total * experts.intermediate - self.intermediate
            )
        return self.hidden * (self.layers * attention + 3 * intermediate)

    @property
    def _embedding_parameters(self) -> int:
        return self.hidden * (1 if self.tied_embeddings else 2) * self.vocabulary

    def weight_bytes(self, dtype: torch.dtype, bits: int | None) -> int:
        layer_bits = 4 if self.quantization else bits
        layers = bytes_per_weight(layer_bits) if layer_bits else dtype.itemsize
        embeddings = bytes_per_weight(EMBEDDING_BITS) if bits else dtype.itemsize
        return int(self.layer_parameters * layers + self._embedding_parameters * embeddings)

    def head_order(self) -> torch.Tensor:
        """A permutation of a head's dimensions, after which RoPE pairs `i` with `i + head_dim / 2`.

        Permuting queries and keys alike leaves their dot products unchanged, so one kernel also
        serves partial and interleaved RoPE.
        """
        pairs = len(self.rope_frequencies)
        rotated, unrotated = torch.arange(2 * pairs), torch.arange(2 * pairs, self.head_dim)
        halves = rotated.view(-1, 2).T if self.layout.interleaved_rope else rotated.view(2, -1)
        return torch.cat([halves, unrotated.view(2, len(unrotated) // 2)], dim=1).flatten()

    def rotations(self, positions: int) -> torch.Tensor:
        angles = torch.outer(torch.arange(positions).float(), self.rope_frequencies)
        unrotated = torch.zeros(positions, self.head_dim // 2 - len(self.rope_frequencies))
        cos, sin = angles.cos() * self.rope_magnitude, angles.sin() * self.rope_magnitude
        return torch.cat([cos, unrotated + 1, sin, unrotated], dim=-1)
