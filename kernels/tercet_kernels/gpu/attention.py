"""Paged attention for any mix of prefills and decodes: which kernels run, and with which tiles.

Spans of one row (decodes) have their keys split among programs, whose results are then reduced. The
longer spans are cut into tiles of queries instead.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet_kernels.caches import KVSpec, LatentSpec
from tercet_kernels.gpu import attention_kernels as kernels
from tercet_kernels.gpu.attention_kernels import Heads, Partials, Queries, Splits
from tercet_kernels.gpu.caches import PagedCache
from tercet_kernels.gpu.padding import Inputs
from tercet_kernels.gpu.tiles import Target, Tiling

_NO_WINDOW = 2**30
_PROGRAMS_PER_SM = 4  # several fit on one, which hides latency
_JOINED_VALUES = 4096  # how many partial results a program loads at once


class Attention:
    """For one step. Its layers share the plans of how to split the keys."""

    def __init__(self, inputs: Inputs, target: Target) -> None:
        self._inputs, self._target = inputs, target
        self._plans: dict[tuple[int, int, bool], Splits] = {}

    def __call__(
        self,
        x: Tensor,
        cache: PagedCache,
        scale: float,
        window: int | None,
        sinks: Tensor | None,
        groups: tuple[Tensor, int] | None,
        bidirectional: bool,
        sampled: bool,
    ) -> Tensor:
        """With `sampled`, `x` has only the sampled rows. Padding rows are not written."""
        columns, spec = self._inputs.columns, cache.spec
        assert isinstance(spec, KVSpec | LatentSpec)
        count = x.shape[1] // spec.head_dim
        heads = _heads(spec, count, self._target)
        chosen, group_size = groups or (None, 1)
        queries = Queries(
            x=x,
            out=x.new_empty(len(x), count * heads.VALUE_DIM.value),
            sinks=sinks,
            chosen=chosen,
            owners=columns.owners,
            positions=columns.positions,
            visible_ends=columns.visible_ends if bidirectional else None,
            scale=scale * cache.scales[0] * math.log2(math.e),
            value_scale=cache.scales[1],
            window=window or _NO_WINDOW,
            STRIDE=tl.constexpr(x.stride(0)),
            CHOSEN_STRIDE=tl.constexpr(0 if chosen is None else chosen.stride(0)),
            CHOSEN_TOKENS=tl.constexpr(group_size),
        )
        self._decode(queries, cache, heads, sampled)
        if not (self._inputs.bucket.decode or sampled):
            self._prefill(queries, cache, heads)
        return queries.out

    def _decode(self, queries: Queries, cache: PagedCache, heads: Heads, sampled: bool) -> None:
        target, columns = self._target, self._inputs.columns
        tiling = choose_tiling(heads, cache.data.itemsize, queries.x.itemsize, target, decode=True)
        kv_heads, group = heads.KV_HEADS.value, heads.GROUP.value
        per_split = kv_heads * triton.cdiv(group, tiling.rows)  # programs
        parallel = max(1, _PROGRAMS_PER_SM * target.sm_count // per_split)
        if (key := (queries.window, parallel, sampled)) not in self._plans:
            self._plans[key] = self._plan(*key)
        splits = self._plans[key]

        shape = len(splits.decodes), kv_heads * group
        sums = queries.x.new_empty(*shape, heads.VALUE_DIM.value, dtype=torch.float32)
        partials = Partials(sums, sums.new_empty(shape), sums.new_empty(shape))
        kernels.decode[per_split, parallel](
            *(queries, cache.pages(columns), heads, splits, partials, len(splits.rows)),
            SAMPLED=sampled,
            **self._options(tiling),
        )
        kernels.reduce_splits[kv_heads * group, len(splits.rows)](
            *(queries, heads, splits, partials),
            SAMPLED=sampled,
            TILE_SPLITS=1 if target.exact else min(32, _JOINED_VALUES // heads.TILE_VALUES.value),
            enable_fp_fusion=not target.exact,
        )

    def _plan(self, window: int, parallel: int, sampled: bool) -> Splits:
        columns, buffers, exact = self._inputs.columns, self._inputs.buffers, self._target.exact
        rows = columns.sampled_rows if sampled else columns.first_rows
        most = parallel + len(rows)  # each decode may end with a short split
        if exact:
            most = len(rows) * kernels.count_fixed_splits(buffers.capacity.positions)
        splits = Splits(rows, *(rows.new_empty(size) for size in (len(rows) + 1, most, 1)))
        kernels.plan_splits[(1,)](
            *(splits, columns.is_sampled if sampled else columns.lengths, columns.positions),
            *(columns.visible_ends, len(rows), window, parallel),
            EXACT=exact,
            TILE_SPANS=triton.next_power_of_2(buffers.buckets[-1].spans),
        )
        return splits

    def _prefill(self, queries: Queries, cache: PagedCache, heads: Heads) -> None:
        bucket, columns, target = self._inputs.bucket, self._inputs.columns, self._target
        tiling = choose_tiling(heads, cache.data.itemsize, queries.x.itemsize, target, decode=False)
        # An upper bound: each span of two or more rows may end with a partial tile.
        tiles = bucket.rows * heads.GROUP.value // tiling.rows
        tiles += min(bucket.spans, bucket.rows // 2) + 1
        kernels.prefill[(heads.KV_HEADS.value * tiles,)](
            *(queries, cache.pages(columns), heads),
            *(columns.first_rows, columns.starts, columns.lengths, bucket.spans),
            TILE_SPANS=triton.next_power_of_2(self._inputs.buffers.buckets[-1].spans),
            **self._options(tiling),
        )

    def _options(self, tiling: Tiling) -> dict[str, int]:
        return {
            "EXACT": self._target.exact,
            "TILE_QUERIES": tiling.rows,
            "TILE_KEYS": tiling.depth,
            "num_warps": tiling.warps,
            "num_stages": tiling.stages,
            "maxnreg": 255,  # or ptxas may spill a few values, to get down to 128
            "enable_fp_fusion": not self._target.exact,  # or each kernel could round differently
        }


def _heads(spec: KVSpec | LatentSpec, count: int, target: Target) -> Heads:
    def tile(size: int) -> int:
        return size and max(16, triton.next_power_of_2(size))

    kv_heads = spec.kv_heads if isinstance(spec, KVSpec) else 1
    values = spec.value_dim if isinstance(spec, LatentSpec) else spec.head_dim
    heads = Heads(
        KV_HEADS=kv_heads,
        GROUP=count // kv_heads,
        HEAD_DIM=spec.head_dim,
        VALUE_DIM=values,
        TILE_VALUES=tile(values),
        TILE_REST=tile(spec.head_dim - values),
        LATENT=isinstance(spec, LatentSpec),
        HAS_FP8=target.has_fp8,
    )
    return Heads._make(map(tl.constexpr, heads))


def choose_tiling(
    heads: Heads, entry_bytes: int, query_bytes: int, target: Target, *, decode: bool
) -> Tiling:
    """When it is exact, decode and prefill get the same tiles, and so the same arithmetic."""
    values, decode = heads.TILE_VALUES.value, decode and not target.exact
    if query_bytes == 4:  # IEEE dots use no tensor cores and are unrolled, so they must be small
        return Tiling(16 if decode else 32, 0, 32 if values <= 128 else 16, 4, 1)
    queries, most_keys, warps = _largest_in_registers(heads, entry_bytes, target, decode=decode)
    width = values + heads.TILE_REST.value
    key_bytes = (width if heads.LATENT.value else 2 * width) * entry_bytes
    widened = key_bytes * 2 if entry_bytes == 1 else 0  # FP8 is converted through shared memory
    # Leave a decode room for a second program on its SM.
    room = min(target.shared_bytes, 110 * 1024) if decode else target.shared_bytes
    for keys, stages in (64, 3), (32, 3), (32, 2), (16, 3), (16, 2):
        needed = queries * (2 * width + 4 * keys) + keys * (key_bytes * stages + widened)
        if needed <= room and keys <= most_keys:
            break
    name = tiling_name(heads.HEAD_DIM.value, entry_bytes, decode=decode)
    return target.tiling(name, Tiling(queries, 0, keys, warps, stages))


def _largest_in_registers(
    heads: Heads, entry_bytes: int, target: Target, *, decode: bool
) -> tuple[int, int, int]:
    """The queries, keys and warps of the largest tile that was found to compile with no spills."""
    values, is_fp8 = heads.TILE_VALUES.value, entry_bytes == 1
    has_wgmma = target.has_wgmma  # without it, both of a dot's operands are in registers
    if values > 256:
        keys = 16 if heads.TILE_REST.value and not decode else 32
        return (16 if decode or target.exact else 32), keys, 8
    if target.exact:  # a prefill then holds two sets of sums
        return (16 if values > 128 else 64 if has_wgmma else 32), 32, 4
    if decode:
        return (32 if heads.GROUP.value > 16 and values <= 128 else 16), (32 if is_fp8 else 64), 4
    is_tight = not has_wgmma and (is_fp8 or (values == 128 and target.capability >= 120))
    queries = 128 if values <= 128 and not is_tight else 64
    return queries, (64 if has_wgmma or values < 128 else 32), 8


def tiling_name(head_dim: int, entry_bytes: int, *, decode: bool) -> str:
    kind = "decode" if decode else "prefill"
    return f"{kind} attention, heads of {head_dim} in {8 * entry_bytes} bits"
