"""Models in real worker processes, against the same models in one."""

import logging
from functools import partial

import psutil
import pytest

from tercet_engine import IMAGE, Chat, LoadError, open_engine
from tests.engine.distributed.workers import groups, is_gone
from tests.engine.models.logits import TOKENS
from tests.helpers import complete, together
from tests.vision import picture, saved

SKY = Chat([{"role": "user", "content": "Why is the sky blue?"}])


async def answers(engine, prompts):
    ask = partial(complete, engine, temperature=0, max_tokens=10, ignore_eos=True, logprobs=0)
    replies = await together(*(partial(ask, p, repetition_penalty=1.3) for p in prompts))
    return [r.token_ids for r in replies], [t.logprob for r in replies for t in r.logprobs]


async def assert_as_one_process(model, prompts, workers, tolerance, backend, **options):
    async with open_engine(model, **options) as engine:
        tokens, logprobs = await answers(engine, prompts)
    async with open_engine(model, **workers, **options) as engine:
        assert engine.backend.startswith(backend)
        assert await answers(engine, prompts) == (tokens, pytest.approx(logprobs, abs=tolerance))


@pytest.mark.usefixtures("forked_workers")
@pytest.mark.parametrize(
    ("backend", "dtype", "tolerance"), [("reference", "float32", 1e-4), ("cpu", "auto", 0.05)]
)
async def test_several_ranks_match_one_process(tiny, smol, backend, dtype, tolerance):
    same = partial(assert_as_one_process, tolerance=tolerance, backend=backend, dtype=dtype)
    await same(tiny, [TOKENS, TOKENS[:3]], {"tp": 2, "overlap": True}, step_tokens=64)
    await same(smol, [SKY], {"tp": 3 if "135M" in smol else 5})  # one rank for each KV head


async def test_a_group_sees_listens_only_on_loopback_and_ends_with_its_block(seeing, caplog):
    caplog.set_level(logging.INFO, "tercet_engine")
    chats = [Chat([{"role": "user", "content": f"a{IMAGE}b"}], images=[saved(picture(0))])]
    async with open_engine(seeing, dtype="float32") as engine:
        tokens, logprobs = await answers(engine, chats)
    async with open_engine(seeing, dtype="float32", tp=2) as engine:
        assert await answers(engine, chats) == (tokens, pytest.approx(logprobs, abs=1e-4))
        [pids] = groups(caplog.text)
        sockets = [each for pid in pids for each in psutil.Process(pid).net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.usefixtures("forked_workers")
async def test_an_embedding_model_takes_one_worker(minilm, caplog):
    caplog.set_level(logging.INFO, "tercet_engine")
    async with open_engine(minilm) as engine:
        [expected] = (await engine.embed(["a cat"])).vectors
    async with open_engine(minilm, tp=2) as engine:
        [[pid]] = groups(caplog.text)
        psutil.Process(pid).kill()
        [vector] = (await engine.embed(["a cat"])).vectors
    assert list(vector) == pytest.approx(list(expected), abs=1e-5)


@pytest.mark.usefixtures("forked_workers")
async def test_what_a_worker_cannot_load_is_one_line_and_is_not_tried_again(tiny, caplog):
    caplog.set_level(logging.INFO, "tercet_engine")
    with pytest.raises(LoadError, match=r"^not enough memory: a KV cache"):
        async with open_engine(tiny, tp=2, kv_cache_tokens=10**12):
            pass
    [pids] = groups(caplog.text)
    assert all(map(is_gone, pids))
