"""Weights as small integers: one description, which every back end packs in its own way."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 32
"""Consecutive inputs that share a scale and a zero."""

_VALUES_AT_ONCE = 2**17  # so that the working copies stay in the processor's cache
_SMALLEST_SCALE = 2**-24  # that a float16 holds
# Each is a share of a group's range. Clipping a little makes the steps finer for the rest.
_RANGES = {8: (1.0,), 4: (1.0, 0.95, 0.9)}


@dataclass(frozen=True)
class Quantized:
    """A weight is `(code - zero) * scale`.

    That is the arithmetic of AWQ and GPTQ too, with the same types. Their groups of 64 or 128 fit
    exactly, as each scale and zero repeated.
    """

    bits: int
    inputs: int
    codes: Tensor  # uint8 [outputs, groups, GROUP * bits / 8]
    """With 4 bits, a byte's low half is an input of the group's first half, and its high half the
    same input of the second."""
    scales: Tensor  # float16 [outputs, groups]
    zeros: Tensor  # uint8 [outputs, groups]

    @classmethod
    def from_codes(cls, bits: int, codes: Tensor, scales: Tensor, zeros: Tensor) -> "Quantized":
        """`codes` is `[outputs, inputs]`, a byte each."""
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

    def values(self, dtype: torch.dtype) -> Tensor:
        """`[outputs, inputs]`."""
        codes = self.codes if self.bits == 8 else torch.cat([self.codes & 15, self.codes >> 4], -1)
        values = (codes.float() - self.zeros[..., None]) * self.scales[..., None]
        return values.flatten(1)[:, : self.inputs].to(dtype)


def joined(weights: Sequence[Tensor | Quantized]) -> Tensor | Quantized:
    """Weights of one format, with their outputs end to end."""
    first, packed = weights[0], [weight for weight in weights if isinstance(weight, Quantized)]
    if len(weights) == 1:
        return first
    if not isinstance(first, Quantized):
        return torch.cat(cast(list[Tensor], weights))
    parts = ([getattr(weight, name) for weight in packed] for name in ("codes", "scales", "zeros"))
    return Quantized(first.bits, first.inputs, *map(torch.cat, parts))


def bytes_a_weight(bits: int) -> float:
    return bits / 8 + 3 / GROUP


def quantize(weight: Tensor, bits: int, device: torch.device) -> Quantized:
    """Round a `[outputs, inputs]` weight, some rows at a time."""
    outputs, inputs = weight.shape
    groups = -(-inputs // GROUP)
    empty = partial(torch.empty, device=device)
    whole = Quantized(
        bits,
        inputs,
        empty(outputs, groups, GROUP * bits // 8, dtype=torch.uint8),
        empty(outputs, groups, dtype=torch.float16),
        empty(outputs, groups, dtype=torch.uint8),
    )
    at_once = max(1, _VALUES_AT_ONCE * (1 if device.type == "cpu" else 256) // inputs)
    for first in range(0, outputs, at_once):
        rows = slice(first, first + at_once)
        part = _round(weight[rows].to(device), bits)
        whole.codes[rows], whole.scales[rows] = part.codes, part.scales
        whole.zeros[rows] = part.zeros
    return whole


def _round(weight: Tensor, bits: int) -> Quantized:
    """For each group, try a few ranges, fit a scale to each one's codes, and keep the closest."""
    inputs, top = weight.shape[1], 2**bits - 1
    values: Tensor = functional.pad(weight.float(), (0, -inputs % GROUP)).unflatten(1, (-1, GROUP))
    low = values.amin(-1, keepdim=True).clamp(max=0)  # [rows, groups, 1]
    width = (values.amax(-1, keepdim=True).clamp(min=0) - low).clamp(min=1e-30)
    zeros = (-low / width * top).round()

    def levels(scales: Tensor) -> Tensor:
        return (values * scales.reciprocal()).round_().clamp_(-zeros, top - zeros)

    scales, best = width / top, torch.zeros_like(width)
    for share in _RANGES[bits]:
        tried = levels(width * share / top)
        product = (tried * values).sum(-1, keepdim=True)
        fitted = product / tried.square_().sum(-1, keepdim=True)  # by least squares
        explained = (product * fitted).nan_to_num()  # the more, the less error is left
        scales, best = torch.where(explained > best, fitted, scales), best.maximum(explained)
    # Upwards, since a tiny scale has few digits, and rounding it down would clip its group.
    scales = ((scales / _SMALLEST_SCALE).ceil() * _SMALLEST_SCALE).half()
    codes = (levels(scales.float()) + zeros).flatten(1)[:, :inputs].to(torch.uint8)
    return Quantized.from_codes(bits, codes, scales[..., 0], zeros[..., 0].to(torch.uint8))
