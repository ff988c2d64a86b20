"""Rounds floating-point weights to int8 or int4, with a scale and a zero point for each group."""

import torch
from torch import Tensor
from torch.nn import functional

from tercet_kernels.quantized import GROUP, Quantized, in_chunks, integer_format

_CHUNK_VALUES = 2**17  # so that the temporaries stay in the CPU's cache
_SMALLEST_SCALE = 2**-24  # the smallest positive float16
# Fractions of a group's range to try. Clipping its extremes gives the other values finer steps.
_CLIP_RATIOS = {8: (1.0,), 4: (1.0, 0.95, 0.9)}


def bits_per_weight(bits: int) -> float:
    return bits + 24 / GROUP  # each group has a float16 scale and a uint8 zero point


def quantize(weight: Tensor, bits: int, device: torch.device) -> Quantized:
    """Quantize a `[outputs, inputs]` weight by rounding to nearest, a chunk of rows at a time."""
    return in_chunks(
        lambda rows: _quantize_rows(weight[rows].to(device), bits),
        weight.shape,
        _CHUNK_VALUES * (1 if device.type == "cpu" else 256),
    )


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
    zeros = zeros[..., 0].to(torch.uint8)
    return Quantized.from_codes(integer_format(bits), codes, scales[..., 0], zeros)
