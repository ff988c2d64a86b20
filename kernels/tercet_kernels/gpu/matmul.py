"""The matmuls that cuBLAS lacks: with quantized weights, grouped, or in one order of summation.

The kernel computes `weight @ x.T`. Tensor cores take their left operand from registers, where the
weight is dequantized, and their right operand may be as narrow as a small batch.
`--exact` assumes that their result for one output does not depend on the tile around it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tercet_kernels.gpu.floats import E4M3_MAX, from_e4m3, to_e4m3
from tercet_kernels.gpu.tiles import Target, Tiling
from tercet_kernels.gpu.weights import FP8_GROUP, GROUP, Matrix, read_fp8, read_half

FEW_ROWS = 32  # up to here, a product waits for memory
_PROGRAMS_PER_SM = 3
_LEAST_SPLIT_INPUTS = 512
_TILE = 1024


class Routes(NamedTuple):
    """A grouped matmul's routes, sorted by matrix. A route takes one row through one matrix."""

    order: Tensor
    starts: Tensor
    """Where each matrix's routes begin in `order`, and then where the last one's end."""


def linear(x: Tensor, matrix: Matrix, target: Target) -> Tensor:
    if matrix.FORMAT.value == "floats" and not target.exact:
        return functional.linear(x, matrix.codes, matrix.bias)
    out = x.new_empty(len(x), matrix.outputs)
    _launch(x, matrix, out, target, few=len(x) <= FEW_ROWS)
    return out


def head_linear(x: Tensor, matrices: Matrix, target: Target) -> Tensor:
    out = x.new_empty(len(x), matrices.count * matrices.outputs)
    _launch(x, matrices, out, target, few=len(x) <= FEW_ROWS, heads=matrices.count)
    return out


def grouped_linear(
    x: Tensor, matrices: Matrix, routes: Routes, out: Tensor, target: Target
) -> Tensor:
    """`x` has a row for each route, or for each `top_k` of them. One to no matrix is skipped."""
    _launch(x, matrices, out, target, few=len(out) <= FEW_ROWS * matrices.count, routes=routes)
    return out


def tiling_name(matrix: Matrix, *, few: bool) -> str:
    kind = "product" if matrix.count == 1 else "grouped product"
    return f"{matrix.FORMAT.value} {kind}, {'few' if few else 'many'} rows"


def choose_tiling(matrix: Matrix, dtype: torch.dtype, target: Target, *, few: bool) -> Tiling:
    """When it is exact, the depth is the same for any number of rows, and so are the sums."""
    format = matrix.FORMAT.value
    if dtype.itemsize == 4:  # IEEE dots use no tensor cores and are unrolled, so they must be small
        return Tiling(16, 32, 128 if format == "fp8" else 64, 4, 2)
    depth = 128 if format == "fp8" or (few and not target.exact) else 64
    default = Tiling(16, 64, depth, 4, 4) if few else Tiling(128, 128, depth, 8, 3)
    if format == "fp8" and not few and not target.has_wgmma:  # a larger tile would spill
        default = Tiling(64, 128, depth, 8, 2)
    return target.tiling(tiling_name(matrix, few=few), default)


def _launch(
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    target: Target,
    *,
    few: bool,
    heads: int = 0,
    routes: Routes | None = None,
) -> None:
    rows, tiling, x_scales = len(out), choose_tiling(matrix, x.dtype, target, few=few), None
    # A few rows gain nothing from FP8 activations, but when it is exact all must be rounded alike.
    is_fp8 = matrix.FORMAT.value == "fp8" and target.has_fp8 and x.itemsize == 2 and not heads
    if is_fp8 and (target.exact or not few):
        x, x_scales = _quantize_rows(x)
    # With routes it is an upper bound, as each matrix's may end with a partial tile.
    tiles = (
        rows // tiling.rows + min(matrix.count, rows) if routes else triton.cdiv(rows, tiling.rows)
    )
    grid, splits = (tiles, triton.cdiv(matrix.outputs, tiling.outputs)), 1
    if few and not (target.exact or routes or heads):  # split-K, so that every SM reads memory
        wanted = _PROGRAMS_PER_SM * target.sm_count // (grid[0] * grid[1])
        splits = max(1, min(wanted, matrix.inputs // _LEAST_SPLIT_INPUTS))
        steps = triton.cdiv(matrix.inputs, tiling.depth)
        splits = triton.cdiv(steps, triton.cdiv(steps, splits))  # so that none is empty
    sums = out.new_empty(splits, *out.shape, dtype=torch.float32) if splits > 1 else out
    _product[*grid, heads or splits](
        *(matrix, x, x_scales, sums, routes, rows, rows // len(x), matrix.count, x.stride(0)),
        BY_HEAD=heads > 0,
        HAS_FP8=target.has_fp8,
        TILE_MATRICES=triton.next_power_of_2(matrix.count if routes else 1),
        TILE_ROWS=tiling.rows,
        TILE_OUTPUTS=tiling.outputs,
        TILE_INPUTS=tiling.depth,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        maxnreg=255 if target.capability >= 120 else None,  # or ptxas spills a few values there
        enable_fp_fusion=not target.exact,
    )
    if splits > 1:
        _add_splits[(triton.cdiv(out.numel(), _TILE),)](sums, out, out.numel(), splits, _TILE)


@triton.jit(do_not_specialize=["rows", "routes_per_row", "matrices"])
def _product(
    matrix, x, x_scales, out, routes, rows, routes_per_row, matrices, stride,
    BY_HEAD: tl.constexpr, HAS_FP8: tl.constexpr, TILE_MATRICES: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
):  # fmt: skip
    """The grid's third axis is over the heads or, if there are none, the splits of the inputs."""
    part, steps = tl.program_id(2), tl.cdiv(matrix.inputs, TILE_INPUTS)
    if routes is None:
        number, row = part * BY_HEAD, tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
        valid, source = row < rows, row
    else:
        number, begin, end = _find_tile(routes.starts, matrices, TILE_MATRICES, TILE_ROWS)
        if number >= matrices:
            return
        valid = begin + tl.arange(0, TILE_ROWS) < end
        row = tl.load(routes.order + begin + tl.arange(0, TILE_ROWS), valid, 0)
        source = row // routes_per_row
    x += source.to(tl.int64)[:, None] * stride
    if BY_HEAD:
        x += part * matrix.inputs
        first, last, out_row = part * 0, steps, row.to(tl.int64) * matrices + part
    else:
        share = tl.cdiv(steps, tl.num_programs(2))
        first, last = part * share, tl.minimum(part * share + share, steps)
        out_row = row.to(tl.int64) + part * rows
    output = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    weight_row, exists = number.to(tl.int64) * matrix.outputs + output, output < matrix.outputs

    sums = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)
    lane = tl.arange(0, TILE_INPUTS)[None, :]
    tl.assume(first < last)  # or, with Triton 3.6, ptxas runs the tensor cores in series
    for step in range(first, last):
        column = step * TILE_INPUTS + lane
        if matrix.FORMAT == "floats":
            places = matrix.codes + weight_row[:, None] * matrix.inputs + column
            weight = tl.load(places, exists[:, None] & (column < matrix.inputs), 0.0)
            sums = _add_dot(sums, weight, x, valid, column, matrix.inputs)
        elif matrix.FORMAT == "fp8":
            codes, scale = read_fp8(matrix, weight_row, exists, step)
            if x_scales is None:
                weight = from_e4m3(codes, x.dtype.element_ty, HAS_FP8)
                dots = _add_dot(tl.zeros_like(sums), weight, x, valid, column, matrix.inputs)
            else:
                right = tl.load(x + column, valid[:, None], 0).to(tl.float8e4nv, bitcast=True)
                dots = tl.dot(codes.to(tl.float8e4nv, bitcast=True), tl.trans(right))
            sums += dots * scale[:, None]
        else:
            GROUPS: tl.constexpr = TILE_INPUTS // GROUP
            place = tl.arange(0, GROUPS * 16)[None, :]
            for half in tl.static_range(2):
                values = read_half(matrix, weight_row, exists, step * GROUPS, half, GROUPS)
                weight = tl.reshape(values.to(x.dtype.element_ty), (TILE_OUTPUTS, GROUPS * 16))
                columns = step * TILE_INPUTS + place // 16 * GROUP + half * 16 + place % 16
                sums = _add_dot(sums, weight, x, valid, columns, matrix.inputs)

    if x_scales is not None:
        sums *= tl.load(x_scales + source, valid, 0.0)[None, :]
    if matrix.bias is not None:
        bias = tl.load(matrix.bias + weight_row, exists, 0.0).to(tl.float32)
        sums += tl.where(first == 0, bias, 0.0)[:, None]
    places = out + out_row[None, :] * matrix.outputs + output[:, None]
    tl.store(places, sums, exists[:, None] & valid[None, :])


@triton.jit
def _add_dot(sums, weight, x, valid, column, inputs):
    right = tl.load(x + column, valid[:, None] & (column < inputs), 0.0)
    return tl.dot(weight, tl.trans(right), sums, input_precision="ieee")


@triton.jit
def _find_tile(starts, matrices, TILE_MATRICES: tl.constexpr, TILE_ROWS: tl.constexpr):
    """This program's matrix, its tile's first sorted route, and the end of the matrix's routes."""
    indexes = tl.arange(0, TILE_MATRICES)
    begins = tl.load(starts + indexes, indexes < matrices, 0)
    ends = tl.load(starts + indexes + 1, indexes < matrices, 0)
    tiles = (ends - begins + TILE_ROWS - 1) // TILE_ROWS
    before = tl.cumsum(tiles, 0) <= tl.program_id(0)
    matrix = tl.sum(before.to(tl.int32))
    tile = tl.program_id(0) - tl.sum(tl.where(before, tiles, 0))
    begin = tl.sum(tl.where(indexes == matrix, begins, 0)) + tile * TILE_ROWS
    return matrix, begin, tl.sum(tl.where(indexes == matrix, ends, 0))


@triton.jit(do_not_specialize=["splits"])
def _add_splits(sums, out, size, splits, TILE: tl.constexpr):
    at, total = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.zeros((TILE,), tl.float32)
    for split in range(splits):
        total += tl.load(sums + split * size + at, at < size, 0.0)
    tl.store(out + at, total, at < size)


def _quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """To FP8, with a scale for each row. The codes are padded to whole blocks."""
    rows, width = x.shape
    codes = x.new_empty(rows, width + -width % FP8_GROUP.value, dtype=torch.uint8)
    scales, tile = x.new_empty(rows, dtype=torch.float32), triton.next_power_of_2(codes.shape[1])
    warps = min(max(tile // 512, 1), 16)
    _to_fp8[(rows,)](x, codes, scales, x.stride(0), width, codes.shape[1], tile, num_warps=warps)
    return codes, scales


@triton.jit
def _to_fp8(x, codes, scales, stride, width, padded_width, TILE: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    values = tl.load(x + row * stride + column, column < width, 0.0).to(tl.float32)
    scale = tl.div_rn(tl.maximum(tl.max(tl.abs(values)), 1e-20), E4M3_MAX)
    tl.store(
        codes + row * padded_width + column,
        to_e4m3(tl.div_rn(values, scale)),
        column < padded_width,
    )
    tl.store(scales + row, scale + tl.sum(values * 0))  # the codes saturate, so this carries a NaN
