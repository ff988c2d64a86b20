"""Weights as the kernels take them, and their dequantization in registers.

A quantized weight keeps the codes and scales of `Quantized`. Only a second plane of bits moves to
a tensor of its own, so that the first is two, four or eight aligned words.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet_kernels import quantized
from tercet_kernels.gpu.floats import biased, from_e2m1, from_e4m3
from tercet_kernels.interface import Weight
from tercet_kernels.quantized import IQ4_LEVELS, LEVELS, Quantized

GROUP = tl.constexpr(quantized.GROUP)
FP8_GROUP = tl.constexpr(quantized.FP8_GROUP)
_SUPERBLOCK_GROUPS = tl.constexpr(quantized.SUPERBLOCK // quantized.GROUP)
# Four levels to a word, each plus 128.
_IQ4_A, _IQ4_B, _IQ4_C, _IQ4_D = (
    tl.constexpr(int.from_bytes([n + 128 for n in IQ4_LEVELS[at : at + 4]], "little", signed=True))
    for at in range(0, 16, 4)
)
_BYTE_SCALES = {torch.float8_e4m3fn: "e4m3", torch.float8_e8m0fnu: "e8m0"}


class Matrix(NamedTuple):
    """One matrix, or a stack of them, one after another. Fields in capitals are `tl.constexpr`."""

    codes: Tensor  # [matrices * outputs, ...]
    high_bits: Tensor | None
    scales: Tensor | None
    zeros: Tensor | None
    mins: Tensor | None
    super_scales: Tensor | None
    super_mins: Tensor | None
    levels: Tensor | None  # its grid, or the levels of `iq2_s`
    bias: Tensor | None
    outputs: int
    inputs: int
    FORMAT: Any  # as in `Quantized`, or "floats"
    SCALE_TYPE: Any  # what the scales' bytes stand for, if Triton may lack that type
    BITS: Any
    HAS_HALF_GROUPS: Any  # whether a scale is for 16 inputs

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.codes) // self.outputs


def upload(weight: Weight, bias: Tensor | None, count: int, device: torch.device) -> Matrix:
    """Floats must already be in the backend's dtype. It copies only what is not on the device."""
    sizes = weight.shape[0] // count, weight.shape[1]
    if not isinstance(weight, Quantized):
        tensors: list[Tensor | None] = [weight, *[None] * 7]
        kinds = "floats", "", 0, False
    else:
        codes, (scales, *others, high_bits) = weight.codes, weight.scale_tensors
        grid = weight.grid_levels() * quantized.GRID_UNIT if weight.grid else None
        levels = torch.tensor(LEVELS["iq2_s"]) if weight.format == "iq2_s" else grid
        others.append(levels)
        if weight.bits in (3, 5, 6) and not weight.grid:
            first = 8 if weight.bits == 3 else 16
            codes, high_bits = codes[..., :first], codes[..., first:].clone().view(torch.int32)
        if weight.format != "fp8":
            codes = codes.contiguous().view(torch.int32)
        scale_type = (
            "pairs" if weight.has_paired_scales else _BYTE_SCALES.get(weight.scales.dtype, "")
        )
        kinds = weight.format, scale_type, weight.bits, weight.group_size == 16
        if weight.format == "fp8":
            scales = quantized.scales_with_nans(weight)
        assert scales is not None
        tensors = [codes, high_bits, scales.view(torch.uint8) if scale_type else scales, *others]
    placed = (None if each is None else each.to(device).contiguous() for each in (*tensors, bias))
    return Matrix._make([*placed, *sizes, *map(tl.constexpr, kinds)])


@triton.jit
def read_half(matrix, row, valid, first, HALF: tl.constexpr, GROUPS: tl.constexpr):
    """The first or the last 16 weights of each of some groups: float32 `[rows, GROUPS, 4, 4]`."""
    groups = tl.cdiv(matrix.inputs, GROUP)
    row, group = row[:, None, None, None], first + tl.arange(0, GROUPS)[None, :, None, None]
    at, inside = row * groups + group, valid[:, None, None, None] & (group < groups)
    own = 2 * at + HALF if matrix.HAS_HALF_GROUPS else at
    if matrix.SCALE_TYPE == "pairs":
        scale = (tl.load(matrix.scales + at, inside, 0).to(tl.int32) >> 4 * HALF & 15) * 2.0 + 1
    else:
        scale = _read_scale(matrix.scales + own, inside, matrix.SCALE_TYPE)
    superblock = row * tl.cdiv(groups, _SUPERBLOCK_GROUPS) + group // _SUPERBLOCK_GROUPS
    if matrix.super_scales is not None:
        scale *= tl.load(matrix.super_scales + superblock, inside, 0).to(tl.float32)
    if matrix.levels is None or matrix.FORMAT == "iq2_s":
        weights = _levels(matrix, at, inside, HALF) * scale
    else:
        weights = _levels_in_grid(matrix, at, inside, HALF) * scale
    if matrix.mins is not None:
        low = tl.load(matrix.mins + own, inside, 0).to(tl.float32)
        if matrix.super_mins is not None:
            low *= tl.load(matrix.super_mins + superblock, inside, 0).to(tl.float32)
        weights -= low
    return weights


@triton.jit
def _levels(matrix, at, inside, HALF: tl.constexpr):
    """What each code stands for, less its zero point."""
    FORMAT: tl.constexpr = matrix.FORMAT
    word, byte = tl.arange(0, 4)[None, None, :, None], tl.arange(0, 4)[None, None, None, :]
    if FORMAT == "int8":
        words, place = tl.load(matrix.codes + at * 8 + HALF * 4 + word, inside, 0), 8 * byte
    elif matrix.BITS < 4:
        words, place = tl.load(matrix.codes + at * 2 + HALF, inside, 0) >> 2 * word, 8 * byte
    else:
        words, place = tl.load(matrix.codes + at * 4 + word, inside, 0), 8 * byte + 4 * HALF

    if FORMAT == "fp4" or FORMAT == "nvfp4":
        levels = from_e2m1(words >> place)
    elif FORMAT == "iq4":
        codes = words >> place
        is_odd = (codes & 4) != 0
        low, high = tl.where(is_odd, _IQ4_B, _IQ4_A), tl.where(is_odd, _IQ4_D, _IQ4_C)
        entries = tl.where((codes & 8) == 0, low, high) >> ((codes & 3) * 8)
        levels = biased(entries & 255, 0) - (2.0**23 + 128)
    else:
        BITS: tl.constexpr = matrix.BITS
        MASK: tl.constexpr = 255 if BITS == 8 else 15 if BITS > 3 else 3
        # A code stays where it is in its half of the word, which saves a shift for each weight.
        shift = place % 16
        codes = (words >> (place - shift)) & (MASK << shift)
        if BITS == 3:
            high = tl.load(matrix.high_bits + at, inside, 0) >> (4 * HALF + word) >> (place - shift)
            codes |= (high << 2) & (4 << shift)
        if BITS == 5:
            high = tl.load(matrix.high_bits + at, inside, 0) >> word >> (place - shift)
            codes |= (high << 4) & (16 << shift)
        if BITS == 6:
            high = (
                tl.load(matrix.high_bits + 2 * at + HALF, inside, 0)
                >> (2 * word)
                >> (place - shift)
            )
            codes |= (high << (4 + 4 * HALF)) & (48 << shift)
        if matrix.zeros is not None:
            zero = tl.load(matrix.zeros + at, inside, 0).to(tl.int32)
        else:
            zero = 0 if matrix.mins is not None else 2**BITS // 2
        levels = biased(codes, shift) - biased(zero << shift, shift)
        if FORMAT == "iq2_s":
            levels = tl.load(matrix.levels + (codes >> shift))
        if FORMAT == "iq3_s":
            levels = 2 * levels + 1
    return levels


@triton.jit
def _levels_in_grid(matrix, at, inside, HALF: tl.constexpr):
    quad = 4 * HALF + tl.arange(0, 4)[None, None, :, None]
    byte = tl.arange(0, 4)[None, None, None, :]
    QUADS: tl.constexpr = 1 if matrix.BITS == 3 else 2  # in an entry
    words, number = matrix.codes + at * matrix.BITS, quad // QUADS
    index = tl.load(words + (HALF if QUADS == 1 else 0), inside, 0) >> (number % 4 * 8) & 255
    if matrix.high_bits is not None:
        high = tl.load(matrix.high_bits + at, inside, 0).to(tl.int32)
        index |= (high >> number & 1) << 8
    signs = tl.load(words + (matrix.BITS - 1), inside, 0) >> (quad // 2 + quad % 2 * 4)
    place = (index * QUADS + quad % QUADS) * 4 + byte
    return tl.load(matrix.levels + 2 * place + (signs >> (8 * byte) & 1))


@triton.jit
def _read_scale(places, inside, SCALE_TYPE: tl.constexpr):
    stored = tl.load(places, inside, 0)
    if SCALE_TYPE == "e8m0":
        scale = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif SCALE_TYPE == "e4m3":
        scale = from_e4m3(stored, tl.float32, False)
    else:
        scale = stored.to(tl.float32)
    return scale


@triton.jit
def read_fp8(matrix, row, valid, block):
    """A block's codes, `[rows, FP8_GROUP]`, and each row's scale for them."""
    width = tl.cdiv(matrix.inputs, GROUP) * GROUP
    column = block * FP8_GROUP + tl.arange(0, FP8_GROUP)[None, :]
    codes = tl.load(
        matrix.codes + row[:, None] * width + column, valid[:, None] & (column < width), 0
    )
    scales = matrix.scales + row * tl.cdiv(width, FP8_GROUP) + block
    return codes, _read_scale(scales, valid, matrix.SCALE_TYPE)


def look_up(table: Matrix, ids: Tensor, ready: Tensor, scale: float, first_token: int) -> Tensor:
    """An id of `-1 - i` gives `ready[i]`, and one that the table lacks gives zeros."""
    out = ready.new_empty(len(ids), table.inputs)
    _look_up[len(ids), triton.cdiv(table.inputs, FP8_GROUP.value)](
        table, ids, ready, out, ready.stride(0), float(scale), first_token
    )
    return out


@triton.jit(do_not_specialize=["stride", "first_token"])
def _look_up(table, ids, ready, out, stride, scale, first_token):
    token = tl.load(ids + tl.program_id(0) + tl.arange(0, 1)).to(tl.int64)
    row, block = token - first_token, tl.program_id(1)
    valid = (row >= 0) & (row < table.outputs)
    column = block * FP8_GROUP + tl.arange(0, FP8_GROUP)[None, :]
    inside = column < table.inputs
    if table.FORMAT == "floats":
        places = table.codes + row[:, None] * table.inputs + column
        values = tl.load(places, valid[:, None] & inside, 0.0).to(tl.float32)
    elif table.FORMAT == "fp8":
        codes, factor = read_fp8(table, row, valid, block)
        values = from_e4m3(codes, tl.float32, False) * factor[:, None]
    else:
        GROUPS: tl.constexpr = FP8_GROUP // GROUP
        low = read_half(table, row, valid, block * GROUPS, 0, GROUPS)
        high = read_half(table, row, valid, block * GROUPS, 1, GROUPS)
        values = tl.reshape(tl.permute(tl.join(low, high), (0, 1, 4, 2, 3)), (1, FP8_GROUP))
    given = tl.load(ready + (-1 - token) * stride + column, inside & (token < 0), 0.0)
    values = tl.where(token < 0, given.to(tl.float32), values * scale)
    tl.store(out + tl.program_id(0).to(tl.int64) * table.inputs + column, values, inside)
