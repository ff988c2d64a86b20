"""A sparse attention's indexer: it scores the groups of tokens before a row, and keeps the best.

Attention masks the other tokens, and does not skip them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet_kernels.caches import IndexSpec
from tercet_kernels.gpu.caches import BLOCK_SIZE, PagedCache, block_of
from tercet_kernels.gpu.padding import Inputs
from tercet_kernels.gpu.tiles import Target

_TILE_SCORED, _TILE_COUNTED = 64, 1024


def top_groups(
    queries: Tensor, cache: PagedCache, count: int, inputs: Inputs, target: Target, *, sampled: bool
) -> Tensor:
    """For each row, int32 words with a bit for each group. Those after its position are unset."""
    spec, columns = cache.spec, inputs.columns
    assert isinstance(spec, IndexSpec)
    groups = inputs.buffers.capacity.positions // spec.group_size
    most = (groups // _TILE_COUNTED + 1) * _TILE_COUNTED
    heads, programs = queries.shape[1] // spec.head_dim, min(len(queries), 4 * target.sm_count + 1)
    chosen = queries.new_empty(len(queries), most // 32, dtype=torch.int32)
    _top_groups[(programs,)](
        *(queries, cache.pages(columns), chosen.new_empty(programs, most), chosen),
        *(columns.sampled_rows if sampled else None, columns.owners, columns.positions),
        *(len(queries), queries.stride(0), most, count, spec.group_size, heads, spec.head_dim),
        *(max(16, triton.next_power_of_2(size)) for size in (heads, spec.head_dim)),
        *(_TILE_SCORED, _TILE_COUNTED),
    )
    return chosen


@triton.jit(do_not_specialize=["rows"])
def _top_groups(
    queries, pages, scores, chosen, sampled_rows, owners, positions, rows, stride, most, count,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, TILE_HEADS: tl.constexpr,
    TILE_DIM: tl.constexpr, TILE_SCORED: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Scores are not negative, so as int32 they have the same order."""
    scores += tl.program_id(0).to(tl.int64) * most
    head, dim = tl.arange(0, TILE_HEADS)[:, None], tl.arange(0, TILE_DIM)[None, :]
    for index in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = index
        if sampled_rows is not None:
            row = tl.load(sampled_rows + index)
        owner = tl.load(owners + row)
        groups = tl.where(owner > 0, (tl.load(positions + row) + 1) // TOKENS, 0)
        places = queries + index * stride + head * HEAD_DIM + dim
        q = tl.load(places, (head < HEADS) & (dim < HEAD_DIM), 0.0)
        for first in range(0, groups, TILE_SCORED):
            group = first + tl.arange(0, TILE_SCORED)
            last_token = (tl.minimum(group, groups - 1) + 1) * TOKENS - 1
            slots = block_of(pages, owner - 1, last_token)
            slots += last_token % BLOCK_SIZE // TOKENS * HEAD_DIM
            keys = tl.load(slots[:, None] + dim, dim < HEAD_DIM, 0.0)
            dots = tl.dot(q, tl.trans(keys), input_precision="ieee")
            total = tl.sum(tl.where(dots > 0, dots, 0.0), 0)
            tl.store(scores + group, total.to(tl.int32, bitcast=True), group < groups)
        tl.debug_barrier()
        _keep_best(scores, chosen + index * (most // 32), groups, count, TILE)
        tl.debug_barrier()


@triton.jit
def _keep_best(scores, chosen, groups, count, TILE: tl.constexpr):
    """It finds the lowest score that is kept, a bit at a time. Ties go to the earlier group."""
    cut = tl.zeros((), tl.int32)
    for bit in range(tl.where(groups > count, 31, 0)):
        higher = cut | (1 << (30 - bit))
        cut = tl.where(_count_above(scores, groups, higher - 1, TILE) >= count, higher, cut)
    ties = count - _count_above(scores, groups, cut, TILE)
    for first in range(0, groups + 1, TILE):
        group = first + tl.arange(0, TILE)
        values = tl.load(scores + group, group < groups, -1)
        is_tie = (values == cut).to(tl.int32)
        kept = (values > cut) | ((is_tie == 1) & (tl.cumsum(is_tie, 0) <= ties))
        ties -= tl.sum(is_tie)
        words = tl.sum(tl.reshape(kept.to(tl.int32) << (group % 32), (TILE // 32, 32)), 1)
        tl.store(chosen + first // 32 + tl.arange(0, TILE // 32), words)


@triton.jit
def _count_above(scores, groups, bound, TILE: tl.constexpr):
    counts = tl.zeros((TILE,), tl.int32)
    for first in range(0, groups, TILE):
        group = first + tl.arange(0, TILE)
        counts += (tl.load(scores + group, group < groups, -1) > bound).to(tl.int32)
    return tl.sum(counts)
