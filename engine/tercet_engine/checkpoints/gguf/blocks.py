"""Turns GGUF's blocks into `Quantized`, with the same codes and scales.

Each function takes a view of the bytes, `[rows, blocks, bytes in a block]`. A `d` is a float16
scale. A group's 16 bytes of nibbles are laid out as ours, except in the k-quants.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from torch import Tensor

from tercet_engine.checkpoints.gguf import grids
from tercet_engine.checkpoints.gguf.fields import fields, half, split_bytes
from tercet_engine.checkpoints.gguf.files import StoredTensor
from tercet_kernels.quantized import GROUP, Format, Quantized
from tercet_kernels.quantizer import bits_per_weight, quantize

FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}


def to_quantized(kind: Type, rows: NDArray[np.uint8]) -> Quantized:
    """A type that is not in `EXACT` is dequantized, and rounded to int8."""
    if kind not in EXACT:
        return quantize(to_floats(kind, rows), 8, torch.device("cpu"))
    return EXACT[kind](torch.from_numpy(rows).unflatten(1, (-1, gguf.GGML_QUANT_SIZES[kind][1])))


def to_floats(kind: Type, rows: NDArray[np.uint8]) -> Tensor:
    if kind in FLOATS:
        return torch.from_numpy(rows).view(FLOATS[kind])
    return torch.from_numpy(gguf.dequantize(rows, kind))


def can_read(kind: Type) -> bool:
    try:
        to_floats(kind, np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8))
    except NotImplementedError:
        return False
    return True


def bytes_in_memory(tensor: StoredTensor) -> float:
    return tensor.rows * tensor.shape[-1] * bits_in_memory(tensor.type) / 8


@cache
def bits_in_memory(kind: Type) -> float:
    if kind not in EXACT:
        return 16 if kind in FLOATS else bits_per_weight(8)
    count, size = gguf.GGML_QUANT_SIZES[kind]
    block = to_quantized(kind, np.zeros((1, size), np.uint8))
    return 8 * sum(t.nbytes for t in (block.codes, *block.scale_tensors) if t is not None) / count


def _q8_0(blocks: Tensor) -> Quantized:
    d, signed = fields(blocks, 2, 32)
    return _in_our_layout("int8", signed ^ 0x80, half(d))


def _q4_0(blocks: Tensor, format: Format = "int4") -> Quantized:
    d, nibbles = fields(blocks, 2, 16)
    return _in_our_layout(format, nibbles, half(d))


def _q4_1(blocks: Tensor) -> Quantized:
    d, offset, nibbles = fields(blocks, 2, 2, 16)
    return _in_our_layout("int4", nibbles, half(d), mins=-half(offset))


def _q5_0(blocks: Tensor) -> Quantized:
    d, high, nibbles = fields(blocks, 2, 4, 16)
    return _in_our_layout("int5", _with_fifth_bits(nibbles, high), half(d))


def _q5_1(blocks: Tensor) -> Quantized:
    d, offset, high, nibbles = fields(blocks, 2, 2, 4, 16)
    return _in_our_layout("int5", _with_fifth_bits(nibbles, high), half(d), mins=-half(offset))


def _mxfp4(blocks: Tensor) -> Quantized:
    exponent, nibbles = fields(blocks, 1, 16)
    return _in_our_layout("fp4", nibbles, exponent[..., 0].view(torch.float8_e8m0fnu))


def _q2_k(blocks: Tensor) -> Quantized:
    both, pairs, d, d_min = fields(blocks, 16, 64, 2, 2)
    codes, both = split_bytes(pairs, 2, run=32), both.flatten(1)
    supers = {"super_scales": half(d), "super_mins": half(d_min)}
    return Quantized.from_codes("int2", codes, both & 15, mins=both >> 4, **supers)


def _q3_k(blocks: Tensor) -> Quantized:
    high, pairs, low_scales, high_scales, d = fields(blocks, 32, 64, 8, 4, 2)
    codes = split_bytes(pairs, 2, run=32) | split_bytes(high, 1, run=32) << 2
    scales = split_bytes(low_scales, 4, run=8) | split_bytes(high_scales, 2, run=4) << 4
    return Quantized.from_codes("int3", codes, scales.view(torch.int8) - 32, super_scales=half(d))


def _q4_k(blocks: Tensor) -> Quantized:
    head, nibbles = fields(blocks, 16, 128)
    return _with_six_bit_scales("int4", split_bytes(nibbles, 4, run=32), head)


def _q5_k(blocks: Tensor) -> Quantized:
    head, high, nibbles = fields(blocks, 16, 32, 128)
    codes = split_bytes(nibbles, 4, run=32) | split_bytes(high, 1, run=32) << 4
    return _with_six_bit_scales("int5", codes, head)


def _q6_k(blocks: Tensor) -> Quantized:
    nibbles, high, scales, d = fields(blocks, 128, 64, 16, 2)
    codes = split_bytes(nibbles, 4, run=64) | split_bytes(high, 2, run=32) << 4
    scales = scales.flatten(1).view(torch.int8)
    return Quantized.from_codes("int6", codes, scales, super_scales=half(d))


def _iq4_xs(blocks: Tensor) -> Quantized:
    d, high, low, nibbles = fields(blocks, 2, 2, 4, 128)
    scales = (split_bytes(low, 4, run=1) | split_bytes(high, 2, run=1) << 4).view(torch.int8) - 32
    codes = nibbles.reshape(len(blocks), -1, 16)
    return _in_our_layout("iq4", codes, scales, super_scales=half(d))


EXACT: dict[Type, Callable[[Tensor], Quantized]] = {
    Type.Q8_0: _q8_0,
    Type.Q4_0: _q4_0,
    Type.Q4_1: _q4_1,
    Type.Q5_0: _q5_0,
    Type.Q5_1: _q5_1,
    Type.Q2_K: _q2_k,
    Type.Q3_K: _q3_k,
    Type.Q4_K: _q4_k,
    Type.Q5_K: _q5_k,
    Type.Q6_K: _q6_k,
    **grids.CONVERTERS,
    Type.IQ4_NL: lambda blocks: _q4_0(blocks, "iq4"),
    Type.IQ4_XS: _iq4_xs,
    Type.MXFP4: _mxfp4,
}


def _in_our_layout(format: Format, codes: Tensor, scales: Tensor, **others: Any) -> Quantized:
    return Quantized(format, codes.shape[1] * GROUP, codes, scales, **others)


def _with_fifth_bits(nibbles: Tensor, high: Tensor) -> Tensor:
    """The file has input `i`'s at bit `i` of a word. We have it at bit `i // 4` of byte `i % 4`."""
    bits = torch.arange(8)
    spread = ((torch.arange(256)[:, None] >> bits) & 1) << (bits % 4 * 8 + bits // 4)  # one byte
    moved = spread.sum(1).int()[high.int()] << torch.arange(0, 8, 2, dtype=torch.int32)
    words = moved.sum(-1, keepdim=True, dtype=torch.int32)
    return torch.cat([nibbles, words.view(torch.uint8)], -1)


def _with_six_bit_scales(format: Format, codes: Tensor, head: Tensor) -> Quantized:
    """The first four groups' scales and mins have a byte each. Its top two bits go with a nibble
    of the last four bytes, to make those of the other four groups."""
    d, d_min, scales, mins, rest = fields(head, 2, 2, 4, 4, 4)

    def all_eight(first: Tensor, low: Tensor) -> Tensor:
        return torch.cat([first & 63, low | (first >> 6 << 4)], -1).flatten(1)

    return Quantized.from_codes(
        format,
        codes,
        all_eight(scales, rest & 15),
        mins=all_eight(mins, rest >> 4),
        super_scales=half(d),
        super_mins=half(d_min),
    )
