"""A draft model changes how many steps a reply takes, and nothing else."""

import json
import logging
import os
import shutil
import signal
from collections import Counter
from functools import partial

import pytest
import torch
import trio

from tercet_engine import Chat, LoadError, Sampling, open_engine
from tercet_engine.speculation.draft_model import ModelDrafter
from tercet_engine.types.constraints import Regex
from tests.engine.distributed.workers import groups
from tests.engine.models.families import rewrite, write_family
from tests.helpers import complete, together
from tests.support.tiny_model import write_tiny_model

LONG = {"ignore_eos": True, "max_tokens": 90}
REQUESTS = [
    ([7, 8, 9], {"temperature": 0, "logprobs": 1, **LONG}),
    (list(range(3, 120)), {"seed": 1, "temperature": 0.3, "echo": True, "logprobs": 1, **LONG}),
    (
        [7, 8, 5],
        {"seed": 2, "top_k": 2, "frequency_penalty": 0.1, "repetition_penalty": 1.1, **LONG},
    ),
    ([9], {"seed": 3, "logit_bias": {40: 30, 42: 28}, "stop_token_ids": [42], "min_tokens": 40}),
]


def perturbed(source, folder):
    """A model that agrees with its source on most tokens, but not on all."""

    def change(tensors):
        generator = torch.Generator().manual_seed(0)
        return {
            name: (each * (1 + 0.03 * torch.randn(each.shape, generator=generator))).to(each.dtype)
            for name, each in tensors.items()
        }

    return rewrite(shutil.copytree(source, folder), change)


@pytest.fixture(scope="module")
def similar(tiny, tmp_path_factory):
    return perturbed(tiny, tmp_path_factory.mktemp("similar") / "model")


@pytest.fixture
def drafters(monkeypatch):
    """Each `ModelDrafter` that is made. Its `steps` are the draft model's plans."""
    made, original = [], ModelDrafter.__init__

    def watched(self, *args):
        original(self, *args)
        made.append(self)
        self.steps, launch = [], self._runner.launch
        self._runner.launch = lambda plan: self.steps.append(plan) or launch(plan)

    monkeypatch.setattr(ModelDrafter, "__init__", watched)
    return made


async def replies(model, requests=REQUESTS, speculate="off", **options):
    """By default, a draft model is the only source of drafts."""
    async with open_engine(model, speculate=speculate, **options) as engine:
        calls = [partial(complete, engine, prompt, **sampling) for prompt, sampling in requests]
        found = [*await together(*calls), *[await call() for call in calls]]
        return [(r.text, r.token_ids, r.logprobs, r.end) for r in found], engine.statistics()


@pytest.mark.parametrize("options", [{}, {"kv_cache_tokens": 208, "step_tokens": 7}], ids=str)
async def test_replies_are_the_same_with_and_without(tiny, similar, loop, options, drafters):
    ours, statistics = await replies(tiny, draft_model=similar, **options)
    assert ours == (await replies(tiny, **options))[0]
    assert statistics.drafted_tokens > statistics.accepted_tokens > 100
    assert drafters[0].pool.available == drafters[0].pool.size


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text", "deepseek_v3"])
async def test_every_kind_of_cache_can_draft(tmp_path, family, drafters, caplog):
    model = write_family(tmp_path / "model", family, max_position_embeddings=4096)
    expected, _ = await replies(model, quantize="int8")  # as a draft model is
    # A model agrees with itself only if its cache is right, whatever was rejected before.
    ours, statistics = await replies(model, draft_model=model, quantize="int8")
    assert ours == expected
    assert statistics.accepted_tokens > 0.95 * statistics.drafted_tokens > 100
    draft = perturbed(model, tmp_path / "draft")
    ours, statistics = await replies(model, draft_model=draft, quantize="int8")
    assert ours == expected
    assert statistics.drafted_tokens > statistics.accepted_tokens > 20
    assert all(each.pool.available == each.pool.size for each in drafters)
    assert "failed" not in caplog.text


async def test_drafts_that_a_grammar_rejects_leave_the_draft_cache_right(tiny):
    wrong = {
        "constraint": Regex("[a-z ]{9}X[\\x00-\\x7f]{400}"),
        "temperature": 0,
        "max_tokens": 99,
    }
    requests = [([7, 8, 9], wrong)]
    ours, statistics = await replies(tiny, requests, draft_model=tiny)
    assert ours == (await replies(tiny, requests))[0]
    assert statistics.drafted_tokens > statistics.accepted_tokens > 10


async def test_it_drafts_beside_the_text(tiny, similar, drafters):
    async def reply_and_draft_steps():
        drafters[0].steps.clear()
        reply = await complete(engine, [7, 8], seed=1, ignore_eos=True, max_tokens=200)
        return reply.token_ids, len(drafters[0].steps)

    async with open_engine(tiny, draft_model=similar) as engine:
        (first, at_first), (again, then) = [await reply_and_draft_steps() for _ in range(2)]
    assert first == again
    assert then < at_first / 5 > 20  # the second is copied from the first


@pytest.mark.usefixtures("forked_workers")
@pytest.mark.parametrize("workers", [{"isolate": True}, {"tp": 2}], ids=str)
async def test_it_drafts_in_a_worker_and_in_the_one_that_replaces_it(tiny, workers, steps, caplog):
    caplog.set_level(logging.INFO)
    asked, killed = ([7, 8, 9] * 20, {"seed": 1, **LONG}), []

    def kill_once(plan):
        if len(plan[0].output) > 40 and not killed:
            killed.append(groups(caplog.text)[-1][0])
            os.kill(killed[0], signal.SIGKILL)

    expected, _ = await replies(tiny, [asked], quantize="int8", **workers)
    steps.before = kill_once
    ours, statistics = await replies(tiny, [asked], quantize="int8", draft_model=tiny, **workers)
    assert ours == expected
    assert "recovered" in caplog.text
    # It would be wrong if it trusted the blocks that the dead worker had.
    assert statistics.accepted_tokens > 0.85 * statistics.drafted_tokens > 80


async def test_it_does_nothing_in_a_crowd_and_catches_up_after_it(tiny, drafters):
    async with open_engine(tiny, draft_model=tiny, speculate="off") as engine:
        async with engine.generate([7, 8], Sampling(n=64, seed=0, **LONG)) as stream:
            [piece async for piece in stream]
        assert drafters[0].steps == []
        short = partial(complete, engine, [7], max_tokens=60, ignore_eos=True)
        await together(
            *[short] * 64, partial(complete, engine, [8], max_tokens=200, ignore_eos=True)
        )
        assert engine.statistics().accepted_tokens > 40


async def test_it_backs_off_if_its_drafts_are_wrong(tiny, tmp_path, drafters):
    async with open_engine(tiny, draft_model=write_tiny_model(tmp_path, seed=5)) as engine:
        await complete(engine, [7, 8], seed=0, ignore_eos=True, max_tokens=400)
    assert 0 < len(drafters[0].steps) < 60


async def test_a_cancelled_request_has_freed_its_draft_blocks(tiny, drafters):
    async with open_engine(tiny, draft_model=tiny) as engine:
        pool = drafters[0].pool
        with trio.CancelScope() as scope:
            async with engine.generate([7, 8], Sampling(max_tokens=400, ignore_eos=True)) as stream:
                async for _ in stream:
                    if pool.available < pool.size:
                        scope.cancel()
        assert scope.cancelled_caught
        assert pool.available == pool.size


async def test_a_failure_of_either_model_changes_no_reply(tiny, similar, drafters, steps, caplog):
    expected, _ = await replies(tiny)
    seen = Counter()

    def fail_once_each(plan):
        if any(plan is own for own in drafters[0].steps[-1:]):
            seen["draft"] += 1
            if seen["draft"] == 9:
                raise RuntimeError("a fault")
        elif plan[0].drafts:
            seen["model"] += 1
            if seen["model"] == 30:
                raise MemoryError("a fault")

    steps.before = fail_once_each
    ours, statistics = await replies(tiny, draft_model=similar)
    assert ours == expected
    assert statistics.accepted_tokens > 0
    assert "the draft model failed" in caplog.text
    assert "ran out of memory" in caplog.text
    assert drafters[0].pool.available == drafters[0].pool.size


async def test_a_shorter_context_and_padded_embeddings_only_limit_the_drafts(
    tiny, tmp_path, caplog
):
    def padded(tensors):
        tables = [name for name in tensors if "embed_tokens" in name or "lm_head" in name]
        return tensors | {
            name: torch.cat([tensors[name], tensors[name][:9] * 2]) for name in tables
        }

    other = rewrite(shutil.copytree(tiny, tmp_path / "other"), padded)
    config = json.loads((other / "config.json").read_text())
    config |= {"vocab_size": config["vocab_size"] + 9}
    for model, draft, context in (other, tiny, 512), (tiny, other, 50):
        (other / "config.json").write_text(
            json.dumps(config | {"max_position_embeddings": context})
        )
        ours, statistics = await replies(model, draft_model=draft)
        assert ours == (await replies(model))[0]
        assert statistics.accepted_tokens > 10
    assert "failed" not in caplog.text


async def test_a_draft_model_that_does_not_fit_is_refused(tiny, smol, minilm):
    for options, complaint in [
        ({"draft_model": smol}, "its vocabulary is not that of"),
        ({"draft_model": minilm}, "it does not generate text"),
        ({"draft_model": tiny / "missing"}, "--draft-model .*missing"),
    ]:
        with pytest.raises(LoadError, match=complaint):
            async with open_engine(tiny, **options):
                pass


async def test_a_real_model_takes_far_fewer_steps(smol):
    chat = Chat([{"role": "user", "content": "Write a Python function that reverses a string."}])
    async with open_engine(smol, draft_model=smol) as engine:
        reply = await complete(engine, chat, temperature=0, max_tokens=40, ignore_eos=True)
        assert engine.statistics().steps < len(reply.token_ids) / 2
