"""The matmuls that cuBLAS lacks: with quantized weights, and grouped for MoE and LoRA.

Quantized weights are dequantized in registers, never into memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet_kernels.interface import Weight
from tercet_kernels.quantized import GROUP, Quantized
from tercet_kernels.reference.operations import LinearStack

_FEW_ROWS = 32


def quantized_linear(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    out = x.new_empty(len(x), weight.shape[0])
    _launch(x, weight, bias, out, None, few=len(x) <= _FEW_ROWS)
    return out


class Routes:
    """A grouped matmul's routes, sorted by matrix on the device. A choice of -1 gives zeros."""

    def __init__(self, choices: Tensor, matrices: int) -> None:
        self.matrices = matrices
        self.order = choices.argsort(stable=True)
        edges = torch.arange(matrices + 1, device=choices.device)
        self.starts = (choices[:, None] < edges).sum(0)

    def linear(self, x: Tensor, stack: LinearStack) -> Tensor:
        """`x` has a row for each route, or one for every `top_k` consecutive routes."""
        out = x.new_zeros(len(self.order), stack.outputs)
        _launch(x, stack.weight, None, out, self, few=len(out) <= _FEW_ROWS * self.matrices)
        return out


def _launch(
    x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor, routes: Routes | None, *, few: bool
) -> None:
    (rows, outputs), inputs = out.shape, weight.shape[1]
    # With few rows it is memory-bound, so use many narrow programs. IEEE float32 dots use no
    # tensor cores and are unrolled, so large tiles would compile slowly.
    few = few or x.itemsize == 4
    tile_rows, tile_outputs, tile_groups = (16, 32, 8 // x.itemsize) if few else (128, 64, 2)
    # An upper bound: each matrix's routes may end with a partial tile.
    tiles = (
        rows // tile_rows + min(routes.matrices, rows) if routes else triton.cdiv(rows, tile_rows)
    )
    packed = weight if isinstance(weight, Quantized) else None
    _product[tiles, triton.cdiv(outputs, tile_outputs)](
        *((packed.codes, packed.scales, packed.zeros) if packed else (weight, None, None)),
        *((routes.order, routes.starts, routes.matrices) if routes else (None, None, 1)),
        *(x, bias, out, rows, rows // len(x), inputs, outputs, triton.cdiv(inputs, GROUP)),
        BITS=packed.bits if packed else 0,
        GROUP=GROUP,
        TILE_MATRICES=triton.next_power_of_2(routes.matrices if routes else 1),
        TILE_ROWS=tile_rows,
        TILE_OUTPUTS=tile_outputs,
        TILE_GROUPS=tile_groups,
        num_stages=4 if few else 3,
    )


@triton.jit(do_not_specialize=["matrices", "rows", "routes_per_row", "groups"])
def _product(
    codes,
    scales,
    zeros,
    order,
    starts,
    matrices,
    x,
    bias,
    out,
    rows,
    routes_per_row,
    inputs,
    outputs,
    groups,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_MATRICES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
):
    """With `BITS` 0, `codes` holds unquantized weights."""
    output = tl.program_id(1).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    if order is None:
        row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
        valid, source, weight_row = row < rows, row, output
    else:
        matrix, begin, end = _find_tile(starts, matrices, TILE_MATRICES, TILE_ROWS)
        if matrix >= matrices:
            return
        index = begin + tl.arange(0, TILE_ROWS)[:, None]
        valid = index < end
        row = tl.load(order + index, valid, 0)
        source, weight_row = row // routes_per_row, matrix.to(tl.int64) * outputs + output
    x += source * inputs
    sums = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)

    for first in range(0, groups, TILE_GROUPS):
        if BITS == 0:
            column = first * GROUP + tl.arange(0, TILE_GROUPS * GROUP)[None, :]
            inside = (output[:, None] < outputs) & (column < inputs)
            weight = tl.load(codes + weight_row[:, None] * inputs + column, inside, 0.0)
            left = tl.load(x + column, valid & (column < inputs), 0.0)
            sums = tl.dot(left, tl.trans(weight), sums, input_precision="ieee")
        else:
            sums = _add_groups(
                sums,
                x,
                valid,
                codes,
                scales,
                zeros,
                weight_row,
                output < outputs,
                first,
                inputs,
                groups,
                BITS,
                GROUP,
                TILE_OUTPUTS,
                TILE_GROUPS,
            )

    if bias is not None:
        sums += tl.load(bias + output, output < outputs).to(tl.float32)[None, :]
    tl.store(out + row * outputs + output[None, :], sums, valid & (output < outputs)[None, :])


@triton.jit
def _add_groups(
    sums,
    x,
    valid_rows,
    codes,
    scales,
    zeros,
    output,
    valid_outputs,
    first,
    inputs,
    groups,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
):
    BYTES: tl.constexpr = GROUP * BITS // 8  # in a group
    byte = tl.arange(0, TILE_GROUPS * BYTES)[None, :]
    group = first + tl.arange(0, TILE_GROUPS)[None, :, None]
    at = output[:, None, None] * groups + group  # [TILE_OUTPUTS, TILE_GROUPS, 1]
    inside = valid_outputs[:, None, None] & (group < groups)
    scale = tl.load(scales + at, inside, 0.0).to(tl.float32)
    zero = tl.load(zeros + at, inside, 0).to(tl.float32)
    packed = tl.load(codes + at * BYTES + tl.arange(0, BYTES)[None, None, :], inside, 0)
    for half in tl.static_range(8 // BITS):
        code = packed >> (4 * half) & (2**BITS - 1)
        weight = ((code.to(tl.float32) - zero) * scale).to(x.dtype.element_ty)
        weight = tl.reshape(weight, (TILE_OUTPUTS, TILE_GROUPS * BYTES))
        column = (first + byte // BYTES) * GROUP + half * BYTES + byte % BYTES
        left = tl.load(x + column, valid_rows & (column < inputs), 0.0)
        sums = tl.dot(left, tl.trans(weight), sums, input_precision="ieee")
    return sums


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
