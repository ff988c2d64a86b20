"""The kernels of paged attention, with online softmax in base 2.

A span's queries that share a KV head are numbered by token, then by query head. A `softmax` here is
the running state of a tile of them: the weighted sums of values, the total weight, and the maximum.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tercet_kernels.gpu.caches import BLOCK_SIZE, block_table, read_entries

_SPLIT_KEYS = tl.constexpr(256)  # every split begins at a multiple of this
_LEVELS = tl.constexpr(16)  # of the fixed splits, which then reach past any context
_NO_MAXIMUM = tl.constexpr(-1e30)  # finite, so that a fully masked tile does not give NaN


class Heads(NamedTuple):
    """Each is a `tl.constexpr`."""

    KV_HEADS: Any
    GROUP: Any  # query heads for each KV head
    HEAD_DIM: Any
    VALUE_DIM: Any
    TILE_VALUES: Any
    TILE_REST: Any  # for the part of a latent key that is not its value, or 0
    LATENT: Any
    HAS_FP8: Any


class Queries(NamedTuple):
    x: Tensor
    out: Tensor
    sinks: Tensor | None
    chosen: Tensor | None  # a bit for each group of tokens that an indexer lets the row see
    owners: Tensor
    positions: Tensor
    visible_ends: Tensor | None
    scale: float
    value_scale: float
    window: int
    STRIDE: Any
    CHOSEN_STRIDE: Any
    CHOSEN_TOKENS: Any  # in a group


class Splits(NamedTuple):
    """How the decodes' keys are divided among programs (split-KV)."""

    rows: Tensor  # each decode's
    firsts: Tensor  # the index of each decode's first split, and then the total
    decodes: Tensor  # each split's
    size: Tensor  # the keys in a split, unless they are fixed


class Partials(NamedTuple):
    """The softmax of each split, for each head."""

    sums: Tensor
    totals: Tensor
    maxima: Tensor


def count_fixed_splits(positions: int) -> int:
    """Eight of the smallest size, and then four for each doubling of the position."""
    return 8 + 4 * max(((positions - 1) // _SPLIT_KEYS.value).bit_length() - 3, 0)


@triton.jit
def _fixed_split_of(key):
    units, level = key // _SPLIT_KEYS, key * 0
    for power in tl.static_range(_LEVELS):
        level += (units >= (8 << power)).to(tl.int32)
    return 4 * level + (units >> level)


@triton.jit
def _fixed_split_start(split):
    level = tl.maximum(split // 4 - 1, 0)
    return ((split - 4 * level) << level) * _SPLIT_KEYS


@triton.jit(do_not_specialize=["count", "window", "parallel"])
def plan_splits(
    splits,
    flags,
    positions,
    visible_ends,
    count,
    window,
    parallel,
    EXACT: tl.constexpr,
    TILE_SPANS: tl.constexpr,
):
    """Splits of one size, so a long sequence gets many. `flags` is 1 for each decode."""
    index = tl.arange(0, TILE_SPANS)
    is_decode = tl.load(flags + index, index < count, 0) == 1
    row = tl.load(splits.rows + index, is_decode, 0)
    position = tl.load(positions + row)
    low = tl.maximum(position - window + 1, 0)
    last = tl.maximum(position, tl.load(visible_ends + row) - 1)
    if EXACT:
        counts = tl.where(is_decode, _fixed_split_of(last) - _fixed_split_of(low) + 1, 0)
    else:
        units = tl.where(is_decode, last // _SPLIT_KEYS - low // _SPLIT_KEYS + 1, 0)
        size = tl.maximum(tl.cdiv(tl.sum(units), parallel), 1)
        counts = (units + size - 1) // size
        tl.store(splits.size, size * _SPLIT_KEYS)
    firsts = tl.cumsum(counts, 0) - counts
    tl.store(splits.firsts + index, firsts, index < count)
    tl.store(splits.firsts + count, tl.sum(counts))
    for number in range(tl.max(counts)):
        tl.store(splits.decodes + firsts + number, index, number < counts)


@triton.jit(do_not_specialize=["count"])
def decode(
    queries, pages, heads, splits, partials, count,
    SAMPLED: tl.constexpr, EXACT: tl.constexpr, TILE_QUERIES: tl.constexpr, TILE_KEYS: tl.constexpr,
):  # fmt: skip
    """The programs of a KV head take turns through the splits."""
    kv_head = tl.program_id(0) % heads.KV_HEADS
    member = tl.program_id(0) // heads.KV_HEADS * TILE_QUERIES + tl.arange(0, TILE_QUERIES)
    head, valid = kv_head * heads.GROUP + member, member < heads.GROUP
    for split in range(tl.program_id(1), tl.load(splits.firsts + count), tl.num_programs(1)):
        index = tl.load(splits.decodes + split)
        row, first = tl.load(splits.rows + index), tl.load(splits.firsts + index)
        x_row = (index if SAMPLED else row) + member * 0
        tile = _load_queries(queries, heads, x_row, row + member * 0, head, valid)
        low, high = _visible_keys(queries, tile)
        if EXACT:
            number = _fixed_split_of(low) + split - first
            begin, end = _fixed_split_start(number), _fixed_split_start(number + 1)
        else:
            begin = low // _SPLIT_KEYS * _SPLIT_KEYS + (split - first) * tl.load(splits.size)
            end = begin + tl.load(splits.size)
        table = block_table(pages, tl.load(queries.owners + row) - 1)
        sums, total, maximum = _add_keys(
            _empty_softmax(heads, TILE_QUERIES), tile, queries, pages, heads, table, kv_head,
            tl.maximum(begin, low), tl.minimum(end, high), True, TILE_KEYS,
        )  # fmt: skip
        if tl.load(splits.firsts + index + 1) == first + 1:
            _store_result((sums, total, maximum), queries, heads, x_row, head, valid)
        else:
            part = head.to(tl.int64) + split * (heads.KV_HEADS * heads.GROUP)
            dim = tl.arange(0, heads.TILE_VALUES)[None, :]
            inside = valid[:, None] & (dim < heads.VALUE_DIM)
            tl.store(partials.sums + part[:, None] * heads.VALUE_DIM + dim, sums, inside)
            tl.store(partials.totals + part, total, valid)
            tl.store(partials.maxima + part, maximum, valid)


@triton.jit
def reduce_splits(
    queries, heads, splits, partials, SAMPLED: tl.constexpr, TILE_SPLITS: tl.constexpr
):
    head, index = tl.program_id(0), tl.program_id(1)
    first, end = tl.load(splits.firsts + index), tl.load(splits.firsts + index + 1)
    if end - first < 2:
        return
    softmax, dim = _empty_softmax(heads, 1), tl.arange(0, heads.TILE_VALUES)[None, :]
    for start in range(first, end, TILE_SPLITS):
        split = start + tl.arange(0, TILE_SPLITS)
        part, valid = split.to(tl.int64) * tl.num_programs(0) + head, split < end
        inside = valid[:, None] & (dim < heads.VALUE_DIM)
        sums = tl.load(partials.sums + part[:, None] * heads.VALUE_DIM + dim, inside, 0.0)
        maxima = tl.load(partials.maxima + part, valid, _NO_MAXIMUM)
        maximum = tl.max(maxima, 0, keep_dims=True)
        weights = tl.exp2(maxima - maximum)
        total = tl.sum(tl.load(partials.totals + part, valid, 0.0) * weights, 0, keep_dims=True)
        sums = tl.sum(sums * weights[:, None], 0, keep_dims=True)
        softmax = _merge(softmax, (sums, total, maximum))
    zero = tl.zeros((1,), tl.int32)
    x_row = index if SAMPLED else tl.load(splits.rows + index)
    _store_result(softmax, queries, heads, zero + x_row, zero + head, zero == 0)


@triton.jit(do_not_specialize=["spans"])
def prefill(
    queries, pages, heads, first_rows, starts, lengths, spans,
    TILE_SPANS: tl.constexpr, EXACT: tl.constexpr, TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
):  # fmt: skip
    # Late tiles take longest, so they start first.
    number = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = number % heads.KV_HEADS
    span, first = _find_tile(
        number // heads.KV_HEADS, lengths, spans, heads.GROUP, TILE_SPANS, TILE_QUERIES
    )
    if span >= spans:
        return
    length, query = tl.load(lengths + span), first + tl.arange(0, TILE_QUERIES)
    row = tl.load(first_rows + span) + tl.minimum(query // heads.GROUP, length - 1)
    head, valid = kv_head * heads.GROUP + query % heads.GROUP, query < length * heads.GROUP
    tile, table = _load_queries(queries, heads, row, row, head, valid), block_table(pages, span)
    low, high = _visible_keys(queries, tile)
    softmax = _empty_softmax(heads, TILE_QUERIES)
    if EXACT:  # the very sums that `decode` and `reduce_splits` would make
        for split in range(_fixed_split_of(low), _fixed_split_of(high - 1) + 1):
            begin = tl.maximum(_fixed_split_start(split), low)
            end = tl.minimum(_fixed_split_start(split + 1), high)
            part = _add_keys(
                _empty_softmax(heads, TILE_QUERIES), tile, queries, pages, heads, table, kv_head,
                begin, end, True, TILE_KEYS,
            )  # fmt: skip
            softmax = _merge(softmax, part)
    else:
        # Without a window or an indexer, the tiles before the first query need no mask.
        start = tl.load(starts + span)
        if queries.chosen is None:
            is_whole = start + length <= queries.window
            low_end = tl.where(is_whole, (start + first // heads.GROUP) // TILE_KEYS * TILE_KEYS, 0)
            softmax = _add_keys(
                softmax, tile, queries, pages, heads, table, kv_head, 0, low_end, False, TILE_KEYS
            )
            low = tl.maximum(low, low_end)
        softmax = _add_keys(
            softmax, tile, queries, pages, heads, table, kv_head, low, high, True, TILE_KEYS
        )
    _store_result(softmax, queries, heads, row, head, valid)


@triton.jit
def _find_tile(
    tile, lengths, spans, GROUP: tl.constexpr, TILE_SPANS: tl.constexpr, TILE_QUERIES: tl.constexpr
):
    """A tile's span, and the index of its first query within that span."""
    indexes = tl.arange(0, TILE_SPANS)
    length = tl.load(lengths + indexes, indexes < spans, 0)
    tiles = tl.where(length > 1, (length * GROUP + TILE_QUERIES - 1) // TILE_QUERIES, 0)
    before = tl.cumsum(tiles, 0) <= tile
    return tl.sum(before.to(tl.int32)), (tile - tl.sum(tl.where(before, tiles, 0))) * TILE_QUERIES


@triton.jit
def _load_queries(queries, heads, x_row, row, head, valid):
    """A tile: the queries in two parts, their positions, where their keys end, and their rows."""
    starts = (queries.x + x_row.to(tl.int64) * queries.STRIDE + head * heads.HEAD_DIM)[:, None]
    dim = tl.arange(0, heads.TILE_VALUES)[None, :]
    q = tl.load(starts + dim, valid[:, None] & (dim < heads.VALUE_DIM), 0.0)
    q_rest = q
    if heads.TILE_REST > 0:
        rest = heads.VALUE_DIM + tl.arange(0, heads.TILE_REST)[None, :]
        q_rest = tl.load(starts + rest, valid[:, None] & (rest < heads.HEAD_DIM), 0.0)
    position = tl.load(queries.positions + row)
    end = position + 1
    if queries.visible_ends is not None:
        end = tl.maximum(end, tl.load(queries.visible_ends + row))
    return q, q_rest, position, end, x_row


@triton.jit
def _visible_keys(queries, tile):
    """The range of keys that at least one of these queries sees."""
    _q, _q_rest, position, visible_end, _x_row = tile
    return tl.maximum(tl.min(position) - queries.window + 1, 0), tl.max(visible_end)


@triton.jit
def _empty_softmax(heads, QUERIES: tl.constexpr):
    total = tl.zeros((QUERIES,), tl.float32)
    return tl.zeros((QUERIES, heads.TILE_VALUES), tl.float32), total, total + _NO_MAXIMUM


@triton.jit
def _add_keys(
    softmax, tile, queries, pages, heads, table, kv_head, begin, end,
    MASKED: tl.constexpr, TILE_KEYS: tl.constexpr,
):  # fmt: skip
    """The keys in `[begin, end)`. Other slots may hold anything, or have no block."""
    sums, total, maximum = softmax
    q, q_rest, position, visible_end, x_row = tile
    HEAD_SIZE: tl.constexpr = BLOCK_SIZE * heads.HEAD_DIM
    lane, dim = tl.arange(0, TILE_KEYS), tl.arange(0, heads.TILE_VALUES)[None, :]
    aligned = begin // TILE_KEYS * TILE_KEYS
    # Block numbers are read an iteration early, or Triton could not pipeline the keys' loads.
    blocks = tl.load(table + (aligned + lane) // BLOCK_SIZE, aligned + lane < end, 0)
    for first in range(aligned, end, TILE_KEYS):
        key = first + lane
        within = kv_head * HEAD_SIZE + lane % BLOCK_SIZE * heads.HEAD_DIM
        slots = (pages.data + blocks.to(tl.int64) * pages.BLOCK_STRIDE + within)[:, None]
        blocks = tl.load(table + (key + TILE_KEYS) // BLOCK_SIZE, key + TILE_KEYS < end, 0)
        written = ((key >= begin) & (key < end) if MASKED else lane >= 0)[:, None]
        inside = written & (dim < heads.VALUE_DIM)
        keys = read_entries(slots + dim, inside, q.dtype, heads.HAS_FP8)
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee")  # [queries, keys]
        if heads.TILE_REST > 0:
            rest = heads.VALUE_DIM + tl.arange(0, heads.TILE_REST)[None, :]
            in_rest = written & (rest < heads.HEAD_DIM)
            keys_rest = read_entries(slots + rest, in_rest, q.dtype, heads.HAS_FP8)
            scores = tl.dot(q_rest, tl.trans(keys_rest), scores, input_precision="ieee")
        scores *= queries.scale
        if MASKED:
            visible = _is_visible(queries, key[None, :], position, visible_end, x_row, end)
            scores = tl.where(visible, scores, -float("inf"))
        if heads.LATENT:
            values = keys
        else:
            places = slots + heads.KV_HEADS * HEAD_SIZE + dim
            values = read_entries(places, inside, q.dtype, heads.HAS_FP8)
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_maximum[:, None]), tl.exp2(maximum - new_maximum)
        sums = tl.dot(weights.to(q.dtype), values, sums * rescale[:, None], input_precision="ieee")
        total, maximum = total * rescale + tl.sum(weights, 1), new_maximum
    return sums, total, maximum


@triton.jit
def _is_visible(queries, key, position, visible_end, x_row, end):
    visible = (key < visible_end[:, None]) & (key > (position - queries.window)[:, None])
    if queries.chosen is not None:
        group = key // queries.CHOSEN_TOKENS
        words = queries.chosen + x_row[:, None] * queries.CHOSEN_STRIDE + group // 32
        is_chosen = ((tl.load(words, key < end, 0) >> (group % 32)) & 1) == 1
        visible &= is_chosen | (group == (position[:, None] + 1) // queries.CHOSEN_TOKENS)
    return visible


@triton.jit
def _merge(left, right):
    sums, total, left_maximum = left
    more_sums, more_total, right_maximum = right
    maximum = tl.maximum(left_maximum, right_maximum)
    a, b = tl.exp2(left_maximum - maximum), tl.exp2(right_maximum - maximum)
    return sums * a[:, None] + more_sums * b[:, None], total * a + more_total * b, maximum


@triton.jit
def _store_result(softmax, queries, heads, x_row, head, valid):
    sums, total, maximum = softmax
    if queries.sinks is not None:
        total += tl.exp2(tl.load(queries.sinks + head, valid, 0.0) * 1.4426950408889634 - maximum)
    dim = tl.arange(0, heads.TILE_VALUES)[None, :]
    starts = (x_row.to(tl.int64) * (heads.KV_HEADS * heads.GROUP) + head) * heads.VALUE_DIM
    inside = valid[:, None] & (dim < heads.VALUE_DIM)
    tl.store(
        queries.out + starts[:, None] + dim, sums / total[:, None] * queries.value_scale, inside
    )
