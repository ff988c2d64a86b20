"""Paged attention with online softmax, for any mix of prefills and decodes.

A span's queries that share a KV head are numbered by token, then by query head, and each Triton
program takes one tile of them. The kernel is launched once for the spans of one row (decodes), with
split-KV, and once for the longer spans.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet_kernels.caches import BLOCK_SIZE
from tercet_kernels.gpu.padding import Inputs

_MAX_SPLITS = 32
_DECODES_IN_MIXED_BATCH = 16  # an estimate: a mixed bucket allows far more spans than are usual
_FLOAT32_SHARED_BYTES = 40 * 1024
_NO_WINDOW = 2**30
_DECODE_SHARED_BYTES = 80 * 1024  # so that several programs fit on one SM, which hides latency


class Hardware(NamedTuple):
    sm_count: int  # streaming multiprocessors (SMs)
    shared_bytes: int
    """The most shared memory that one program may have."""


def attention(
    queries: Tensor,
    cache: Tensor,
    scale: float,
    window: int | None,
    inputs: Inputs,
    hardware: Hardware,
) -> Tensor:
    """`cache` is `[blocks, 2, kv_heads, BLOCK_SIZE, head_dim]`. Padding rows are not written."""
    bucket, columns = inputs.bucket, inputs.columns
    _, _, kv_heads, _, head_dim = cache.shape
    heads = queries.shape[1] // head_dim
    group, tile_dim = heads // kv_heads, max(16, triton.next_power_of_2(head_dim))
    # Split-KV: enough programs to fill the GPU, even when there is only one long sequence.
    decodes = bucket.spans if bucket.decode else min(bucket.spans, _DECODES_IN_MIXED_BATCH)
    splits = max(1, min(4 * hardware.sm_count // (decodes * kv_heads), _MAX_SPLITS))
    out = torch.empty_like(queries)
    partials = queries.new_empty(bucket.spans, heads, splits, head_dim, dtype=torch.float32)
    partial_lse = partials.new_empty(bucket.spans, heads, splits)

    def launch(grid: tuple[int, int, int], tiling: _Tiling, *, decode: bool) -> None:
        _attention[grid](
            *(queries, cache, out, partials, partial_lse),
            *(columns.first_rows, columns.starts, columns.lengths),
            *(columns.table_starts, columns.tables),
            *(bucket.spans, scale * math.log2(math.e), window or _NO_WINDOW),
            KV_HEADS=kv_heads,
            GROUP=group,
            HEAD_DIM=head_dim,
            BLOCK_SIZE=BLOCK_SIZE,
            DECODE=decode,
            TILE_SPANS=triton.next_power_of_2(inputs.buffers.buckets[-1].spans),
            TILE_QUERIES=tiling.queries,
            TILE_KEYS=tiling.keys,
            TILE_DIM=tile_dim,
            num_warps=8 if tiling.queries * tile_dim > 64 * 128 else 4,
            num_stages=tiling.stages,
        )

    row_bytes = tile_dim * queries.itemsize
    # IEEE float32 dots use no tensor cores and are unrolled, so large tiles compile slowly.
    shared_bytes = hardware.shared_bytes if queries.itemsize == 2 else _FLOAT32_SHARED_BYTES
    tile_queries = max(16, triton.next_power_of_2(group))
    tiling = _fit_tiling(tile_queries, row_bytes, min(shared_bytes, _DECODE_SHARED_BYTES))
    launch((kv_heads, bucket.spans, splits), tiling, decode=True)
    if splits > 1:
        _join_splits[heads, bucket.spans](
            *(partials, partial_lse, out, columns.first_rows, columns.lengths, splits),
            *(head_dim, _MAX_SPLITS, tile_dim),
        )
    if not bucket.decode:
        tile_queries = min(128, 32 * 1024 // row_bytes) if queries.itemsize == 2 else 32
        tiling = _fit_tiling(tile_queries, row_bytes, shared_bytes)
        # An upper bound: each span of two or more rows may end with a partial tile.
        tiles = bucket.rows * group // tiling.queries + min(bucket.spans, bucket.rows // 2) + 1
        launch((kv_heads, tiles, 1), tiling, decode=False)
    return out


class _Tiling(NamedTuple):
    queries: int
    keys: int
    stages: int
    """Triton's `num_stages`: how many KV tiles are being loaded at once."""


def _fit_tiling(queries: int, row_bytes: int, shared_bytes: int) -> _Tiling:
    for keys, stages in (64, 3), (64, 2), (32, 2), (16, 2):
        if (queries + 2 * keys * stages) * row_bytes + queries * keys * 4 <= shared_bytes:
            return _Tiling(queries, keys, stages)
    return _Tiling(queries, 16, 1)


@triton.jit(do_not_specialize=["spans", "window"])
def _attention(
    queries,
    cache,
    out,
    partials,
    partial_lse,
    first_rows,
    starts,
    lengths,
    table_starts,
    tables,
    spans,
    scale,
    window,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DECODE: tl.constexpr,
    TILE_SPANS: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIM: tl.constexpr,
):
    kv_head = tl.program_id(0)
    if DECODE:
        span, first = tl.program_id(1), 0
        if tl.load(lengths + span) != 1:
            return
    else:
        span, first = _find_tile(lengths, spans, GROUP, TILE_SPANS, TILE_QUERIES)
        if span >= spans:
            return

    length, start = tl.load(lengths + span), tl.load(starts + span)
    query = first + tl.arange(0, TILE_QUERIES)
    token = tl.minimum(query // GROUP, length - 1)
    head = kv_head * GROUP + query % GROUP
    dim = tl.arange(0, TILE_DIM)[None, :]
    valid = (query < length * GROUP)[:, None] & (dim < HEAD_DIM)
    row = (tl.load(first_rows + span) + token).to(tl.int64)
    at = ((row * KV_HEADS * GROUP + head) * HEAD_DIM)[:, None] + dim
    q = tl.load(queries + at, valid, 0.0)  # [TILE_QUERIES, TILE_DIM]

    # The KV tiles in [low, high) are visible to at least one of these queries.
    earliest, latest = start + first // GROUP, start + tl.max(token)
    low = tl.maximum(earliest - window + 1, 0) // TILE_KEYS
    high = latest // TILE_KEYS + 1
    split, splits = tl.program_id(2), tl.num_programs(2)
    if DECODE:
        per_split = tl.cdiv(high - low, splits)
        low = tl.minimum(low + split * per_split, high)
        high = tl.minimum(low + per_split, high)
        unmasked, unmasked_count = high, 0
    else:
        # The tiles that are fully visible to all of these queries need no mask.
        unmasked = tl.minimum(tl.cdiv(tl.maximum(latest - window + 1, 0), TILE_KEYS), high)
        unmasked_count = tl.maximum((earliest + 1) // TILE_KEYS - unmasked, 0)

    sums = tl.zeros((TILE_QUERIES, TILE_DIM), tl.float32)
    total = tl.zeros((TILE_QUERIES,), tl.float32)
    row_max = total - 1e30  # finite, so that a fully masked tile does not give NaN
    keys = cache + kv_head * BLOCK_SIZE * HEAD_DIM + dim
    table = tables + tl.load(table_starts + span)
    PLANE: tl.constexpr = KV_HEADS * BLOCK_SIZE * HEAD_DIM
    if not DECODE:
        for tile in range(unmasked, unmasked + unmasked_count):
            key = tile * TILE_KEYS + tl.arange(0, TILE_KEYS)
            block = tl.load(table + key // BLOCK_SIZE).to(tl.int64)
            slots = keys + (block * 2 * PLANE + key % BLOCK_SIZE * HEAD_DIM)[:, None]
            scores = _scores(q, tl.load(slots, dim < HEAD_DIM, 0.0), scale)
            values = tl.load(slots + PLANE, dim < HEAD_DIM, 0.0)
            sums, total, row_max = _accumulate(sums, total, row_max, scores, values)
    for index in range(low, high - unmasked_count):
        key = tl.where(index < unmasked, index, index + unmasked_count) * TILE_KEYS
        key += tl.arange(0, TILE_KEYS)
        # Slots past the last query may hold anything, even NaN.
        block = tl.load(table + key // BLOCK_SIZE, key <= latest, 0).to(tl.int64)
        slots = keys + (block * 2 * PLANE + key % BLOCK_SIZE * HEAD_DIM)[:, None]
        written = (key <= latest)[:, None] & (dim < HEAD_DIM)
        scores = _scores(q, tl.load(slots, written, 0.0), scale)
        distance = (start + token)[:, None] - key[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
        values = tl.load(slots + PLANE, written, 0.0)
        sums, total, row_max = _accumulate(sums, total, row_max, scores, values)

    total = tl.where(total == 0, 1.0, total)  # an empty split, which the merge gives no weight
    result = sums / total[:, None]
    if DECODE and splits > 1:
        part = (span.to(tl.int64) * KV_HEADS * GROUP + head) * splits + split
        tl.store(partials + part[:, None] * HEAD_DIM + dim, result, valid)
        tl.store(partial_lse + part, row_max + tl.log2(total), query < GROUP)
    else:
        tl.store(out + at, result, valid)


@triton.jit
def _find_tile(
    lengths, spans, GROUP: tl.constexpr, TILE_SPANS: tl.constexpr, TILE_QUERIES: tl.constexpr
):
    """This program's span, and the index of its first query within that span."""
    indexes = tl.arange(0, TILE_SPANS)
    length = tl.load(lengths + indexes, indexes < spans, 0)
    tiles = tl.where(length > 1, (length * GROUP + TILE_QUERIES - 1) // TILE_QUERIES, 0)
    tile = tl.num_programs(1) - 1 - tl.program_id(1)  # late tiles take longest, so they start first
    before = tl.cumsum(tiles, 0) <= tile
    return tl.sum(before.to(tl.int32)), (tile - tl.sum(tl.where(before, tiles, 0))) * TILE_QUERIES


@triton.jit
def _scores(q, keys, scale):
    return tl.dot(q, tl.trans(keys), input_precision="ieee") * scale  # [TILE_QUERIES, TILE_KEYS]


@triton.jit
def _accumulate(sums, total, row_max, scores, values):
    """One step of online softmax, in base 2."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    weights = tl.exp2(scores - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    sums = tl.dot(weights.to(values.dtype), values, sums * rescale[:, None], input_precision="ieee")
    return sums, total * rescale + tl.sum(weights, 1), new_max


@triton.jit(do_not_specialize=["splits"])
def _join_splits(
    partials,
    partial_lse,
    out,
    first_rows,
    lengths,
    splits,
    HEAD_DIM: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
    TILE_DIM: tl.constexpr,
):
    head, heads, span = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    if tl.load(lengths + span) != 1:
        return
    split, dim = tl.arange(0, TILE_SPLITS), tl.arange(0, TILE_DIM)
    part = (span.to(tl.int64) * heads + head) * splits + split
    lse = tl.load(partial_lse + part, split < splits, -float("inf"))
    weights = tl.exp2(lse - tl.max(lse))
    inside = (split < splits)[:, None] & (dim < HEAD_DIM)[None, :]
    results = tl.load(partials + part[:, None] * HEAD_DIM + dim[None, :], inside, 0.0)
    result = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    row = tl.load(first_rows + span).to(tl.int64)
    tl.store(out + (row * heads + head) * HEAD_DIM + dim, result, dim < HEAD_DIM)
