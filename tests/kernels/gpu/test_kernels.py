"""Each Triton kernel against the reference in float32."""

import math

import pytest
import torch

from tercet_kernels.caches import BLOCK_SIZE, KVSpec
from tercet_kernels.gpu import transfers
from tercet_kernels.interface import Batch, Capacity, PendingTokens, SamplingRow, Span
from tercet_kernels.quantizer import quantize
from tests.kernels.cases import (
    Attention,
    assert_close,
    assert_picks_match,
    assert_routes_match,
    cache_of,
    compare,
    linear,
    noise,
    norms,
    rope_table,
    run,
    table_rows,
)

# The interpreter is NumPy, which warns of arithmetic on rows of padding and on masked lanes.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def triton(triton):
    triton.graphs = False  # each case would capture its own; `test_engine.py` covers them
    return triton


@pytest.fixture
def tolerance(dtype):
    return {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}[dtype]


def test_embed_takes_table_rows_ready_embeddings_and_carried_tokens(triton):
    weight, ready = noise(131, 17), noise(2, 17, seed=1)
    table = triton.matrix(weight)
    program = triton.record(lambda ops: ops.embed(table), Capacity(40, 2, 16))
    samples = triton.sample(torch.eye(131, device=triton.device)[[7, 99]], [SamplingRow()] * 2)
    pending = PendingTokens(samples, {2: 1, 4: 0})
    rows = program(Batch([130, -2, 0, -1, 0], [Span(0, 5, [[0]], True)], ready, pending))
    expected = torch.stack([weight[130], ready[1], weight[99], ready[0], weight[7]])
    assert torch.equal(rows[:5].cpu(), expected.to(triton.dtype))


@pytest.mark.parametrize("width", [1, 17, 1030])
def test_norms_and_the_gated_activation_match(triton, reference, tolerance, width):
    for output in range(3):
        compare(triton, reference, norms(width, output), noise(3, width), tolerance)
    for spread in 1, 30:
        inputs = noise(3, 2 * width) * 2 ** round(math.log2(spread))
        compare(triton, reference, lambda _: lambda ops, x: ops.gated(x, "silu"), inputs, tolerance)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 1), (19, 301, 45), (133, 96, 70)])
def test_quantized_weights_match(triton, reference, tolerance, bits, rows, inputs, outputs):
    weight = quantize(noise(outputs, inputs, seed=1), bits, reference.device)
    bias = noise(outputs, seed=2) if rows == 19 else None
    compare(triton, reference, linear(weight, bias), noise(rows, inputs), tolerance)
    assert torch.equal(table_rows(triton, weight, range(outputs)), weight.values(triton.dtype))


def test_sampled_rows_are_the_last_of_each_span(triton):
    spans = [Span(0, 3, [[0]], 1), Span(0, 1, [[0]], 0), Span(0, 5, [[0]], 3)]
    rows = run(triton, lambda _: lambda ops, x: ops.sampled_rows(x), noise(9, 5), spans)
    assert torch.equal(rows[:4], noise(9, 5)[[2, 6, 7, 8]].to(triton.dtype).float())


HEADS = [(3, 1, 6), (6, 2, 64), (7, 1, 80), (2, 2, 128), (2, 1, 256)]


@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_rope_matches(triton, reference, tolerance, heads):
    case = Attention(*heads, lengths=[1, 19])
    expected = case.run(reference, [1, 19], attend=False)
    assert_close(case.run(triton, [1, 11], attend=False), expected, tolerance)


def prefilled(backend, case, prefixes, window):
    """One mixed step over what follows each sequence's cached prefix. Unused slots hold NaN."""
    cache = cache_of(backend, case.spec, len(case.blocks))
    data = (cache if backend.name == "triton" else cache.data).fill_(torch.nan)
    rope = rope_table(backend, case.frequencies)
    kv_width = 2 * case.spec.kv_heads * case.spec.head_dim
    for rows, table, prefix in zip(case.inputs, case.tables, prefixes, strict=True):
        # Written directly, as the interpreter takes long over each row.
        stored = rows[:prefix, -kv_width:].unflatten(1, (2, -1, case.spec.head_dim)).to(data)
        positions = torch.arange(prefix)
        blocks, slots = torch.tensor(table)[positions // BLOCK_SIZE], positions % BLOCK_SIZE
        if backend.name == "triton":
            data[blocks + 1, :, :, slots] = stored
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
    triton.hardware = triton.hardware._replace(sm_count=sm_count)
    lengths = [700, 1, 64]  # in a bucket of four, so there is a span of padding
    case, prefixes = Attention(20, 1, 16, lengths=lengths), [length - 1 for length in lengths]
    expected = prefilled(reference, case, prefixes, window)
    assert_close(prefilled(triton, case, prefixes, window), expected, tolerance)


@pytest.mark.parametrize("dtype", ["float16"], scope="session")
def test_attention_matches_at_the_end_of_a_64k_context(triton, reference, tolerance):
    case = Attention(2, 1, 16, lengths=[2**16])
    case.inputs[0][-2:, :32] *= 4  # sharp, or the mean of so many values would be near 0
    # A decode over all of it, and a chunk with a window, as the interpreter is slow.
    for prefix, window in (2**16 - 1, None), (2**16 - 2, 500):
        expected = prefilled(reference, case, [prefix], window)
        assert expected.abs().max() > 0.5
        assert_close(prefilled(triton, case, [prefix], window), expected, 2 * tolerance)


@pytest.mark.parametrize("dtype", ["float16"], scope="session")
def test_blocks_past_two_billion_elements_are_reached(triton, reference, tolerance):
    case = Attention(2, 1, 256, lengths=[3, 20])
    expected = case.run(reference, [3, 20])
    first = 2**31 // (2 * BLOCK_SIZE * 256) + 5
    case.tables = [[first + block for block in table] for table in case.tables]
    cache = cache_of(triton, KVSpec(1, 256), first + len(case.blocks))  # mostly never touched
    assert_close(case.run(triton, [1, 19], cache=cache), expected, tolerance)
    assert cache[first + 1 :, :, :, 0].abs().amax(-1).min() > 0


def test_a_span_that_outgrows_its_table_never_reaches_the_device(triton):
    table = triton.matrix(noise(2, 2))
    program = triton.record(lambda ops: ops.embed(table), Capacity(4, 1, 32))
    for span in Span(16, 1, [[0]], True), Span(32, 1, [[0, 1, 2]], True):
        with pytest.raises(ValueError, match="outgrown"):
            program(Batch([0], [span]))


@pytest.mark.parametrize("dtype", ["float32"], scope="session")
class TestSampling:
    @pytest.mark.parametrize(("rows", "vocabulary"), [(4, 1), (30, 15), (30, 1001), (12, 9001)])
    def test_picks_match(self, triton, reference, rows, vocabulary):
        assert_picks_match(triton, reference, rows, vocabulary)

    def test_the_ends_of_the_range_pick_the_first_and_last_tokens_that_were_kept(self, triton):
        logits = torch.full((9000,), -3.0)
        logits[[10, 4500, 8800]] = torch.tensor([1.0, 2, 1])
        draws = [SamplingRow(uniform, temperature=1, top_k=2) for uniform in (0, 0.5, 1 - 2**-52)]
        samples = triton.sample(logits.repeat(3, 1).to(triton.device), draws).wait()
        assert [sample.token_id for sample in samples] == [10, 4500, 8800]  # ties at the cut stay

    def test_penalties_count_repeats_rightly(self, triton):
        logits = torch.tensor([[9.0, 5.5, 1.0]] * 4, device=triton.device)
        draws = [
            SamplingRow(repetition_penalty=1.5, prompt=(0, 0), output=[0, 0]),  # once: 6
            SamplingRow(presence_penalty=2, output=[0, 0]),  # once: 7
            SamplingRow(frequency_penalty=2, output=[0, 0]),  # twice: 5
            SamplingRow(bias={0: -math.inf, 2: 5}),
        ]
        assert [sample.token_id for sample in triton.sample(logits, draws).wait()] == [0, 0, 1, 2]

    @pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
    def test_only_the_row_that_is_not_finite_fails(self, triton, poison):
        logits = torch.tensor([[0.0, 90, 0]] * 3, device=triton.device)
        logits[1, 2] = poison
        samples = triton.sample(
            logits, [SamplingRow(0.5, temperature=1, top_p=0.5, logprobs=1)] * 3
        )
        assert [sample and sample.token_id for sample in samples.wait()] == [1, None, 1]
        assert samples.token_ids.tolist() == [1, 0, 1]

    def test_waiting_for_no_draws_still_waits_for_the_step(self, triton, monkeypatch):
        waits = []
        wait = transfers._Slot.wait
        samples = triton.sample(torch.zeros(1, 3, device=triton.device), [])
        monkeypatch.setattr(transfers._Slot, "wait", lambda slot: waits.append(wait(slot)))
        assert (samples.wait(), len(waits)) == ([], 1)


@pytest.mark.parametrize(("rows", "bits"), [(40, None), (3, 4)])
def test_experts_and_adapters_match(triton, reference, tolerance, rows, bits):
    assert_routes_match(triton, reference, rows, bits, 2 * tolerance)
