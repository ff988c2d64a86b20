"""On the cpu back end, nothing that else runs changes a reply, down to its logprobs' last bit."""

import random
from functools import partial

import pytest

from tercet_engine import open_engine
from tercet_kernels.cpu.loading import cpu_variants
from tests.helpers import complete, together


def make_requests(count, max_tokens):
    pick = random.Random(0)
    preamble = pick.choices(range(3, 300), k=40)
    styles = [
        {"temperature": 0},
        {"seed": 1, "temperature": 0.9, "top_k": 40, "top_p": 0.95},
        {"seed": 2, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "min_p": 0.01},
    ]
    common = {"max_tokens": max_tokens, "ignore_eos": True, "logprobs": 1}
    return [
        (preamble + pick.choices(range(3, 300), k=1 + 7 * index), styles[index % 3] | common)
        for index in range(count)
    ]


async def check_invariance(model, backend, requests, small_cache):
    def calls(engine):
        assert engine.backend == backend
        return [partial(complete, engine, prompt, **sampling) for prompt, sampling in requests]

    def outcomes(replies):
        return [(reply.token_ids, reply.logprobs) for reply in replies]

    async with open_engine(model, backend=backend) as engine:
        alone = [await call() for call in calls(engine)]
        assert alone[0].usage.cached_tokens == 0
        cached = [await call() for call in calls(engine)]
        assert all(reply.usage.cached_tokens >= 32 for reply in cached)
        assert outcomes(cached) == outcomes(alone)

    async with open_engine(model, backend=backend, threads=3) as engine:
        assert outcomes(await together(*calls(engine))) == outcomes(alone)

    squeezed = {"kv_cache_tokens": small_cache, "step_tokens": 13, "threads": 1}
    async with open_engine(model, backend=backend, **squeezed) as engine:
        assert outcomes(await together(*calls(engine))) == outcomes(alone)
        assert engine.statistics().preemptions > 0


@pytest.mark.parametrize("backend", cpu_variants() or ["cpu"])
async def test_a_reply_is_the_same_alone_in_a_crowd_preempted_and_from_the_cache(tiny, backend):
    await check_invariance(tiny, backend, make_requests(20, max_tokens=150), small_cache=640)


async def test_so_is_a_real_models_reply(smol):
    await check_invariance(smol, cpu_variants()[0], make_requests(3, 48), small_cache=144)
