import math
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from tercet_engine import open_engine
from tests.helpers import complete, together

PROMPT = [(7 * i) % 300 + 3 for i in range(150)]


def scores(reply):
    return [(t.token_id, t.logprob, [o.token_id for o in t.likeliest]) for t in reply.logprobs[1:]]


async def test_a_prompts_logprobs_match_transformers(tiny):
    async with open_engine(tiny, dtype="float32", step_tokens=100) as engine:
        reply = await complete(engine, PROMPT, echo=True, logprobs=2, max_tokens=0)
        assert (reply.text, reply.token_ids) == (await engine.detokenize(PROMPT), [])
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    expected = model(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1).detach()
    assert math.isnan(reply.logprobs[0].logprob)
    assert (reply.end, reply.usage.completion_tokens) == (("length", None), 0)
    for (token, logprob, top), wanted, row in zip(scores(reply), PROMPT[1:], expected, strict=True):
        assert (token, top) == (wanted, row.topk(2).indices.tolist())
        assert logprob == pytest.approx(row[token].item(), abs=1e-3)


async def test_they_are_the_same_when_the_prefix_is_cached_and_come_in_slices(tiny, loop, steps):
    async with open_engine(tiny) as engine:
        ask = partial(complete, engine, PROMPT, logprobs=2, max_tokens=3, seed=1)
        fresh, plain = await ask(echo=True), await ask()
        assert plain.usage.cached_tokens == 144
        assert fresh.logprobs[len(PROMPT) :] == plain.logprobs
        assert fresh.text == await engine.detokenize(PROMPT) + plain.text
        for reply in await together(*[partial(ask, echo=True)] * 3):
            assert scores(reply) == scores(fresh)
    assert max(sum(chunk.logit_rows for chunk in plan) for plan in steps.plans) == 64
