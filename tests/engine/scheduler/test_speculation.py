"""Drafts change how many steps a reply takes, and nothing else."""

import random
from functools import partial

import pytest

from tercet_engine import Chat, open_engine
from tercet_engine.speculation.ngram import NgramDrafter
from tercet_engine.types.plan import Decode
from tests.engine.scheduler.fake_runner import make_request
from tests.helpers import complete, together

PASSAGE = (
    "The ferry leaves the north harbour at six, calls at both islands when the tide allows, "
    "and carries bicycles, sheep and the morning's post for no extra fare."
)


def drafter_for(prompt):
    drafter, request = NgramDrafter(), make_request(0, prompt, 1)

    def propose(output, most):
        decode = Decode(request, output, most)
        return drafter.propose([decode])[0] if drafter.can_draft(decode) else []

    return propose


def follow(drafter, output, tokens, most=7):
    """Add these tokens to the output. Returns how many were drafted on the way, and accepted."""
    made = right = at = 0
    while at < len(tokens):
        drafts = drafter(output, most)
        taken = next((i for i, d in enumerate(drafts) if tokens[at + i : at + i + 1] != [d]), None)
        taken = len(drafts) if taken is None else taken
        output += tokens[at : at + taken + 1]
        made, right, at = made + len(drafts), right + taken, at + taken + 1
    return made, right


def test_a_copy_is_drafted_and_found_again_after_each_edit():
    source = random.Random(0).choices(range(5000), k=400)
    edited = [9999 if index % 80 == 40 else token for index, token in enumerate(source)]
    made, right = follow(drafter_for(source), [], edited)
    assert right > 300
    assert made - right <= 6 * 7


def test_drafting_backs_off_where_matches_mislead_and_comes_back():
    pick = random.Random(0)
    source = pick.sample(range(10, 5000), 200)
    drafter = drafter_for([*source, *pick.choices(range(3), k=500)])
    follow(drafter, output := [], pick.choices(range(3), k=100))
    made, _ = follow(drafter, output, pick.choices(range(3), k=1000))
    assert made < 10
    _, right = follow(drafter, output, source)
    assert right > 150


def test_drafting_resumes_after_a_time_in_a_full_batch():
    drafter = drafter_for(range(1000))
    assert drafter([*range(2000, 2100), *range(500, 510)], 7) == [510, 511]


def outcomes(replies):
    return [(reply.text, reply.token_ids, reply.logprobs, reply.end) for reply in replies]


@pytest.mark.parametrize(
    "options", [{}, {"kv_cache_tokens": 208, "step_tokens": 7}, {"max_running": 1}], ids=str
)
async def test_replies_are_the_same_with_and_without(tiny, loop, options):
    # A strong bias leaves few tokens, so that matches are many, and some are wrong.
    few = {"logit_bias": {40: 30, 41: 27, 42: 25}, "logprobs": 2, "max_tokens": 150}
    requests = [
        {"temperature": 0, "ignore_eos": True, "logprobs": 1, "max_tokens": 149},
        {"seed": 1, **few},
        {"seed": 2, "frequency_penalty": 0.1, "repetition_penalty": 1.1, "top_k": 2, **few},
        {"seed": 3, "stop_token_ids": [42], "min_tokens": 60, **few},
    ]
    found = {}
    for speculate in "off", "ngram":
        async with open_engine(tiny, speculate=speculate, **options) as engine:
            calls = [partial(complete, engine, [7, 8, 9 + n], **s) for n, s in enumerate(requests)]
            found[speculate] = outcomes([*await together(*calls), await calls[1]()])
            statistics = engine.statistics()
    assert found["ngram"] == found["off"]
    assert statistics.drafted_tokens > statistics.accepted_tokens > 20
    assert statistics.blocks_held == 0


async def test_a_real_model_copies_in_far_fewer_steps(smol):
    chat = Chat([{"role": "user", "content": f"Repeat this exactly: {PASSAGE}"}])
    found, steps = {}, {}
    for speculate in "off", "ngram":
        async with open_engine(smol, speculate=speculate) as engine:
            reply = await complete(engine, chat, temperature=0, logprobs=0, stop="morning")
            found[speculate], steps[speculate] = outcomes([reply]), engine.statistics().steps
    assert found["ngram"] == found["off"]
    assert steps["ngram"] < steps["off"] / 2
