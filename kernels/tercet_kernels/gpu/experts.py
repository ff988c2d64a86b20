"""A mixture of experts in six kernels: choose, sort, two grouped matmuls, activate and combine."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet_kernels.gpu import rows
from tercet_kernels.gpu.matmul import Routes, grouped_linear
from tercet_kernels.gpu.tiles import Target
from tercet_kernels.gpu.weights import Matrix
from tercet_kernels.interface import Activation, Routing

_TILE = 1024
_INFINITY = tl.constexpr(float("inf"))


def experts(
    x: Tensor,
    logits: Tensor,
    is_real: Tensor,
    gate_up: Matrix,
    down: Matrix,
    routing: Routing,
    activation: Activation,
    target: Target,
) -> Tensor:
    """A row for which `is_real` is 0 is padding. It chooses no expert, as that would be read."""
    (count, total), top_k = logits.shape, routing.top_k
    chosen = x.new_empty(count * top_k, dtype=torch.int32)
    weights = x.new_empty(count * top_k, dtype=torch.float32)
    _choose[(count,)](
        *(logits, is_real, routing.bias, routing.scales, chosen, weights, logits.stride(0)),
        *(total, top_k, routing.groups, routing.top_groups, routing.scoring, routing.normalize),
        *map(triton.next_power_of_2, (total, top_k)),
        num_warps=1,
    )
    routes = sort_routes(chosen, total)
    inner = grouped_linear(x, gate_up, routes, x.new_empty(len(chosen), gate_up.outputs), target)
    results = x.new_empty(len(chosen), down.outputs)
    grouped_linear(rows.gated(inner, activation), down, routes, results, target)
    out = x.new_empty(count, down.outputs)
    _combine[count, triton.cdiv(down.outputs, _TILE)](
        results, weights, is_real, out, down.outputs, top_k, _TILE
    )
    return out


def sort_routes(choices: Tensor, matrices: int) -> Routes:
    """A choice of -1 is for no matrix."""
    routes = Routes(torch.empty_like(choices), choices.new_empty(matrices + 1))
    _sort[(matrices + 1,)](choices, routes, len(choices), _TILE)
    return routes


@triton.jit
def _choose(
    logits, is_real, bias, scales, chosen, weights, stride,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    SCORING: tl.constexpr, NORMALIZE: tl.constexpr, TILE: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    row, expert, rank = tl.program_id(0).to(tl.int64), tl.arange(0, TILE), tl.arange(0, TILE_K)
    exists = expert < EXPERTS
    values = tl.load(logits + row * stride + expert, exists, -_INFINITY).to(tl.float32)
    if SCORING == "softmax":
        scores = tl.exp(values - tl.max(values))
        scores /= tl.sum(scores)
    else:
        scores = 1 / (1 + tl.exp(-values))
    ranking = scores
    if bias is not None:
        ranking += tl.load(bias + expert, exists, 0.0)
    ranking = tl.where(ranking == ranking, ranking, _INFINITY)  # a NaN wins, and spoils its row

    allowed = exists
    if TOP_GROUPS < GROUPS:
        group, group_scores = expert // (EXPERTS // GROUPS), tl.zeros((TILE,), tl.float32)
        for number in range(GROUPS):
            best, index = _best(ranking, group == number)
            second, _ = _best(ranking, (group == number) & (expert != index))
            group_scores = tl.where(group == number, best + second, group_scores)
        allowed = expert < 0
        for _round in range(TOP_GROUPS):
            _, member = _best(group_scores, exists & ~allowed)
            allowed |= group == member // (EXPERTS // GROUPS)

    indexes, shares = tl.zeros((TILE_K,), tl.int32), tl.zeros((TILE_K,), tl.float32)
    for place in range(TOP_K):
        _, winner = _best(ranking, allowed)
        allowed &= expert != winner
        indexes = tl.where(rank == place, tl.minimum(winner, EXPERTS - 1), indexes)
        shares = tl.where(rank == place, tl.sum(tl.where(expert == winner, scores, 0.0)), shares)
    if NORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    if scales is not None:
        shares *= tl.load(scales + indexes)
    indexes = tl.where(tl.load(is_real + row) > 0, indexes, -1)
    tl.store(chosen + row * TOP_K + rank, indexes, rank < TOP_K)
    tl.store(weights + row * TOP_K + rank, shares, rank < TOP_K)


@triton.jit
def _best(values, allowed):
    """The largest of those that are allowed, and its first index."""
    best = tl.max(tl.where(allowed, values, -_INFINITY))
    index = tl.arange(0, values.shape[0])
    return best, tl.min(tl.where(allowed & (values == best), index, values.shape[0]))


@triton.jit(do_not_specialize=["count"])
def _sort(choices, routes, count, TILE: tl.constexpr):
    """Each program counts the routes that come before its matrix's, and then lists its own."""
    matrix, lane, before = tl.program_id(0), tl.arange(0, TILE), tl.zeros((TILE,), tl.int32)
    for first in range(0, count, TILE):
        before += (tl.load(choices + first + lane, first + lane < count, matrix) < matrix).to(
            tl.int32
        )
    start = tl.sum(before)
    tl.store(routes.starts + matrix, start)
    for first in range(0, count, TILE):
        own = (tl.load(choices + first + lane, first + lane < count, -1) == matrix).to(tl.int32)
        tl.store(routes.order + start + tl.cumsum(own, 0) - 1, first + lane, own == 1)
        start += tl.sum(own)


@triton.jit
def _combine(
    results, weights, is_real, out, WIDTH: tl.constexpr, TOP_K: tl.constexpr, TILE: tl.constexpr
):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside, total = (
        column < tl.where(tl.load(is_real + row) > 0, WIDTH, 0),
        tl.zeros((TILE,), tl.float32),
    )
    for rank in tl.static_range(TOP_K):
        result = tl.load(results + (row * TOP_K + rank) * WIDTH + column, inside, 0.0)
        total += result.to(tl.float32) * tl.load(weights + row * TOP_K + rank)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)
