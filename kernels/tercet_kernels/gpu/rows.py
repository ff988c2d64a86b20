"""Row-wise kernels: RMSNorm, gated SiLU and RoPE. They compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet_kernels.caches import BLOCK_SIZE
from tercet_kernels.gpu.padding import Columns

_GATED_TILE = 1024
_TILE_HEADS = 8


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    out, total = torch.empty_like(x), x if residual is None else torch.empty_like(x)
    tile = triton.next_power_of_2(width)
    warps = min(max(tile // 512, 1), 16)
    _add_rms_norm[(rows,)](x, residual, weight, out, total, eps, width, tile, num_warps=warps)
    return out, total


@triton.jit
def _add_rms_norm(x, residual, weight, out, total, eps, WIDTH: tl.constexpr, TILE: tl.constexpr):
    columns = tl.arange(0, TILE)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    if residual is not None:
        row += tl.load(residual + at, inside, 0.0).to(tl.float32)
        tl.store(total + at, row, inside)
    scale = tl.rsqrt(tl.sum(row * row) / WIDTH + eps)
    tl.store(out + at, row * scale * tl.load(weight + columns, inside), inside)


def head_norm(x: Tensor, weights: Tensor, eps: float) -> Tensor:
    (normed, head_dim), out = weights.shape, torch.empty_like(x)
    heads, tile = x.shape[1] // head_dim, triton.next_power_of_2(head_dim)
    _head_norm[len(x), triton.cdiv(heads, _TILE_HEADS)](
        x, weights, out, eps, heads, normed, head_dim, _TILE_HEADS, tile
    )
    return out


@triton.jit
def _head_norm(
    x,
    weights,
    out,
    eps,
    HEADS: tl.constexpr,
    NORMED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_DIM: tl.constexpr,
):
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    dim = tl.arange(0, TILE_DIM)[None, :]
    inside = (head < HEADS) & (dim < HEAD_DIM)
    at = (tl.program_id(0).to(tl.int64) * HEADS + head) * HEAD_DIM + dim
    values = tl.load(x + at, inside, 0.0).to(tl.float32)  # [TILE_HEADS, TILE_DIM]
    weight = tl.load(weights + head * HEAD_DIM + dim, inside & (head < NORMED), 0.0)
    scale = tl.rsqrt(tl.sum(values * values, 1) / HEAD_DIM + eps)[:, None]
    tl.store(out + at, tl.where(head < NORMED, values * scale * weight, values), inside)


def gated_silu(gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _gated_silu[rows, triton.cdiv(width, _GATED_TILE)](gate_up, out, width, _GATED_TILE)
    return out


@triton.jit
def _gated_silu(gate_up, out, WIDTH: tl.constexpr, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate / (1 + tl.exp(-gate)) * up, inside)


def rope_and_store(qkv: Tensor, rotations: Tensor, cache: Tensor, columns: Columns) -> Tensor:
    _, _, kv_heads, _, head_dim = cache.shape
    rows, all_heads = len(qkv), qkv.shape[1] // head_dim
    heads = all_heads - 2 * kv_heads
    queries = qkv.new_empty(rows, heads * head_dim)
    _rope_and_store[rows, triton.cdiv(all_heads, _TILE_HEADS)](
        qkv,
        rotations,
        cache,
        queries,
        columns.positions,
        columns.blocks,
        HEADS=heads,
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        BLOCK_SIZE=BLOCK_SIZE,
        TILE_HEADS=_TILE_HEADS,
        TILE_HALF=triton.next_power_of_2(head_dim // 2),
    )
    return queries


@triton.jit
def _rope_and_store(
    qkv,
    rotations,
    cache,
    queries,
    positions,
    blocks,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_HALF: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    dim = tl.arange(0, TILE_HALF)[None, :]
    in_half = dim < HEAD_DIM // 2
    inside = in_half & (head < HEADS + 2 * KV_HEADS)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM + dim
    low = tl.load(source, inside).to(tl.float32)  # [TILE_HEADS, TILE_HALF]
    high = tl.load(source + HEAD_DIM // 2, inside).to(tl.float32)

    cos = tl.load(rotations + row * HEAD_DIM + dim, in_half)
    sin = tl.load(rotations + row * HEAD_DIM + HEAD_DIM // 2 + dim, in_half)
    is_value = head >= HEADS + KV_HEADS
    new_low = tl.where(is_value, low, low * cos - high * sin)
    new_high = tl.where(is_value, high, high * cos + low * sin)

    target = queries + (row * HEADS + head) * HEAD_DIM + dim
    tl.store(target, new_low, inside & (head < HEADS))
    tl.store(target + HEAD_DIM // 2, new_high, inside & (head < HEADS))
    # In a block, as in a row, the value heads follow the key heads.
    plane = tl.load(blocks + row).to(tl.int64) * 2 * KV_HEADS + head - HEADS
    position = tl.load(positions + row).to(tl.int64)
    slot = cache + (plane * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_DIM + dim
    tl.store(slot, new_low, inside & (head >= HEADS))
    tl.store(slot + HEAD_DIM // 2, new_high, inside & (head >= HEADS))
