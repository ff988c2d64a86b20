"""Batch invariance: on the cpu backend, no other request changes one bit of a reply's logprobs."""

import random
from functools import partial

import pytest

from tercet_engine import open_engine
from tercet_kernels.cpu.loading import cpu_variants
from tests.helpers import complete, together
from tests.loops import LOOPS, use_loop
from tests.support.tiny_model import write_tiny_model


def make_requests(count, max_tokens, preamble=40):
    pick = random.Random(0)
    shared = pick.choices(range(3, 300), k=preamble)
    styles = [
        {"temperature": 0},
        {"seed": 1, "temperature": 0.9, "top_k": 40, "top_p": 0.95},
        {"seed": 2, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "min_p": 0.01},
    ]
    common = {"max_tokens": max_tokens, "ignore_eos": True, "logprobs": 1}
    return [
        (shared + pick.choices(range(3, 300), k=1 + 7 * index), styles[index % 3] | common)
        for index in range(count)
    ]


async def check_invariance(model, backend, requests, small_cache, **options):
    def calls(engine):
        assert engine.backend == backend
        return [partial(complete, engine, prompt, **sampling) for prompt, sampling in requests]

    def outcomes(replies):
        return [(reply.token_ids, reply.logprobs) for reply in replies]

    async with open_engine(model, backend=backend, **options) as engine:
        alone = [await call() for call in calls(engine)]
        assert alone[0].usage.cached_tokens == 0
        cached = [await call() for call in calls(engine)]
        assert all(reply.usage.cached_tokens >= 32 for reply in cached)
        assert outcomes(cached) == outcomes(alone)

    async with open_engine(model, backend=backend, **options, threads=3) as engine:
        assert outcomes(await together(*calls(engine))) == outcomes(alone)

    squeezed = {"kv_cache_tokens": small_cache, "step_tokens": 13, "threads": 1}
    async with open_engine(model, backend=backend, **options, **squeezed) as engine:
        assert outcomes(await together(*calls(engine))) == outcomes(alone)
        assert engine.statistics().preemptions > 0


@pytest.mark.slow
@pytest.mark.parametrize("backend", cpu_variants() or ["cpu"])
async def test_a_reply_is_the_same_alone_in_a_crowd_preempted_and_from_the_cache(tiny, backend):
    await check_invariance(tiny, backend, make_requests(20, max_tokens=150), small_cache=640)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
async def test_so_is_a_quantized_models_reply(tiny, quantize):
    requests = make_requests(9, max_tokens=100)
    await check_invariance(tiny, cpu_variants()[0], requests, small_cache=320, quantize=quantize)


async def test_so_is_a_reply_from_an_int8_cache(tiny):
    requests = make_requests(9, max_tokens=100)
    await check_invariance(tiny, cpu_variants()[0], requests, 320, kv_cache_dtype="int8")


async def test_so_is_a_real_models_reply(smol):
    await check_invariance(smol, cpu_variants()[0], make_requests(3, 48), small_cache=144)


async def replies_under_each_loop(model, requests, **options):
    found = []
    for name in LOOPS:
        with pytest.MonkeyPatch.context() as monkeypatch:
            use_loop(name, monkeypatch)
            async with open_engine(model, **options) as engine:
                replies = await together(*(partial(complete, engine, p, **s) for p, s in requests))
                assert engine.statistics().blocks_held == 0
        found.append([(reply.token_ids, reply.logprobs, reply.end) for reply in replies])
    assert found == [found[0]] * len(LOOPS)
    return found[0]


@pytest.mark.parametrize("options", [{}, {"kv_cache_tokens": 400, "step_tokens": 37}], ids=str)
async def test_overlap_and_padding_do_not_change_a_reply(tiny, steps, options):
    # Each has a stop, so that some end while their next step is in flight.
    stops = {"stop_token_ids": list(range(100, 106)), "min_tokens": 5}
    requests = [(prompt, sampling | stops) for prompt, sampling in make_requests(21, 90)]
    replies = await replies_under_each_loop(tiny, requests, **options)
    assert {end for _, _, (end, _) in replies} == {"stop", "length"}
    assert any(chunk.has_placeholder for plan in steps.plans for chunk in plan)


@pytest.mark.parametrize("context", [63, 64, 65])
async def test_every_sequence_may_run_into_the_last_block_of_its_table(tiny, context):
    requests = [([5 + n] * 30, {"seed": n, "ignore_eos": True}) for n in range(5)]
    replies = await replies_under_each_loop(tiny, requests, max_context=context, max_running=5)
    assert {(len(ids), end) for ids, _, end in replies} == {(context - 30, ("length", "context"))}


@pytest.mark.slow
async def test_a_reply_reaches_the_end_of_a_64k_context(tmp_path):
    narrow = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = write_tiny_model(tmp_path, max_position_embeddings=2**16, **narrow)
    prompt = random.Random(0).choices(range(3, 300), k=2**16 - 40)
    sampling = {"seed": 1, "ignore_eos": True, "logprobs": 1}
    requests = [(prompt, sampling), (prompt[:9], sampling | {"max_tokens": 99})]
    [(token_ids, _, end), _] = await replies_under_each_loop(model, requests, step_tokens=1024)
    assert (len(token_ids), end) == (40, ("length", "context"))
