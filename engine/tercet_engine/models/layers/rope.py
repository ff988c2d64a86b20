"""Rotary position embeddings, and the other step inputs that depend on a row's position."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tercet_engine.models.builder import Builder
from tercet_engine.models.step import Forward
from tercet_kernels.interface import RopeTable


@dataclass(frozen=True)
class Rope:
    head_dim: int
    frequencies: tuple[float, ...]
    """One for each pair of dimensions that turns. There are none in a layer without RoPE."""
    magnitude: float = 1.0  # multiplies cos and sin: transformers' `attention_scaling`
    interleaved: bool = False
    """Whether it pairs adjacent dimensions (GPT-J style), not the two halves (NeoX style)."""
    axes: tuple[int, ...] = ()
    """M-RoPE: whether each frequency follows an image's time (0), height (1) or width (2)."""
    long_frequencies: tuple[float, ...] = ()
    """LongRoPE's, past `Architecture.short_context`. Cached keys rule out a switch on the way."""

    def head_order(self) -> Tensor:
        """A permutation of a head's dimensions, after which RoPE pairs `i` with `i + head_dim / 2`.

        Permuting queries and keys alike leaves their dot products unchanged, so one kernel also
        serves partial and interleaved RoPE.
        """
        pairs = len(self.frequencies)
        rotated, unrotated = torch.arange(2 * pairs), torch.arange(2 * pairs, self.head_dim)
        halves = rotated.view(pairs, 2).T if self.interleaved else rotated.view(2, pairs)
        return torch.cat([halves, unrotated.view(2, len(unrotated) // 2)], dim=1).flatten()

    def load(self, model: Builder) -> Forward:
        def for_all_pairs(values: Tensor, rest: int) -> Tensor:
            missing = self.head_dim // 2 - len(values)
            return model.constant(functional.pad(values, (0, missing), value=rest))

        is_long = self.long_frequencies and model.context > model.arch.short_context
        table = RopeTable(
            for_all_pairs(torch.tensor(self.long_frequencies if is_long else self.frequencies), 0),
            for_all_pairs(torch.full([len(self.frequencies)], float(self.magnitude)), 1),
            for_all_pairs(torch.tensor(self.axes, dtype=torch.int32), 0),
        )
        return lambda step, _: step.ops.rotations(table)


@dataclass(frozen=True)
class QueryScale:
    """Llama 4's attention temperature, which sharpens queries far into a long context."""

    beta: float
    period: int

    def load(self, model: Builder) -> Forward:
        periods = torch.arange(model.context) // self.period
        scales = model.constant(1 + self.beta * periods.log1p())
        return lambda step, _: step.ops.by_position(scales)
