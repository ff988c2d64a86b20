"""Group-wise int8 and int4 weights: the format that all backends take, and the quantizer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 32
"""Consecutive inputs that share a scale and a zero point."""

_CHUNK_VALUES = 2**17  # so that the temporaries stay in the CPU's cache
_SMALLEST_SCALE = 2**-24  # the smallest positive float16
# Fractions of a group's range to try. Clipping its extremes gives the other values finer steps.
_CLIP_RATIOS = {8: (1.0,), 4: (1.0, 0.95, 0.9)}


@dataclass(frozen=True)
class Quantized:
    """A weight is `(code - zero) * scale`.

    AWQ and GPTQ use the same formula and types. Their larger groups convert without loss, by
    repeating each scale and zero point.
    """

    bits: int
    inputs: int
    codes: Tensor  # uint8 [outputs, groups, GROUP * bits / 8]
    """With 4 bits, a group's byte `i` has input `i` in its low nibble and `i + 16` in its high."""
    scales: Tensor  # float16 [outputs, groups]
    zeros: Tensor  # uint8 [outputs, groups]

    @classmethod
    def from_codes(cls, bits: int, codes: Tensor, scales: Tensor, zeros: Tensor) -> "Quantized":
        """Pack `[outputs, inputs]` codes, given as one uint8 each."""
        inputs = codes.shape[1]
        groups = functional.pad(codes, (0, -inputs % GROUP)).unflatten(1, (-1, GROUP))
        if bits == 4:
            low, high = groups.chunk(2, dim=-1)
            groups = low | high << 4
        return cls(bits, inputs, groups, scales, zeros)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    def __getitem__(self, outputs: Tensor | slice) -> "Quantized":
        parts = self.codes[outputs], self.scales[outputs], self.zeros[outputs]
        return Quantized(self.bits, self.inputs, *parts)

    def to(self, device: torch.device) -> "Quantized":
        parts = (part.to(device).contiguous() for part in (self.codes, self.scales, self.zeros))
        return Quantized(self.bits, self.inputs, *parts)

    def in_eight_bits(self) -> "Quantized":
        """The same weight, with a byte for each code."""
        codes = self.codes if self.bits == 8 else torch.cat([self.codes & 15, self.codes >> 4], -1)
        return Quantized(8, self.inputs, codes, self.scales, self.zeros)

    def values(self, dtype: torch.dtype) -> Tensor:
        """The dequantized weight, `[outputs, inputs]`."""
        values = (self.in_eight_bits().codes.float() - self.zeros[..., None]) * self.scales[
            ..., None
        ]
        return values.flatten(1)[:, : self.inputs].to(dtype)


def joined(weights: Sequence[Tensor | Quantized]) -> Tensor | Quantized:
    """Concatenate weights of one format along their outputs."""
    first, packed = weights[0], [weight for weight in weights if isinstance(weight, Quantized)]
    if len(weights) == 1:
        return first
    if not isinstance(first, Quantized):
        return torch.cat(cast(list[Tensor], weights))
    parts = ([getattr(weight, name) for weight in packed] for name in ("codes", "scales", "zeros"))
    return Quantized(first.bits, first.inputs, *map(torch.cat, parts))


def bytes_per_weight(bits: int) -> float:
    return bits / 8 + 3 / GROUP  # each group has a float16 scale and a uint8 zero point


def quantize(weight: Tensor, bits: int, device: torch.device) -> Quantized:
    """Quantize a `[outputs, inputs]` weight by rounding to nearest, a chunk of rows at a time."""
    outputs, inputs = weight.shape
    groups = -(-inputs // GROUP)
    empty = partial(torch.empty, device=device)
    result = Quantized(
        bits,
        inputs,
        empty(outputs, groups, GROUP * bits // 8, dtype=torch.uint8),
        empty(outputs, groups, dtype=torch.float16),
        empty(outputs, groups, dtype=torch.uint8),
    )
    chunk_rows = max(1, _CHUNK_VALUES * (1 if device.type == "cpu" else 256) // inputs)
    for first in range(0, outputs, chunk_rows):
        rows = slice(first, first + chunk_rows)
        part = _quantize_rows(weight[rows].to(device), bits)
        result.codes[rows], result.scales[rows] = part.codes, part.scales
        result.zeros[rows] = part.zeros
    return result


def _quantize_rows(weight: Tensor, bits: int) -> Quantized:
    """For each group, fit a scale at each clip ratio, and keep the one with the least error."""
    inputs, max_code = weight.shape[1], 2**bits - 1
    values: Tensor = functional.pad(weight.float(), (0, -inputs % GROUP)).unflatten(1, (-1, GROUP))
    low = values.amin(-1, keepdim=True).clamp(max=0)  # [rows, groups, 1]
    width = (values.amax(-1, keepdim=True).clamp(min=0) - low).clamp(min=1e-30)
    zeros = (-low / width * max_code).round()

    def levels(scales: Tensor) -> Tensor:
        return (values * scales.reciprocal()).round_().clamp_(-zeros, max_code - zeros)

    scales, best = width / max_code, torch.zeros_like(width)
    for ratio in _CLIP_RATIOS[bits]:
        candidate = levels(width * ratio / max_code)
        product = (candidate * values).sum(-1, keepdim=True)
        fitted = product / candidate.square_().sum(-1, keepdim=True)  # by least squares
        explained = (product * fitted).nan_to_num()  # the drop in squared error
        scales, best = torch.where(explained > best, fitted, scales), best.maximum(explained)
    # Round up: a subnormal float16 has few digits, and a scale rounded down would clip its group.
    scales = ((scales / _SMALLEST_SCALE).ceil() * _SMALLEST_SCALE).half()
    codes = (levels(scales.float()) + zeros).flatten(1)[:, :inputs].to(torch.uint8)
    return Quantized.from_codes(bits, codes, scales[..., 0], zeros[..., 0].to(torch.uint8))
