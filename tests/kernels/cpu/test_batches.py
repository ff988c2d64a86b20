"""What Python passes in is checked before C++ follows it."""

import pytest
import torch

from tercet_kernels.caches import KVSpec, LatentSpec, StateSpec
from tercet_kernels.interface import BackendError, Batch, Capacity, Routing, Span
from tests.kernels.cases import cache_of, noise, rope_table

TABLES = [[0], [1]]


@pytest.fixture(scope="module")
def program(cpu):
    """A full layer, a layer with a window of 4, and a state of one block. There are two blocks."""
    layout = cpu.cache_layout([KVSpec(1, 2), KVSpec(1, 2, 4), StateSpec(6)])
    full, window, state = cpu.caches(layout, 2)
    table, rope, taps = cpu.matrix(noise(9, 6)), rope_table(cpu, noise(1)), noise(2, 6)

    def forward(ops):
        x = ops.causal_conv(ops.embed(table), taps, state)
        ops.attention(ops.rope_and_store(x, ops.rotations(rope), full), full, 1)
        queries = ops.rope_and_store(x, ops.rotations(rope), window)
        return ops.attention(queries, window, 1, 4, bidirectional=True)

    return cpu.record(forward, Capacity(4, 1, 32))


@pytest.mark.parametrize(
    ("batch", "complaint"),
    [
        (Batch([9], [Span(0, 1, TABLES, 1)]), "token id"),
        (Batch([-1], [Span(0, 1, TABLES, 1)]), "token id"),
        (Batch([-2], [Span(0, 1, TABLES, 1)], noise(1, 6)), "token id"),
        (Batch([-1], [Span(0, 1, TABLES, 1)], noise(1, 5)), "wrong width"),
        (Batch([0], [Span(0, 1, [[0]], 1)]), "lacks a block table"),
        (Batch([0], [Span(0, 1, [[2], [0]], 1)]), "block is out of range"),
        (Batch([0], [Span(0, 1, [[0], [2]], 1)]), "block is out of range"),
        (Batch([0], [Span(19, 1, [[-1, 0], [0, 1]], 1)]), "block is out of range"),
        (Batch([0], [Span(18, 1, [[0, 0], [-1, 1]], 1)]), "block is out of range"),
        (Batch([0], [Span(16, 1, [[0, 1], [0]], 1)]), "outgrown"),
        (Batch([0], [Span(32, 1, [[0, 1, 1]] * 2, 1)]), "positions"),
        (Batch([0, 0], [Span(0, 1, TABLES, 1)]), "do not cover"),
        (Batch([0], [Span(0, 2, TABLES, 1)], visible_ends=[1]), "do not cover"),
        (Batch([0], [Span(0, 1, TABLES, 2)]), "rows that it lacks"),
        (Batch([0, 0], [Span(0, 2, TABLES, 2)]), "more rows sample"),
        (Batch([0] * 5, [Span(0, 5, TABLES, 1)]), "larger"),
        (Batch([0], [Span(0, 1, TABLES, 1, [2])]), "block is out of range"),
        (Batch([0], [Span(0, 1, TABLES, 1, [0, 1])]), "number of blocks"),
        (Batch([0], [Span(0, 1, TABLES, 1, (), [(1, [-1])])]), "block is out of range"),
        (Batch([0], [Span(0, 1, TABLES, 1, (), [(1, [])])]), "number of blocks"),
        (Batch([0], [Span(0, 1, TABLES, 1, (), [(0, [0])])]), "saves"),
        (Batch([0], [Span(0, 1, TABLES, 1, (), [(2, [0])])]), "saves"),
        (Batch([0, 0], [Span(0, 2, TABLES, 1, (), [(2, [0]), (1, [1])])]), "saves"),
        (Batch([0, 0], [Span(0, 2, TABLES, 1)], visible_ends=[2]), "visible ends"),
        (Batch([0, 0], [Span(0, 2, TABLES, 1)], visible_ends=[17, 17]), "outgrown"),
        (Batch([0, 0], [Span(0, 2, TABLES, 1)], visible_ends=[1, 1]), "before its row"),
        (Batch([0, 0], [Span(0, 2, TABLES, 1)], rope_positions=[(0, 0, 0)]), "RoPE positions"),
    ],
)
def test_a_batch_that_would_leave_its_memory_is_refused(program, batch, complaint):
    with pytest.raises(ValueError, match=complaint):
        program(batch)


def test_a_table_may_lack_the_blocks_behind_its_window(program):
    assert len(program(Batch([0], [Span(19, 1, [[0, 0], [-1, 1]], 1)]))) == 1


def test_an_operation_whose_arguments_do_not_fit_is_refused_when_recorded(cpu):
    kv, latent, state = (
        cache_of(cpu, s, 1) for s in (KVSpec(1, 4), LatentSpec(4, 2), StateSpec(5))
    )
    stacks = cpu.stack([noise(2, 6)] * 6), cpu.stack([noise(6, 1)] * 6)
    for misfit, complaint in [
        (lambda ops, x: ops.add(x, ops.sampled_rows(x)), "shapes"),
        (lambda ops, x: ops.multiply(x, ops.split(x, 4, 2)[0]), "shapes"),
        (lambda ops, x: ops.concat([x], heads=4), "whole number of heads"),
        (lambda ops, x: ops.rms_norm(x, noise(5), 1), "wrong shape"),
        (lambda ops, x: ops.head_linear(x, stacks[0]), "shapes"),
        (lambda ops, x: ops.experts(x, x, *stacks, Routing(7, True)), "more experts"),
        (lambda ops, x: ops.experts(x, x, *stacks, Routing(1, True, groups=4)), "groups"),
        (lambda ops, x: ops.experts(x, x, *stacks, Routing(1, True, bias=noise(5))), "constants"),
        (lambda ops, x: ops.store(x, kv), "wrong kind"),
        (lambda ops, x: ops.store(x, latent), "shapes"),
        (lambda ops, x: ops.attention(x, kv, 1), "shapes"),
        (lambda ops, x: ops.causal_conv(x, torch.ones(2, 6), state), "state's size"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            cpu.record(lambda ops, f=misfit: f(ops, ops.input_features(0, 6)), Capacity(1, 1, 1))


def test_heads_that_the_kernels_cannot_hold_are_refused(cpu):
    with pytest.raises(BackendError, match="use the reference backend"):
        cpu.cache_layout([KVSpec(1, 1024)])
