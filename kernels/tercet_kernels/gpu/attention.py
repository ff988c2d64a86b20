"""Paged attention with online softmax, for any mix of prompts and decodes.

A span's queries that share a key head are numbered token by token, and within a token by head. A
program takes one tile of those. The kernel is launched once for the spans of one row, whose keys
may be split among programs, and once for the longer spans.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet_kernels.gpu.padding import Inputs
from tercet_kernels.interface import BLOCK_SIZE

_MAX_SPLITS = 32
_DECODES_BESIDE_A_PROMPT = 16  # a guess: a mixed bucket has room for far more than are likely
_FLOAT32_SHARED_BYTES = 40 * 1024
_NO_WINDOW = 2**30
_DECODE_SHARED_BYTES = 80 * 1024  # so that several programs share a processor, and hide latency


class Hardware(NamedTuple):
    processors: int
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
    """`cache` is `[blocks, 2, kv_heads, BLOCK_SIZE, head_dim]`. Rows of padding are not written."""
    bucket, columns = inputs.bucket, inputs.columns
    _, _, kv_heads, _, head_dim = cache.shape
    heads = queries.shape[1] // head_dim
    group, tile_dim = heads // kv_heads, max(16, triton.next_power_of_2(head_dim))
    # Enough programs to fill the device, even when there is only one long sequence.
    decodes = bucket.spans if bucket.decode else min(bucket.spans, _DECODES_BESIDE_A_PROMPT)
    splits = max(1, min(4 * hardware.processors // (decodes * kv_heads), _MAX_SPLITS))
    out = torch.empty_like(queries)
    parts = queries.new_empty(bucket.spans, heads, splits, head_dim, dtype=torch.float32)
    log_totals = parts.new_empty(bucket.spans, heads, splits)

    def launch(grid: tuple[int, int, int], tiling: _Tiling, *, decode: bool) -> None:
        _attention[grid](
            *(queries, cache, out, parts, log_totals),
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
    # Float32 has no tensor cores, and its products are unrolled: large tiles take long to compile.
    shared_bytes = hardware.shared_bytes if queries.itemsize == 2 else _FLOAT32_SHARED_BYTES
    tile_queries = max(16, triton.next_power_of_2(group))
    tiling = _fit(tile_queries, row_bytes, min(shared_bytes, _DECODE_SHARED_BYTES))
    launch((kv_heads, bucket.spans, splits), tiling, decode=True)
    if splits > 1:
        _join_splits[heads, bucket.spans](
            *(parts, log_totals, out, columns.first_rows, columns.lengths, splits),
            *(head_dim, _MAX_SPLITS, tile_dim),
        )
    if not bucket.decode:
        tile_queries = min(128, 32 * 1024 // row_bytes) if queries.itemsize == 2 else 32
        tiling = _fit(tile_queries, row_bytes, shared_bytes)
        # Each span that has tiles may end with a partial one.
        tiles = bucket.rows * group // tiling.queries + min(bucket.spans, bucket.rows // 2) + 1
        launch((kv_heads, tiles, 1), tiling, decode=False)
    return out


class _Tiling(NamedTuple):
    queries: int
    keys: int
    stages: int
    """How many tiles of keys and values are on their way in at once."""


def _fit(queries: int, row_bytes: int, shared_bytes: int) -> _Tiling:
    for keys, stages in (64, 3), (64, 2), (32, 2), (16, 2):
        if (queries + 2 * keys * stages) * row_bytes + queries * keys * 4 <= shared_bytes:
            return _Tiling(queries, keys, stages)
    return _Tiling(queries, 16, 1)


@triton.jit(do_not_specialize=["spans", "window"])
def _attention(
    queries,
    cache,
    out,
    parts,
    log_totals,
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
    number = first + tl.arange(0, TILE_QUERIES)
    token = tl.minimum(number // GROUP, length - 1)
    head = kv_head * GROUP + number % GROUP
    dim = tl.arange(0, TILE_DIM)[None, :]
    real = (number < length * GROUP)[:, None] & (dim < HEAD_DIM)
    row = (tl.load(first_rows + span) + token).to(tl.int64)
    at = ((row * KV_HEADS * GROUP + head) * HEAD_DIM)[:, None] + dim
    q = tl.load(queries + at, real, 0.0)  # [TILE_QUERIES, TILE_DIM]

    # The tiles of keys from `low` to `high` are seen by some query here.
    earliest, latest = start + first // GROUP, start + tl.max(token)
    low = tl.maximum(earliest - window + 1, 0) // TILE_KEYS
    high = latest // TILE_KEYS + 1
    split, splits = tl.program_id(2), tl.num_programs(2)
    if DECODE:
        share = tl.cdiv(high - low, splits)
        low = tl.minimum(low + split * share, high)
        high = tl.minimum(low + share, high)
        whole, whole_count = high, 0
    else:
        # A run of them is seen by all the queries, and so needs no mask.
        whole = tl.minimum(tl.cdiv(tl.maximum(latest - window + 1, 0), TILE_KEYS), high)
        whole_count = tl.maximum((earliest + 1) // TILE_KEYS - whole, 0)

    sums = tl.zeros((TILE_QUERIES, TILE_DIM), tl.float32)
    total = tl.zeros((TILE_QUERIES,), tl.float32)
    peak = total - 1e30  # finite, so that a query that sees nothing in a tile makes no NaN
    keys = cache + kv_head * BLOCK_SIZE * HEAD_DIM + dim
    table = tables + tl.load(table_starts + span)
    PLANE: tl.constexpr = KV_HEADS * BLOCK_SIZE * HEAD_DIM
    if not DECODE:
        for tile in range(whole, whole + whole_count):
            key = tile * TILE_KEYS + tl.arange(0, TILE_KEYS)
            block = tl.load(table + key // BLOCK_SIZE).to(tl.int64)
            slots = keys + (block * 2 * PLANE + key % BLOCK_SIZE * HEAD_DIM)[:, None]
            scores = _scores(q, tl.load(slots, dim < HEAD_DIM, 0.0), scale)
            values = tl.load(slots + PLANE, dim < HEAD_DIM, 0.0)
            sums, total, peak = _accumulate(sums, total, peak, scores, values)
    for index in range(low, high - whole_count):
        key = tl.where(index < whole, index, index + whole_count) * TILE_KEYS
        key += tl.arange(0, TILE_KEYS)
        # Slots past the last query may hold anything, even NaN.
        block = tl.load(table + key // BLOCK_SIZE, key <= latest, 0).to(tl.int64)
        slots = keys + (block * 2 * PLANE + key % BLOCK_SIZE * HEAD_DIM)[:, None]
        written = (key <= latest)[:, None] & (dim < HEAD_DIM)
        scores = _scores(q, tl.load(slots, written, 0.0), scale)
        behind = (start + token)[:, None] - key[None, :]
        scores = tl.where((behind >= 0) & (behind < window), scores, -float("inf"))
        values = tl.load(slots + PLANE, written, 0.0)
        sums, total, peak = _accumulate(sums, total, peak, scores, values)

    total = tl.where(total == 0, 1.0, total)  # a split with no keys, whose peak gives it no weight
    result = sums / total[:, None]
    if DECODE and splits > 1:
        part = (span.to(tl.int64) * KV_HEADS * GROUP + head) * splits + split
        tl.store(parts + part[:, None] * HEAD_DIM + dim, result, real)
        tl.store(log_totals + part, peak + tl.log2(total), number < GROUP)
    else:
        tl.store(out + at, result, real)


@triton.jit
def _find_tile(
    lengths, spans, GROUP: tl.constexpr, TILE_SPANS: tl.constexpr, TILE_QUERIES: tl.constexpr
):
    """This program's span, and the number of its first query there."""
    numbers = tl.arange(0, TILE_SPANS)
    length = tl.load(lengths + numbers, numbers < spans, 0)
    tiles = tl.where(length > 1, (length * GROUP + TILE_QUERIES - 1) // TILE_QUERIES, 0)
    tile = tl.num_programs(1) - 1 - tl.program_id(1)  # late tiles take longest, so they start first
    before = tl.cumsum(tiles, 0) <= tile
    return tl.sum(before.to(tl.int32)), (tile - tl.sum(tl.where(before, tiles, 0))) * TILE_QUERIES


@triton.jit
def _scores(q, keys, scale):
    return tl.dot(q, tl.trans(keys), input_precision="ieee") * scale  # [TILE_QUERIES, TILE_KEYS]


@triton.jit
def _accumulate(sums, total, peak, scores, values):
    """One step of online softmax, in base 2."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - new_peak[:, None])
    fade = tl.exp2(peak - new_peak)
    sums = tl.dot(weights.to(values.dtype), values, sums * fade[:, None], input_precision="ieee")
    return sums, total * fade + tl.sum(weights, 1), new_peak


@triton.jit(do_not_specialize=["splits"])
def _join_splits(
    parts,
    log_totals,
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
    log_total = tl.load(log_totals + part, split < splits, -float("inf"))
    weights = tl.exp2(log_total - tl.max(log_total))
    inside = (split < splits)[:, None] & (dim < HEAD_DIM)[None, :]
    results = tl.load(parts + part[:, None] * HEAD_DIM + dim[None, :], inside, 0.0)
    result = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    row = tl.load(first_rows + span).to(tl.int64)
    tl.store(out + (row * heads + head) * HEAD_DIM + dim, result, dim < HEAD_DIM)
