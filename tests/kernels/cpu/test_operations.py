"""Each operation of each cpu variant, against the reference in float32."""

import pytest
import torch

from tercet_kernels.interface import Batch, CacheShape, Capacity, Span
from tests.kernels.cases import (
    EXACT,
    Attention,
    assert_close,
    assert_routes_match,
    compare,
    linear,
    noise,
    norms,
    run,
)

BFLOAT16 = 1e-2  # where keys, values or a product's operands are rounded on the way
ROWS = [1, 2, 5, 7, 13, 97, 200]
WIDTHS = [1, 3, 17, 64, 130, 257]


@pytest.mark.parametrize("width", WIDTHS)
def test_embed_mixes_table_rows_and_ready_embeddings(cpu, width):
    weight, ready = noise(131, width), noise(2, width, seed=1)
    table = cpu.matrix(weight)
    program = cpu.record(lambda ops: ops.embed(table), Capacity(6, 1, 16))
    rows = program(Batch([130, -2, 0, 64, -1, 63], [Span(0, 6, [0], True)], ready))
    expected = [weight[130], ready[1], weight[0], weight[64], ready[0], weight[63]]
    assert torch.equal(rows, torch.stack(expected))


@pytest.mark.parametrize("rows", ROWS)
def test_linear_matches_over_odd_shapes(cpu, reference, rows):
    for inputs in WIDTHS:
        for outputs, biased in (1, False), (63, True), (64, False), (201, True):
            bias = noise(outputs, seed=2) if biased else None
            compare(
                cpu, reference, linear(noise(outputs, inputs, seed=1), bias), noise(rows, inputs)
            )


def test_a_row_of_a_product_does_not_depend_on_its_batch(cpu):
    build, inputs = linear(noise(150, 333, seed=1)), noise(200, 333) / 3
    whole = run(cpu, build, inputs)
    for rows in ROWS:
        assert torch.equal(run(cpu, build, inputs[-rows:]), whole[-rows:])


@pytest.mark.parametrize("width", WIDTHS)
def test_norms_match(cpu, reference, width):
    for output in range(3):
        compare(cpu, reference, norms(width, output), noise(19, width))


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("spread", [1, 100])
def test_gated_silu_matches(cpu, reference, width, spread):
    compare(
        cpu, reference, lambda _: lambda ops, x: ops.gated_silu(x), noise(19, 2 * width) * spread
    )


@pytest.mark.parametrize(
    ("wanted", "expected"), [((1, 0, 1), [2, 8]), ((0, 0, 0), []), ((3, 1, 2), [0, 1, 2, 3, 7, 8])]
)
def test_sampled_rows_are_the_last_of_each_span(cpu, reference, wanted, expected):
    inputs = noise(9, 5)
    spans = [
        Span(0, length, [0], samples) for length, samples in zip((3, 1, 5), wanted, strict=True)
    ]
    for backend in cpu, reference:
        rows = run(backend, lambda _: lambda ops, x: ops.sampled_rows(x), inputs, spans)
        assert torch.equal(rows, inputs[expected])


HEADS = [(1, 1, 2), (3, 1, 6), (4, 4, 24), (15, 5, 64), (7, 1, 80), (4, 2, 128), (2, 1, 256)]


@pytest.mark.parametrize("heads", HEADS)
def test_rope_matches(cpu, reference, heads):
    case = Attention(*heads, lengths=[1, 37])
    expected = case.run(reference, [1, 37], attend=False)
    assert_close(case.run(cpu, [1, 11], attend=False), expected, EXACT)


@pytest.mark.parametrize("heads", HEADS)
def test_attention_matches_for_ragged_chunks_over_scattered_blocks(cpu, reference, heads):
    case = Attention(*heads, lengths=[1, 17, 129, 301])
    assert_close(case.run(cpu, [1, 1, 128, 53]), case.run(reference, [301] * 4), 2 * BFLOAT16)


def test_attention_does_not_depend_on_chunks(cpu):
    case = Attention(6, 2, 24, lengths=[140, 270])
    whole = case.run(cpu, [270, 270])
    for chunks in [1, 7], [16, 129], [33, 2]:
        assert torch.equal(case.run(cpu, chunks), whole)


@pytest.mark.parametrize("chunks", [[1] * 5, [1, 9, 2, 1, 40]])
def test_attention_is_the_same_when_sequences_share_blocks(cpu, chunks):
    case = Attention(6, 2, 24, lengths=[290, 300, 140, 270, 257])
    tables = [list(table) for table in case.tables]
    for index, shared in (1, 17), (2, 8), (3, 9), (4, 16):
        case.inputs[index][: 16 * shared] = case.inputs[0][: 16 * shared]
        tables[index][:shared] = tables[0][:shared]
    apart = case.run(cpu, chunks)
    case.tables = tables
    assert torch.equal(case.run(cpu, chunks), apart)


def test_attention_follows_scores_that_keep_growing(cpu, reference):
    case = Attention(1, 1, 16, lengths=[600])
    case.rotations = torch.cat([torch.ones(600, 8), torch.zeros(600, 8)], dim=-1)
    case.inputs[0][:, :16] = 1
    case.inputs[0][:, 16:32] = (torch.arange(600) // 50)[:, None] * 3
    assert_close(case.run(cpu, [250]), case.run(reference, [600]), 2 * BFLOAT16)


def test_what_a_failed_sequence_left_in_its_blocks_does_not_reach_the_next(cpu):
    case = Attention(4, 2, 16, lengths=[21])
    spoiled = Attention(4, 2, 16, lengths=[32])
    spoiled.inputs[0][:] = torch.nan
    cache = cpu.cache(case.shape, 2)
    assert spoiled.run(cpu, [32], cache=cache).isnan().all()
    assert torch.equal(case.run(cpu, [5], cache=cache), case.run(cpu, [5]))


@pytest.mark.parametrize(
    ("batch", "complaint"),
    [
        (Batch([9], [Span(0, 1, [0], True)]), "token id"),
        (Batch([-1], [Span(0, 1, [0], True)]), "token id"),
        (Batch([0], [Span(0, 1, [2], True)]), "block is out of range"),
        (Batch([0], [Span(16, 1, [0], True)]), "outgrown"),
        (Batch([0], [Span(32, 1, [0, 1, 1], True)]), "positions"),
        (Batch([0, 0], [Span(0, 1, [0], True)]), "do not cover"),
        (Batch([0], [Span(0, 1, [0], 2)]), "rows that it lacks"),
        (Batch([0, 0], [Span(0, 2, [0], 2)]), "more rows sample"),
        (Batch([0] * 5, [Span(0, 5, [0], True)]), "larger"),
    ],
)
def test_a_batch_that_would_leave_its_memory_is_refused(cpu, batch, complaint):
    table, cache = cpu.matrix(noise(9, 6)), cpu.cache(CacheShape(1, 2), 2)
    rotations = cpu.constant(noise(32, 2))
    program = cpu.record(
        lambda ops: ops.rope_and_store(ops.embed(table), rotations, cache), Capacity(4, 1, 32)
    )
    with pytest.raises(ValueError, match=complaint):
        program(batch)


@pytest.mark.parametrize("bits", [None, 8, 4])
@pytest.mark.parametrize("rows", [1, 200])
def test_experts_and_adapters_match(cpu, reference, rows, bits):
    assert_routes_match(cpu, reference, rows, bits, 0.03)  # activations are rounded


@pytest.mark.parametrize("window", [1, 20, 128, 170])
def test_a_window_matches_and_does_not_depend_on_the_chunks(cpu, reference, window):
    case = Attention(6, 2, 16, lengths=[400, 3, 131])
    ours = case.run(cpu, [400, 3, 131], window=window)
    assert_close(ours, case.run(reference, [400, 3, 131], window=window), 0.03)
    assert ours.equal(case.run(cpu, [37, 1, 129], window=window))
