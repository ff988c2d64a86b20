"""Attention of every kind and recurrent state, against the reference in float32."""

import pytest
import torch

from tercet_kernels.caches import BLOCK_SIZE, KVSpec, StateSpec
from tercet_kernels.gpu import attention
from tercet_kernels.interface import (
    Span,
)
from tercet_kernels.reference.operations import EagerOperations
from tests.kernels.cases import (
    Attention,
    assert_close,
    cache_of,
    noise,
    rope_table,
    run,
)
from tests.kernels.sequences import convolution, delta_rule, kv, latent, sparse

HEADS = [(3, 1, 6), (6, 2, 64), (7, 1, 80), (2, 2, 128), (2, 1, 256), (2, 1, 512)]


@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_rope_matches(triton, reference, tolerance, heads):
    case = Attention(*heads, lengths=[1, 19])
    expected = case.run(reference, [1, 19], attend=False)
    assert_close(case.run(triton, [1, 11], attend=False), expected, tolerance)


def prefilled(backend, case, prefixes, window):
    """One mixed step over what follows each sequence's cached prefix. Unused slots hold NaN."""
    cache = cache_of(backend, case.spec, len(case.blocks))
    data = cache.data.fill_(torch.nan)
    rope = rope_table(backend, case.frequencies)
    kv_width = 2 * case.spec.kv_heads * case.spec.head_dim
    for rows, table, prefix in zip(case.inputs, case.tables, prefixes, strict=True):
        # Written directly, as the interpreter takes long over each row.
        stored = rows[:prefix, -kv_width:].unflatten(1, (2, -1, case.spec.head_dim)).to(data)
        positions = torch.arange(prefix)
        blocks, slots = torch.tensor(table)[positions // BLOCK_SIZE], positions % BLOCK_SIZE
        if backend.name == "triton":
            data[blocks, :, :, slots] = stored
        else:
            data[blocks, slots] = stored

    def forward(ops, x):
        queries = ops.rope_and_store(x, ops.rotations(rope), cache)
        return ops.attention(queries, cache, case.spec.head_dim**-0.5, window)

    rests = [rows[prefix:] for rows, prefix in zip(case.inputs, prefixes, strict=True)]
    spans = [
        Span(prefix, len(rest), [table], True)
        for prefix, rest, table in zip(prefixes, rests, case.tables, strict=True)
    ]
    return run(backend, lambda _: forward, torch.cat(rests), spans)


@pytest.mark.half
@pytest.mark.parametrize("window", [None, 20, 170])
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_attention_matches_for_a_ragged_mix(triton, reference, tolerance, heads, window):
    case, prefixes = Attention(*heads, lengths=[1, 301, 130, 3, 66]), [0, 256, 129, 0, 63]
    expected = prefilled(reference, case, prefixes, window)
    assert_close(prefilled(triton, case, prefixes, window), expected, tolerance)


def test_attention_reads_what_earlier_steps_stored(triton, reference, tolerance):
    case = Attention(4, 2, 16, lengths=[3, 70])
    assert_close(case.run(triton, [1, 33]), case.run(reference, [70, 70]), tolerance)


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("sm_count", [0, 3, 99], ids=["whole", "a few splits", "most splits"])
def test_decodes_match_however_their_keys_are_split(triton, reference, tolerance, sm_count, window):
    triton.target = triton.target._replace(sm_count=sm_count)
    lengths = [700, 1, 64]  # in a bucket of four, so there is a span of padding
    case, prefixes = Attention(20, 1, 16, lengths=lengths), [length - 1 for length in lengths]
    expected = prefilled(reference, case, prefixes, window)
    assert_close(prefilled(triton, case, prefixes, window), expected, tolerance)


@pytest.mark.parametrize("dtype", ["float16"])
def test_attention_matches_at_the_end_of_a_64k_context(triton, reference, tolerance):
    case = Attention(2, 1, 16, lengths=[2**16])
    case.inputs[0][-2:, :32] *= 4  # sharp, or the mean of so many values would be near 0
    # A decode over all of it, and a chunk with a window, as the interpreter is slow.
    for prefix, window in (2**16 - 1, None), (2**16 - 2, 500):
        expected = prefilled(reference, case, [prefix], window)
        assert expected.abs().max() > 0.5
        assert_close(prefilled(triton, case, [prefix], window), expected, 2 * tolerance)


@pytest.mark.parametrize("dtype", ["float16"])
def test_blocks_past_two_billion_elements_are_reached(triton, reference, tolerance):
    case = Attention(2, 1, 256, lengths=[3, 20])
    expected = case.run(reference, [3, 20])
    first = 2**31 // (2 * BLOCK_SIZE * 256) + 5
    case.tables = [[first + block for block in table] for table in case.tables]
    cache = cache_of(triton, KVSpec(1, 256), first + len(case.blocks))  # mostly never touched
    assert_close(case.run(triton, [1, 19], cache=cache), expected, tolerance)
    assert cache.data[first:, :, :, 0].abs().amax(-1).min() > 0


@pytest.mark.parametrize("dtype", ["float16"])
def test_one_long_sequence_in_a_crowd_is_still_split(triton, reference, tolerance, monkeypatch):
    triton.target, plans, plan = triton.target._replace(sm_count=4), [], attention.Attention._plan
    monkeypatch.setattr(
        attention.Attention, "_plan", lambda *a: plans.append(plan(*a)) or plans[-1]
    )
    lengths = [8000] + [3] * 39
    case, prefixes = Attention(2, 1, 16, lengths=lengths), [length - 1 for length in lengths]
    expected = prefilled(reference, case, prefixes, None)
    assert_close(prefilled(triton, case, prefixes, None), expected, tolerance)
    assert plans[0].firsts.diff().tolist() == [7] + [1] * 39


KINDS = {
    "window and sinks": lambda: kv(8, 2, 16, [60, 3], window=20, sinks=True),
    "latent": lambda: latent(5, 38, 22, [1, 40]),
    "latent of DeepSeek": lambda: latent(20, 576, 512, [9]),
    "sparse": lambda: sparse(4, 5, [60, 3]),
    "sparse across blocks": lambda: sparse(7, 2, [50]),
    "convolution": lambda: convolution(noise(4, 600)),
    "dilated convolution": lambda: convolution(noise(3, 19), dilation=3, biased=True),
    "convolution of one tap": lambda: convolution(noise(1, 3), biased=True, others=[]),
    "delta rule": lambda: delta_rule(1, 2, 128, 16),
    "odd delta rule": lambda: delta_rule(2, 4, 7, 19, others=[]),
}


@pytest.mark.half
@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_cache_matches_across_steps(triton, reference, tolerance, name):
    case = KINDS[name]()
    drafts = 2 if isinstance(case.specs[-1], StateSpec) else 0
    assert_close(case.run(triton, [37, 1, 30], drafts=drafts), case.run(reference, [99]), tolerance)


@pytest.mark.half
def test_an_image_sees_all_of_itself(triton, reference, tolerance):
    case = kv(4, 2, 16, [90], window=20, bidirectional=True)
    case.images = [range(3, 10), range(50, 85)]
    assert_close(case.run(triton, [11, 99]), case.run(reference, [99]), tolerance)


@pytest.mark.half
@pytest.mark.parametrize(
    "case",
    [kv(4, 2, 16, [50, 9], window=20, sampled=True), sparse(4, 5, [50, 9], sampled=True)],
    ids=["window", "sparse"],
)
def test_queries_may_be_only_the_sampled_rows(triton, reference, tolerance, case):
    ours, theirs = (case.run(each, [40], samples=[0, 3, 3]) for each in (triton, reference))
    assert_close(ours, theirs, tolerance)


@pytest.mark.half
@pytest.mark.parametrize("window", [None, 1500])
def test_exact_attention_is_the_same_in_a_prefill_and_in_a_decode(
    exact, reference, tolerance, window
):
    case = Attention(2, 1, 16, lengths=[2600, 9])
    case.frequencies = torch.zeros(8)  # so that a key is the same whether it is stored or written
    chunk = prefilled(exact, case, [2530, 0], window)
    assert_close(chunk, prefilled(reference, case, [2530, 0], window), tolerance)
    for length in 2600, 2560:  # the second ends with a split, which its tile went past
        case.inputs[0] = case.inputs[0][:length]
        assert torch.equal(prefilled(exact, case, [length - 1, 8], window)[0], chunk[length - 2531])


@pytest.mark.half
@pytest.mark.parametrize("make", [lambda: kv(4, 2, 32, [40]), lambda: latent(5, 48, 32, [40])])
def test_an_fp8_cache_is_half_the_size_and_only_rounds(
    triton, reference, tolerance, make, monkeypatch
):
    case, store = make(), EagerOperations.store
    whole = triton.cache_layout(case.specs).block_bytes
    triton.fp8_kv = True
    assert triton.cache_layout(case.specs).block_bytes == whole / 2
    case.inputs[0][0, -17:-15] = torch.tensor([3e-3, 1000])  # subnormal, and too large

    def rounding(ops, keys, cache):
        store(ops, keys.clamp(-448, 448).to(torch.float8_e4m3fn).float(), cache)

    monkeypatch.setattr(EagerOperations, "store", rounding)
    assert_close(case.run(triton, [38, 1]), case.run(reference, [40]), 2 * tolerance)
