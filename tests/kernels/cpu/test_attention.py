"""Attention on each cpu variant: against the reference, and bit for bit against itself."""

import pytest
import torch

from tests.kernels.cases import EXACT, Attention, assert_close, cache_of
from tests.kernels.sequences import kv, latent, sparse

BFLOAT16 = 1e-2  # where keys, values or a product's operands are rounded on the way
HEADS = [
    (1, 1, 2),
    (3, 1, 6),
    (4, 4, 24),
    (15, 5, 64),
    (7, 1, 80),
    (4, 2, 128),
    (2, 1, 256),
    (2, 1, 512),
]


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
    case.frequencies = torch.zeros(8)
    case.inputs[0][:, :16] = 1
    case.inputs[0][:, 16:32] = (torch.arange(600) // 50)[:, None] * 3
    assert_close(case.run(cpu, [250]), case.run(reference, [600]), 2 * BFLOAT16)


def test_what_a_failed_sequence_left_in_its_blocks_does_not_reach_the_next(cpu):
    case = Attention(4, 2, 16, lengths=[21])
    spoiled = Attention(4, 2, 16, lengths=[32])
    spoiled.inputs[0][:] = torch.nan
    cache = cache_of(cpu, case.spec, 2)
    assert spoiled.run(cpu, [32], cache=cache).isnan().all()
    assert torch.equal(case.run(cpu, [5], cache=cache), case.run(cpu, [5]))


@pytest.mark.parametrize("window", [1, 20, 128, 170])
def test_a_window_matches_and_does_not_depend_on_the_chunks(cpu, reference, window):
    case = Attention(6, 2, 16, lengths=[400, 3, 131])
    ours = case.run(cpu, [400, 3, 131], window=window)
    assert_close(ours, case.run(reference, [400, 3, 131], window=window), 0.03)
    assert ours.equal(case.run(cpu, [37, 1, 129], window=window))


CASES = {
    "full": lambda: kv(6, 2, 24, [1, 17, 270]),
    "one KV head": lambda: kv(4, 1, 64, [141]),
    "window of 1": lambda: kv(2, 1, 6, [40], window=1),
    "window of 20": lambda: kv(3, 1, 16, [300, 3, 131], window=20),
    "window and sinks": lambda: kv(8, 2, 16, [400, 131], window=170, sinks=True),
    "latent": lambda: latent(5, 38, 22, [1, 17, 270]),
    "latent that is all value": lambda: latent(1, 16, 16, [140]),
    "latent of DeepSeek": lambda: latent(20, 576, 512, [133]),
    "sparse": lambda: sparse(4, 5, [600, 3, 30]),
    "sparse across blocks": lambda: sparse(7, 9, [300]),
    "sparse with groups of many blocks": lambda: sparse(40, 2, [300]),
}


@pytest.mark.parametrize("name", CASES)
def test_each_kind_matches_whatever_the_chunks_threads_and_old_bits(cpu, alone, reference, name):
    case = CASES[name]()
    whole = case.run(alone, [600], fill=0)
    assert_close(whole, case.run(reference, [600]), 2 * BFLOAT16)
    assert torch.equal(case.run(cpu, [1, 37, 1, 2, 5, 64]), whole)


@pytest.mark.parametrize("window", [None, 20])
def test_an_image_sees_all_of_itself(cpu, reference, window):
    case = kv(4, 2, 16, [300, 150], window=window, bidirectional=True)
    causal = case.run(cpu, [300])
    case.images = [range(3, 10), range(101, 140)]
    whole = case.run(cpu, [300])
    assert_close(whole, case.run(reference, [300]), 2 * BFLOAT16)
    assert torch.equal(case.run(cpu, [11, 130]), whole)
    assert (whole != causal).any(1)[:300].nonzero().flatten().tolist() == [
        *range(3, 9),
        *range(101, 139),
    ]


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: kv(4, 2, 16, [150, 9], window=40, **options),
        lambda **options: sparse(4, 5, [150, 9], **options),
    ],
    ids=["window", "sparse"],
)
def test_queries_may_be_only_the_sampled_rows(cpu, reference, make):
    ours = make(sampled=True).run(cpu, [100], samples=[0, 3, 3])
    assert_close(ours, make(sampled=True).run(reference, [100], samples=[0, 3, 3]), 2 * BFLOAT16)
    assert torch.equal(ours, make().run(cpu, [150])[[147, 148, 149, 156, 157, 158]])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("make", "column", "end"),
    [(lambda: kv(2, 1, 16, [60], window=20), -1, 41), (lambda: latent(2, 18, 16, [60]), -5, 60)],
    ids=["window", "latent"],
)
def test_a_bad_value_reaches_only_the_rows_that_attend_to_it(cpu, make, column, end, poison):
    case = make()
    case.inputs[0][21, column] = poison
    spoiled = ~case.run(cpu, [60]).isfinite().all(1)
    assert spoiled.nonzero().flatten().tolist() == list(range(21, end))
