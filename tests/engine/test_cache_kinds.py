"""Models with windows, latents and recurrent state keep the promises of a plain one."""

import logging
import random
from functools import cache, partial

import psutil
import pytest

from tercet_engine import Chat, Sampling, open_engine
from tercet_kernels.cpu.loading import cpu_variants
from tests.engine.distributed.workers import groups
from tests.engine.models.families import write_family
from tests.engine.test_invariance import check_invariance, make_requests
from tests.helpers import complete, together

pytestmark = pytest.mark.slow

STATE = ["qwen3_5_moe_text", "qwen4_moe_text", "lfm2", "nemotron_h"]
KINDS = [*STATE, "gemma4_text", "gpt_oss", "deepseek_v3"]
# Like Qwen's, it opens a thought for the reply, and drops the thoughts of earlier turns.
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n\n"
)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    def write(family):
        return write_family(tmp_path_factory.mktemp("kinds"), family, max_position_embeddings=4096)

    return cache(write)


def random_tokens(seed, count):
    return random.Random(seed).choices(range(3, 300), k=count)


def outcomes(replies):
    return [(reply.token_ids, reply.logprobs) for reply in replies]


@pytest.mark.parametrize("family", KINDS)
async def test_each_kind_of_cache_gives_one_reply_cold_cached_crowded_and_preempted(
    folder_of, family
):
    requests = make_requests(12, max_tokens=100, preamble=64)
    await check_invariance(folder_of(family), cpu_variants()[0], requests, small_cache=256)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text"])
async def test_overlapped_steps_do_not_change_a_reply(folder_of, family, steps):
    found, requests = [], make_requests(9, 60)
    for overlap in False, True:
        async with open_engine(folder_of(family), overlap=overlap, step_tokens=37) as engine:
            replies = await together(*(partial(complete, engine, p, **s) for p, s in requests))
        found.append(outcomes(replies))
    assert found[1] == found[0]
    assert any(chunk.has_placeholder for plan in steps.plans for chunk in plan)


@pytest.mark.parametrize("family", KINDS)
async def test_drafts_do_not_change_a_reply_whether_accepted_or_rejected(folder_of, family):
    # With so few tokens to choose from, a reply often repeats itself for a while.
    few = {"logit_bias": {7: 30, 8: 30}, "max_tokens": 150, "ignore_eos": True, "logprobs": 1}
    found = []
    for speculate in "off", "ngram":
        async with open_engine(folder_of(family), speculate=speculate) as engine:
            asked = [partial(complete, engine, [7, 8] * 9, seed=seed, **few) for seed in (1, 2)]
            found.append(outcomes(await together(*asked)))
            statistics = engine.statistics()
    assert found[1] == found[0]
    assert 0 < statistics.accepted_tokens < statistics.drafted_tokens


@pytest.mark.parametrize("family", KINDS)
async def test_a_next_turn_recomputes_little_of_what_was_seen(folder_of, family):
    async with open_engine(folder_of(family)) as engine:
        history = []
        for turn in range(3):
            seen, history = len(history), history + random_tokens(turn, 333)
            reply = await complete(engine, history, max_tokens=150, ignore_eos=True)
            assert seen - reply.usage.cached_tokens <= 16
            history += reply.token_ids


@pytest.mark.parametrize("family", KINDS)
async def test_so_does_one_whose_template_drops_the_earlier_thought(folder_of, family):
    async with open_engine(folder_of(family), chat_template=THINKING) as engine:
        messages, seen = [], 0
        for turn in range(3):
            messages.append({"role": "user", "content": f"{turn}, " * 150})
            usage = (await complete(engine, Chat(messages), max_tokens=200, ignore_eos=True)).usage
            assert seen - usage.cached_tokens <= 32
            messages.append({"role": "assistant", "content": "the answer, without its thought"})
            seen = usage.prompt_tokens


async def test_a_small_pool_keeps_the_state_at_a_question_through_its_tool_calls(folder_of):
    options = {"chat_template": THINKING, "kv_cache_tokens": 4096}
    async with open_engine(folder_of("qwen3_5_moe_text"), **options) as engine:
        ask = partial(complete, engine, max_tokens=40, ignore_eos=True)
        question = {"role": "user", "content": "why, " * 100}
        seen, messages = (await ask(Chat([question]))).usage.prompt_tokens, [question]
        for step in range(30):
            messages.append({"role": "assistant", "content": f"a thought, and call {step}"})
            messages.append({"role": "tool", "content": "its result"})
            await ask(Chat(messages))
        rewritten = [question, {"role": "assistant", "content": "no thought"}, question]
        assert seen - (await ask(Chat(rewritten))).usage.cached_tokens <= 32


@pytest.mark.parametrize("family", KINDS)
async def test_requests_share_a_preamble_whether_they_come_together_or_in_turn(folder_of, family):
    def asked(preamble):
        prompts = (random_tokens(preamble, 1000) + random_tokens(n, 300) for n in range(4))
        return [partial(complete, engine, prompt, max_tokens=2) for prompt in prompts]

    async with open_engine(folder_of(family)) as engine:
        in_turn, crowd = [await ask() for ask in asked("one")], await together(*asked("another"))
    for replies in in_turn, crowd:
        first, *others = sorted(reply.usage.cached_tokens for reply in replies)
        assert first == 0
        assert min(others) >= 1000 - 128


@pytest.mark.parametrize("family", KINDS)
async def test_a_cancel_frees_every_kind_of_cache(folder_of, family):
    async with open_engine(folder_of(family)) as engine:
        async with engine.generate(random_tokens(0, 99), Sampling(ignore_eos=True)) as stream:
            await anext(stream)
            assert engine.statistics().blocks_held > 0
        assert engine.statistics().blocks_held == 0


async def test_window_layers_hold_no_more_for_a_longer_prompt(tmp_path):
    model = write_family(tmp_path, "mistral", max_position_embeddings=4096)
    held = []
    async with open_engine(model) as engine:
        for length in 100, 3000:
            async with engine.generate([5] * length, Sampling(ignore_eos=True)) as stream:
                await anext(stream)
                held.append(engine.statistics().blocks_held)
    assert 0 < min(held) <= max(held) <= 3  # a window of 20 tokens may touch three blocks


@pytest.mark.usefixtures("forked_workers")
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text"])
async def test_a_reply_goes_on_unchanged_after_its_worker_is_killed(
    folder_of, family, steps, caplog
):
    caplog.set_level(logging.INFO, "tercet_engine")
    ask = partial(complete, prompt=random_tokens(0, 150), max_tokens=60, ignore_eos=True, seed=1)

    def kill_in_mid_reply(plan):
        if len(plan[0].output) >= 30:
            steps.before = lambda plan: None
            psutil.Process(groups(caplog.text)[0][0]).kill()

    async with open_engine(folder_of(family), isolate=True) as engine:
        expected = await ask(engine, logprobs=1)
        steps.before = kill_in_mid_reply
        assert outcomes([await ask(engine, logprobs=1)]) == outcomes([expected])
    assert len(groups(caplog.text)) == 2
