"""Row-wise kernels: norms, activations, RoPE and writes to a cache. They compute in float32.

An input may be some columns of a wider tensor, so each has a stride.
"""

import triton
import triton.language as tl
from torch import Tensor

from tercet_kernels.caches import IndexSpec, KVSpec
from tercet_kernels.gpu.caches import BLOCK_SIZE, PagedCache, block_of, write_entries
from tercet_kernels.gpu.padding import Columns
from tercet_kernels.interface import Activation, ClampedSwiGLU, Function

_TILE = 1024


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    return _launch_norm(x, residual, weight, None, eps, centers=False)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return _launch_norm(x, None, weight, bias, eps, centers=True)[0]


def _launch_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    *,
    centers: bool,
) -> tuple[Tensor, Tensor]:
    (rows, width), out = x.shape, x.new_empty(x.shape)
    total, tile = x if residual is None else x.new_empty(x.shape), triton.next_power_of_2(width)
    strides = x.stride(0), (x if residual is None else residual).stride(0)
    _add_rms_norm[(rows,)](
        *(x, residual, weight, bias, out, total, *strides, eps, width, tile, centers),
        num_warps=min(max(tile // 512, 1), 16),
    )
    return out, total


@triton.jit
def _add_rms_norm(
    x, residual, weight, bias, out, total, stride, residual_stride, eps,
    WIDTH: tl.constexpr, TILE: tl.constexpr, CENTERS: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    inside = columns < WIDTH
    values = tl.load(x + row * stride + columns, inside, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + row * residual_stride + columns, inside, 0.0).to(tl.float32)
        tl.store(total + row * WIDTH + columns, values, inside)
    if CENTERS:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    values = values * scale * tl.load(weight + columns, inside)
    if bias is not None:
        values += tl.load(bias + columns, inside)
    tl.store(out + row * WIDTH + columns, values, inside)


def head_norm(x: Tensor, weights: Tensor, eps: float) -> Tensor:
    (normed, head_dim), out = weights.shape, x.new_empty(x.shape)
    heads, tile_heads, tile = _head_tiles(x, head_dim)
    _head_norm[len(x), triton.cdiv(heads, tile_heads)](
        x, weights, out, x.stride(0), eps, x.shape[1], normed, head_dim, tile_heads, tile
    )
    return out


def _head_tiles(x: Tensor, head_dim: int) -> tuple[int, int, int]:
    """How many heads there are, and the shape of one program's tile of them."""
    heads, tile = triton.cdiv(x.shape[1], head_dim), triton.next_power_of_2(head_dim)
    return heads, min(triton.next_power_of_2(heads), max(_TILE // tile, 1)), tile


@triton.jit
def _head_norm(
    x, weights, out, stride, eps, WIDTH: tl.constexpr, NORMED: tl.constexpr,
    HEAD_DIM: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_DIM: tl.constexpr,
):  # fmt: skip
    row, dim = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_DIM)[None, :]
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    column = head * HEAD_DIM + dim
    inside = (column < WIDTH) & (dim < HEAD_DIM)
    values = tl.load(x + row * stride + column, inside, 0.0).to(tl.float32)
    weight = tl.load(weights + column, inside & (head < NORMED), 0.0)
    scale = tl.rsqrt(tl.sum(values * values, 1) / HEAD_DIM + eps)[:, None]
    normed = tl.where(head < NORMED, values * scale * weight, values)
    tl.store(out + row * WIDTH + column, normed, inside)


def head_sums(x: Tensor, heads: int) -> Tensor:
    """PyTorch's sum would choose its order by the number of rows."""
    out, head_dim = x.new_empty(len(x), heads), x.shape[1] // heads
    _head_sums[len(x), heads](x, out, x.stride(0), head_dim, triton.next_power_of_2(head_dim))
    return out


@triton.jit
def _head_sums(x, out, stride, HEAD_DIM: tl.constexpr, TILE: tl.constexpr):
    row, head, dim = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, TILE)
    values = tl.load(x + row * stride + head * HEAD_DIM + dim, dim < HEAD_DIM, 0.0)
    tl.store(out + row * tl.num_programs(1) + head, tl.sum(values.to(tl.float32)))


def activate(x: Tensor, function: Function) -> Tensor:
    return _launch_activation(x, function, x.shape[1], gated=False)


def gated(gate_up: Tensor, activation: Activation) -> Tensor:
    if activation == "relu2":
        return _launch_activation(gate_up, activation, gate_up.shape[1], gated=False)
    return _launch_activation(gate_up, activation, gate_up.shape[1] // 2, gated=True)


def _launch_activation(
    x: Tensor, function: Function | Activation, width: int, *, gated: bool
) -> Tensor:
    name, alpha, limit = (
        ("clamped", *function) if isinstance(function, ClampedSwiGLU) else (function, 0, 0)
    )
    out = x.new_empty(len(x), width)
    _activate[len(x), triton.cdiv(width, _TILE)](
        x, out, x.stride(0), width, float(alpha), float(limit), name, gated, _TILE
    )
    return out


@triton.jit
def _activate(
    x, out, stride, width, alpha, limit,
    FUNCTION: tl.constexpr, GATED: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < width
    values = tl.load(x + row * stride + columns, inside, 0.0).to(tl.float32)
    if FUNCTION == "silu":
        values *= _sigmoid(values)
    elif FUNCTION == "gelu":
        values *= _sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    elif FUNCTION == "gelu_erf":
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    elif FUNCTION == "relu2":
        values = tl.where(values < 0, 0.0, values * values)
    elif FUNCTION == "sigmoid":
        values = _sigmoid(values)
    elif FUNCTION == "tanh":  # near zero, the subtraction would lose its digits
        square = values * values
        series = values * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
        values = tl.where(square < 0.04, series, 2 * _sigmoid(2 * values) - 1)
    elif FUNCTION == "signed_sqrt":
        root = tl.sqrt(tl.maximum(tl.abs(values), 1e-6))
        values = tl.where(values > 0, root, tl.where(values < 0, -root, values))
    else:
        tl.static_assert(FUNCTION == "clamped")
        values = tl.where(values > limit, limit, values)
        values *= _sigmoid(alpha * values)
    if GATED:
        up = tl.load(x + row * stride + width + columns, inside, 0.0).to(tl.float32)
        if FUNCTION == "clamped":
            up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1
        values *= up
    tl.store(out + row * width + columns, values, inside)


@triton.jit
def _sigmoid(x):
    return 1 / (1 + tl.exp(-x))


def rope(x: Tensor, rotations: Tensor, cache: PagedCache | None, columns: Columns) -> Tensor:
    """With a cache, the last heads are keys and then values, and go there instead."""
    kv_heads = cache.spec.kv_heads if cache and isinstance(cache.spec, KVSpec) else 0
    heads, tile_heads, tile = _head_tiles(x, head_dim := rotations.shape[1])
    out = x.new_empty(len(x), (heads - 2 * kv_heads) * head_dim)
    _rope[len(x), triton.cdiv(heads, tile_heads)](
        *(x, rotations, out, cache and cache.pages(columns), columns.owners, columns.positions),
        *(cache.scales if cache else (1.0, 1.0)),
        *(x.stride(0), rotations.stride(0), heads - 2 * kv_heads, kv_heads, head_dim),
        *(tile_heads, tile // 2),
    )
    return out


@triton.jit
def _rope(
    x, rotations, out, pages, owners, positions, key_scale, value_scale, stride, rotations_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    TILE_HEADS: tl.constexpr, TILE_HALF: tl.constexpr,
):  # fmt: skip
    row, dim = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_HALF)[None, :]
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    in_half = dim < HEAD_DIM // 2
    inside = in_half & (head < HEADS + 2 * KV_HEADS)
    source = x + row * stride + head * HEAD_DIM + dim
    low = tl.load(source, inside, 0.0).to(tl.float32)  # [TILE_HEADS, TILE_HALF]
    high = tl.load(source + HEAD_DIM // 2, inside, 0.0).to(tl.float32)

    cos = tl.load(rotations + row * rotations_stride + dim, in_half, 0.0)
    sin = tl.load(rotations + row * rotations_stride + HEAD_DIM // 2 + dim, in_half, 0.0)
    is_value = head >= HEADS + KV_HEADS
    new_low = tl.where(is_value, low, low * cos - high * sin)
    new_high = tl.where(is_value, high, high * cos + low * sin)

    target = out + (row * HEADS + head) * HEAD_DIM + dim
    tl.store(target, new_low, inside & (head < HEADS))
    tl.store(target + HEAD_DIM // 2, new_high, inside & (head < HEADS))
    if pages is not None:
        owner, position = tl.load(owners + row), tl.load(positions + row)
        if owner > 0:  # in a block, as in a row, the value heads follow the key heads
            entry = (head - HEADS) * BLOCK_SIZE + position % BLOCK_SIZE
            slot = block_of(pages, owner - 1, position) + entry * HEAD_DIM + dim
            factor = tl.where(is_value, 1 / value_scale, 1 / key_scale)
            write_entries(slot, new_low * factor, inside & (head >= HEADS))
            write_entries(slot + HEAD_DIM // 2, new_high * factor, inside & (head >= HEADS))


def store(keys: Tensor, cache: PagedCache, columns: Columns) -> None:
    tokens, width = cache.spec.group_size if isinstance(cache.spec, IndexSpec) else 1, keys.shape[1]
    _store[(len(keys),)](
        *(keys, cache.pages(columns), columns.owners, columns.positions, keys.stride(0)),
        *(cache.scales[0], tokens, width, triton.next_power_of_2(width)),
    )


@triton.jit
def _store(
    keys, pages, owners, positions, stride, scale,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """An entry stands for `TOKENS` tokens, and is written by the last of them."""
    row, dim = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    owner, position = tl.load(owners + row), tl.load(positions + row)
    if (owner > 0) & ((position + 1) % TOKENS == 0):
        values = tl.load(keys + row * stride + dim, dim < WIDTH, 0.0).to(tl.float32)
        slot = block_of(pages, owner - 1, position) + position % BLOCK_SIZE // TOKENS * WIDTH
        write_entries(slot + dim, values * (1 / scale), dim < WIDTH)
