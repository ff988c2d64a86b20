"""The operations that carry state: short convolutions, the gated delta rule, and Mamba-2's scan.

A step reads one slot and writes others, so no program waits for another. All go token by token,
and so give the same bits however a prompt is chunked.
"""

import triton
import triton.language as tl
from torch import Tensor

from tercet_kernels.gpu.caches import StateCache, state_places
from tercet_kernels.gpu.padding import Columns

_TILE_CHANNELS = 512
_TILE_VALUES = 16


def causal_conv(
    x: Tensor,
    weights: Tensor,
    state: StateCache,
    bias: Tensor | None,
    dilation: int,
    columns: Columns,
) -> Tensor:
    (taps, width), out = weights.shape, x.new_empty(x.shape)
    tile = min(triton.next_power_of_2(width), _TILE_CHANNELS)
    _causal_conv[len(x), triton.cdiv(width, tile)](
        *(x, weights, bias, out, state, columns.owners, columns.first_rows, columns.states),
        *(columns.saves, columns.blocks, x.stride(0), taps, dilation, width, tile),
    )
    return out


@triton.jit
def _causal_conv(
    x, weights, bias, out, state, owners, first_rows, states, saves, blocks, stride,
    TAPS: tl.constexpr, DILATION: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    HISTORY: tl.constexpr = (TAPS - 1) * DILATION
    row, channel = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside, total = channel < WIDTH, tl.zeros((TILE,), tl.float32)
    owner = tl.load(owners + row)
    if owner > 0:
        first_row, slot = tl.load(first_rows + owner - 1), tl.load(states + owner - 1)
        source = x, stride, first_row, state, blocks, slot
        for tap in tl.static_range(TAPS):
            values = _input(source, row - HISTORY + tap * DILATION, channel, HISTORY, WIDTH)
            total += values * tl.load(weights + tap * WIDTH + channel, inside, 0.0)
        if bias is not None:
            total += tl.load(bias + channel, inside, 0.0)
        save = tl.load(saves + row)
        if save > 0:
            for age in range(HISTORY):
                kept = _input(source, row + 1 - HISTORY + age, channel, HISTORY, WIDTH)
                tl.store(
                    state_places(state, blocks + save, age * WIDTH + channel, inside), kept, inside
                )
    tl.store(out + row.to(tl.int64) * WIDTH + channel, total, inside)


@triton.jit
def _input(source, row, channel, HISTORY: tl.constexpr, WIDTH: tl.constexpr):
    """A row of `x` or, if it comes before the span's first, of the state."""
    x, stride, first_row, state, blocks, slot = source
    in_span = channel < tl.where(row >= first_row, WIDTH, 0)
    in_state = channel < tl.where((row < first_row) & (slot > 0), WIDTH, 0)
    index = tl.minimum(row - first_row, -1) * WIDTH + HISTORY * WIDTH + channel
    earlier = tl.load(state_places(state, blocks + slot, index, in_state), in_state, 0.0)
    own = tl.load(x + row.to(tl.int64) * stride + channel, in_span, 0.0).to(tl.float32)
    return tl.where(in_span, own, earlier)


def gated_delta_rule(
    qkv: tuple[Tensor, Tensor, Tensor],
    ba: Tensor,
    decay: Tensor,
    state: StateCache,
    key_heads: int,
    columns: Columns,
    *,
    is_scan: bool = False,
) -> Tensor:
    """With `is_scan`, the arguments are those of `selective_scan`, which has the same state."""
    heads, out = decay.shape[1], qkv[2].new_empty(qkv[2].shape)
    key_dim, value_dim = qkv[1].shape[1] // key_heads, out.shape[1] // heads
    inputs = tuple((each, each.stride(0)) for each in (*qkv, ba))
    # With one warp, a token's sums need no barrier.
    _gated_delta_rule[triton.cdiv(value_dim, _TILE_VALUES), heads, len(columns.lengths)](
        *(*inputs, decay, out, state, columns.first_rows, columns.lengths, columns.states),
        *(columns.saves, columns.blocks, key_dim**-0.5, heads, heads // key_heads, key_dim),
        *(value_dim, triton.next_power_of_2(key_dim), _TILE_VALUES, is_scan),
        num_warps=1,
    )
    return out


@triton.jit
def _gated_delta_rule(
    queries, keys, values, ba, decay, out, state, first_rows, lengths, states, saves, blocks, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TILE_KEYS: tl.constexpr, TILE_VALUES: tl.constexpr, IS_SCAN: tl.constexpr,
):  # fmt: skip
    """A program keeps some columns of one head's state in registers, through all of a span."""
    head, span = tl.program_id(1), tl.program_id(2)
    length = tl.load(lengths + span)
    if length == 0:
        return
    key = tl.arange(0, TILE_KEYS)[:, None]
    value = tl.program_id(0) * TILE_VALUES + tl.arange(0, TILE_VALUES)[None, :]
    index, inside = (
        (head * KEY_DIM + key) * VALUE_DIM + value,
        (key < KEY_DIM) & (value < VALUE_DIM),
    )
    first_row, slot = tl.load(first_rows + span), tl.load(states + span)
    is_stored = inside & (key < tl.where(slot > 0, KEY_DIM, 0))
    matrix = tl.load(state_places(state, blocks + slot, index, is_stored), is_stored, 0.0)
    rate, dt_bias = tl.load(decay + head), tl.load(decay + HEADS + head)
    for done in range(length):
        row = (first_row + done).to(tl.int64)
        q = _head(queries, row, head // GROUP * KEY_DIM + key, key < KEY_DIM)
        k = _head(keys, row, head // GROUP * KEY_DIM + key, key < KEY_DIM)
        v = _head(values, row, head * VALUE_DIM + value, value < VALUE_DIM)
        a = tl.load(ba[0] + row * ba[1] + (0 if IS_SCAN else HEADS) + head).to(tl.float32) + dt_bias
        step = tl.where(a > 20, a, tl.log(1 + tl.exp(a)))
        matrix *= tl.exp(-rate * step)
        if IS_SCAN:
            matrix += k * (step * v)
            result = tl.sum(q * matrix, 0, keep_dims=True) + tl.load(decay + 2 * HEADS + head) * v
        else:
            q, k = _unit(q) * scale, _unit(k)
            b = tl.load(ba[0] + row * ba[1] + head).to(tl.float32)
            error = v - tl.sum(k * matrix, 0, keep_dims=True)
            matrix += k * (error / (1 + tl.exp(-b)))
            result = tl.sum(q * matrix, 0, keep_dims=True)
        tl.store(out + (row * HEADS + head) * VALUE_DIM + value, result, value < VALUE_DIM)
        save = tl.load(saves + row)
        if save > 0:
            tl.store(state_places(state, blocks + save, index, inside), matrix, inside)


@triton.jit
def _head(strided, row, column, inside):
    return tl.load(strided[0] + row * strided[1] + column, inside, 0.0).to(tl.float32)


@triton.jit
def _unit(x):
    return x * tl.rsqrt(tl.sum(x * x, 0, keep_dims=True) + 1e-6)
