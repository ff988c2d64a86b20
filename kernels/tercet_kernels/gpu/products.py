"""Products with quantized weights, which are widened in registers and never in memory."""

import triton
import triton.language as tl
from torch import Tensor

from tercet_kernels.quantized import GROUP, Quantized

_FEW_ROWS = 32


def quantized_linear(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    rows, (outputs, groups) = len(x), weight.scales.shape
    out = x.new_empty(rows, outputs)
    # A few rows wait on memory, so they get many narrow programs. Float32 has no tensor cores, and
    # its products are unrolled: large tiles take long to compile.
    few = rows <= _FEW_ROWS or x.itemsize == 4
    tile_rows, tile_outputs, tile_groups = (16, 32, 8 // x.itemsize) if few else (128, 64, 2)
    _quantized_linear[triton.cdiv(rows, tile_rows), triton.cdiv(outputs, tile_outputs)](
        *(x, weight.codes, weight.scales, weight.zeros, bias, out),
        *(rows, weight.inputs, outputs, groups),
        BITS=weight.bits,
        GROUP=GROUP,
        TILE_ROWS=tile_rows,
        TILE_OUTPUTS=tile_outputs,
        TILE_GROUPS=tile_groups,
        num_stages=4 if few else 3,
    )
    return out


@triton.jit(do_not_specialize=["rows", "groups"])
def _quantized_linear(
    x,
    codes,
    scales,
    zeros,
    bias,
    out,
    rows,
    inputs,
    outputs,
    groups,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
):
    BYTES: tl.constexpr = GROUP * BITS // 8  # in a group
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    output = tl.program_id(1).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    byte = tl.arange(0, TILE_GROUPS * BYTES)[None, :]
    sums = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)

    for first in range(0, groups, TILE_GROUPS):
        group = first + tl.arange(0, TILE_GROUPS)[None, :, None]
        at = output[:, None, None] * groups + group  # [TILE_OUTPUTS, TILE_GROUPS, 1]
        inside = (output[:, None, None] < outputs) & (group < groups)
        scale = tl.load(scales + at, inside, 0.0).to(tl.float32)
        zero = tl.load(zeros + at, inside, 0).to(tl.float32)
        packed = tl.load(codes + at * BYTES + tl.arange(0, BYTES)[None, None, :], inside, 0)
        for half in tl.static_range(8 // BITS):
            code = packed >> (4 * half) & (2**BITS - 1)
            weight = ((code.to(tl.float32) - zero) * scale).to(x.dtype.element_ty)
            weight = tl.reshape(weight, (TILE_OUTPUTS, TILE_GROUPS * BYTES))
            column = (first + byte // BYTES) * GROUP + half * BYTES + byte % BYTES
            left = tl.load(x + row * inputs + column, (row < rows) & (column < inputs), 0.0)
            sums = tl.dot(left, tl.trans(weight), sums, input_precision="ieee")

    if bias is not None:
        sums += tl.load(bias + output, output < outputs).to(tl.float32)[None, :]
    tl.store(
        out + row * outputs + output[None, :], sums, (row < rows) & (output < outputs)[None, :]
    )
