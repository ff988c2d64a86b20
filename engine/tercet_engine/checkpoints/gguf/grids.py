"""Turns the blocks of IQ1, IQ2 and IQ3 into `Quantized`, with the same values.

In these, four or eight weights share an index into a fixed grid. A stored scale `s` stands for
`2 * s + 1`, times a power of two that depends on the type.
"""

from collections.abc import Callable
from functools import cache

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from tercet_engine.checkpoints.gguf.fields import fields, half, split_bytes
from tercet_kernels.quantized import Format, Quantized

_BITS = (torch.arange(256)[:, None] >> torch.arange(8) & 1).byte()  # of each byte, from the lowest
# Where only seven of eight signs are stored, the last makes their number even.
_EVEN_SIGNS = torch.cat([_BITS[:128, :7], _BITS[:128].sum(1, keepdim=True).byte() & 1], 1)


def _iq2_xxs(blocks: Tensor) -> Quantized:
    d, groups = fields(blocks, 2, 64)
    indexes, rest = fields(groups.reshape(len(blocks), -1, 8), 4, 4)
    return _signed("iq2_xxs", Type.IQ2_XXS, indexes.flatten(1), *_signs_and_scales(rest), d)


def _iq2_xs(blocks: Tensor) -> Quantized:
    d, codes, scales = fields(blocks, 2, 64, 8)
    codes = _shorts(codes)
    signs = _EVEN_SIGNS[codes >> 9].flatten(1)
    return _signed("iq2_xs", Type.IQ2_XS, codes & 511, signs, split_bytes(scales, 4), d)


def _iq2_s(blocks: Tensor) -> Quantized:
    d, low, signs, high, scales = fields(blocks, 2, 32, 32, 8, 8)
    indexes = low.flatten(1) | split_bytes(high, 2).int() << 8
    ranks = _grid(Type.IQ2_S).byte() // 17  # of the magnitudes 8, 25 and 43
    codes = ranks[indexes].flatten(1) | _bits(signs) << 2
    return Quantized.from_codes("iq2_s", codes, scales.flatten(1), super_scales=half(d))


def _iq3_xxs(blocks: Tensor) -> Quantized:
    d, indexes, rest = fields(blocks, 2, 64, 32)
    return _signed(
        "iq3_xxs", Type.IQ3_XXS, indexes.flatten(1), *_signs_and_scales(rest), d, factor=2
    )


def _iq3_s(blocks: Tensor) -> Quantized:
    d, low, high, signs, scales = fields(blocks, 2, 64, 8, 32, 4)
    indexes = low.flatten(1) | _bits(high).int() << 8
    ranks = _grid(Type.IQ3_S).byte() // 2  # of the odd magnitudes
    codes = (ranks[indexes].flatten(1) + 8) ^ _bits(signs) * 15
    scales = 2 * split_bytes(scales, 4) + 1
    return Quantized.from_codes("iq3_s", codes, scales, super_scales=half(d))


def _iq1_s(blocks: Tensor) -> Quantized:
    d, low, rest = fields(blocks, 2, 32, 16)
    rest = _shorts(rest)
    indexes, is_lowered = low.flatten(1) | _triples(rest) << 8, (rest >> 15).repeat_interleave(4, 1)
    return _ternary("iq2_xxs", indexes, is_lowered, rest >> 12 & 7, half(d))


def _iq1_m(blocks: Tensor) -> Quantized:
    low, high, rest = fields(blocks, 32, 16, 8)
    high, rest = split_bytes(high, 4).int(), _shorts(rest)
    nibbles = (rest >> 12).unflatten(1, (-1, 4)) << torch.arange(0, 16, 4)
    d = nibbles.sum(-1).to(torch.int16).view(torch.float16)
    return _ternary("iq2_xs", low.flatten(1) | (high & 7) << 8, high >> 3, _triples(rest), d)


CONVERTERS: dict[Type, Callable[[Tensor], Quantized]] = {
    Type.IQ1_S: _iq1_s,
    Type.IQ1_M: _iq1_m,
    Type.IQ2_XXS: _iq2_xxs,
    Type.IQ2_XS: _iq2_xs,
    Type.IQ2_S: _iq2_s,
    Type.IQ3_XXS: _iq3_xxs,
    Type.IQ3_S: _iq3_s,
}


def _signed(
    format: Format,
    kind: Type,
    indexes: Tensor,
    signs: Tensor,
    scales: Tensor,
    d: Tensor,
    factor: int = 1,
) -> Quantized:
    grid, scales = torch.stack([_grid(kind), -_grid(kind)], -1), (2 * scales.byte() + 1) * factor
    return Quantized.from_grid(
        format, grid, indexes.int(), signs, scales=scales, super_scales=half(d)
    )


def _ternary(
    format: Format, indexes: Tensor, is_lowered: Tensor, scales: Tensor, d: Tensor
) -> Quantized:
    """IQ1's weights are -1, 0 or 1, and each eight are raised or lowered by an eighth.

    It has no sign bits, so its grid is large. Ours says only which weights are not 0.
    """
    theirs, magnitudes = _grid(Type.IQ1_S), 8 * _BITS.int()[..., None] * torch.tensor([1, -1])
    nonzero = ((theirs != 0) << torch.arange(8)).sum(1, dtype=torch.int32)
    return Quantized.from_grid(
        format,
        torch.cat([magnitudes + 1, magnitudes - 1]),
        nonzero[indexes] | is_lowered << 8,
        (theirs < 0).byte()[indexes].flatten(1),
        scales=2 * scales.byte() + 1,
        super_scales=d,
    )


@cache
def _grid(kind: Type) -> Tensor:
    source = getattr(gguf.quants, kind.name)
    source.init_grid()
    return torch.tensor(source.grid[0, 0], dtype=torch.int8)


def _signs_and_scales(field: Tensor) -> tuple[Tensor, Tensor]:
    """A group's word has four times seven signs, and then its scale."""
    # A copy, since the field does not start at a multiple of four bytes.
    words = field.flatten(1).clone().view(torch.int32)
    sevens = words[..., None] >> torch.arange(0, 28, 7, dtype=torch.int32) & 127
    return _EVEN_SIGNS[sevens].flatten(1), words >> 28 & 15


def _bits(field: Tensor) -> Tensor:
    return _BITS[field.int()].flatten(1)


def _shorts(field: Tensor) -> Tensor:
    return field.view(torch.uint16).flatten(1).int()


def _triples(shorts: Tensor) -> Tensor:
    """The four numbers in the low 12 bits of each."""
    return (shorts[..., None] >> torch.arange(0, 12, 3, dtype=torch.int32) & 7).flatten(1)
