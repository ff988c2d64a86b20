"""Replicas behind one engine, in real processes."""

import os
import re
import signal
from functools import partial

import psutil
import pytest
import trio

from tercet_engine import (
    IMAGE,
    Chat,
    Client,
    GenerationError,
    LoadError,
    Regex,
    Sampling,
    open_engine,
)
from tercet_engine.distributed import replica_link
from tests.engine.distributed.workers import is_gone
from tests.helpers import complete, together, until
from tests.server.harness import answer, bearer, chat, endless, post, serving
from tests.support import scripted_replica
from tests.support.client import fetch, open_request, read_metrics
from tests.support.transports import CHAT
from tests.vision import picture, saved

LONG = {"max_tokens": 120, "ignore_eos": True}
ASKED = [
    LONG | {"seed": 1, "logprobs": 2, "repetition_penalty": 1.3},
    LONG | {"seed": 2, "constraint": Regex("[a-z ]{400}")},
    LONG | {"seed": 3, "echo": True, "logprobs": 1},
    LONG | {"seed": 4, "n": 3},
]


@pytest.fixture(autouse=True)
def _scripted(monkeypatch, forked_workers):
    monkeypatch.setattr(replica_link, "MODULE", scripted_replica.__name__)
    monkeypatch.setenv("STEP_SECONDS", "0.005")


def pids(engine):
    return [int(re.search(r"process (\d+)", each.name)[1]) for each in engine.replicas]


async def all_ready(engine):
    await until(lambda: {each.state for each in engine.replicas} == {"ready"}, 90)


async def replies(engine):
    async def ask(sampling):
        pieces = (await complete(engine, "the fox " * 30, **sampling)).pieces
        pieces.sort(key=lambda piece: piece.index)
        scores = [repr(each.logprob) for piece in pieces for each in piece.logprobs]
        return "".join(piece.text for piece in pieces), scores

    return await together(*(partial(ask, each) for each in ASKED))


async def replies_across(engine, fault, progress="generated_tokens", amount=30):
    async def strike():
        await until(lambda: getattr(engine.statistics(), progress) > before + amount)
        assert engine.statistics().running
        await fault()

    before = getattr(engine.statistics(), progress)
    found = (await together(partial(replies, engine), strike))[0]
    after = engine.statistics()
    assert (after.blocks_held, after.running, after.waiting) == (0, 0, 0)
    return found


async def test_replies_are_the_same_across_deaths_silence_and_handovers(tiny):
    async with open_engine(tiny) as alone:
        expected = await replies(alone)
    seen = set()

    async def signal_busiest(number):
        seen.update(pids(engine))
        loads = [each.replies for each in engine.replicas]
        os.kill(pids(engine)[loads.index(max(loads))], number)

    async def kill_all():
        for pid in pids(engine):
            os.kill(pid, signal.SIGKILL)

    async with open_engine(tiny, replicas=2, threads=1, step_timeout=2, step_tokens=8) as engine:
        assert await replies_across(engine, kill_all, "prompt_tokens", 20) == expected
        for number in signal.SIGKILL, signal.SIGSTOP:
            await all_ready(engine)
            assert await replies_across(engine, partial(signal_busiest, number)) == expected
        await all_ready(engine)
        assert await replies_across(engine, partial(engine.set_replicas, 1)) == expected
        assert len(engine.replicas) == 1
        seen.update(pids(engine))
    assert all(map(is_gone, seen))


@pytest.mark.parametrize("seed", [scripted_replica.CRASHES, scripted_replica.HANGS])
async def test_a_request_that_kills_two_replicas_fails_alone(tiny, seed):
    async def poison():
        with pytest.raises(GenerationError, match="two replicas failed"):
            await complete(engine, "the fox " * 30, seed=seed, **LONG)

    async with open_engine(tiny, replicas=2, step_timeout=1) as engine:
        expected = await replies(engine)
        assert await replies_across(engine, poison) == expected


async def test_a_conversation_returns_to_its_cache_and_strangers_spread(tiny):
    async def converse(engine, number):
        prompt, cached = [*range(250)] * 4, 0
        for turn in range(4):
            prompt += [number, turn] * 16
            reply = await complete(engine, prompt, max_tokens=32, ignore_eos=True, seed=turn)
            prompt, cached = prompt + reply.token_ids, cached + reply.usage.cached_tokens
        return cached

    async def hits(engine):
        return sum(await together(*(partial(converse, engine, n) for n in range(8))))

    async with open_engine(tiny) as alone, open_engine(tiny, replicas=3) as engine:
        assert await hits(engine) >= 0.95 * await hits(alone)
        async with engine.generate_batch(["a", "b", "c"], Sampling(**LONG)) as stream:
            await anext(stream)
            assert [each.replies for each in engine.replicas] == [1, 1, 1]


async def test_a_keys_limit_spans_replicas_and_a_stalled_reader_gives_way(tiny):
    client = Client(tenant="a", max_running=1)
    sampling = Sampling(max_tokens=300, ignore_eos=True, seed=1)
    async with (
        open_engine(tiny, replicas=2) as engine,
        engine.generate("a", sampling, client=client) as stalled,
        engine.generate("a", sampling, client=client) as second,
    ):
        await until(lambda: engine.statistics().generated_tokens > 5)
        assert (engine.statistics().running, engine.statistics().waiting) == (1, 1)
        expected = [token async for piece in second for token in piece.token_ids]
        assert [token async for piece in stalled for token in piece.token_ids] == expected


async def test_images_thinking_budgets_and_embeddings_reach_a_replica(seeing, marked, minilm):
    def see(engine):
        asked = Chat([{"role": "user", "content": IMAGE}], images=[saved(picture(1))])
        return complete(engine, asked, max_tokens=8, seed=1)

    def think(engine):
        asked = Chat([{"role": "user", "content": "a"}], {"enable_thinking": True})
        return complete(engine, asked, max_tokens=12, max_thinking_tokens=3, seed=1)

    for model, ask in (seeing, see), (marked, think):
        async with open_engine(model) as alone, open_engine(model, replicas=1) as engine:
            assert (await ask(engine)).token_ids == (await ask(alone)).token_ids
    async with open_engine(minilm) as alone, open_engine(minilm, replicas=2) as engine:
        assert await engine.embed(["a cat", "a dog"]) == await alone.embed(["a cat", "a dog"])


async def test_a_replica_may_have_workers_and_loses_its_streams_with_one(tiny):
    async def kill_a_worker():
        psutil.Process(pids(engine)[0]).children()[0].kill()

    async with open_engine(tiny, replicas=1, tp=2) as engine:
        expected = await replies(engine)
        assert await replies_across(engine, kill_a_worker) == expected


async def test_a_shrink_keeps_the_ready_replica_and_an_image_outlives_a_death(seeing):
    asked = Chat([{"role": "user", "content": IMAGE}], images=[saved(picture(1))])

    async def kill_in_mid_call():
        await until(lambda: engine._core.leases._slots[0].link._calls)
        os.kill(pids(engine)[0], signal.SIGKILL)

    async with open_engine(seeing, replicas=2, threads=1) as engine:
        os.kill(pids(engine)[0], signal.SIGSTOP)
        staying = engine.replicas[1].name
        async with trio.open_nursery() as nursery:
            nursery.start_soon(partial(complete, engine, asked, max_tokens=2))
            await kill_in_mid_call()
            await until(lambda: engine.replicas[0].state == "loading")
            await engine.set_replicas(1)
        assert [(each.name, each.state) for each in engine.replicas] == [(staying, "ready")]


async def test_a_replica_that_cannot_load_says_why(tiny):
    with pytest.raises(LoadError, match="unheard"):
        async with open_engine(tiny, replicas=2, backend="unheard"):
            pass


async def test_the_count_changes_while_serving_and_a_hang_up_frees_its_blocks(tiny):
    async def resize(port, count):
        body = {"model": "tiny", "replicas": count}
        return await post(port, body, "/admin/models", bearer("root"))

    async with serving(tiny, admin_key="root") as plain:
        expected, (status, body) = await answer(plain.port, chat()), await resize(plain.port, 2)
        assert (status, "without --replicas" in body["error"]["message"]) == (400, True)
    async with serving(tiny, replicas=1, admin_key="root") as served:
        for count in 2, 1:
            async with open_request(served.port, CHAT, endless(stream=True)) as response:
                await anext(response)
                assert (await resize(served.port, count))[0] == 200
                [model] = (await post(served.port, None, "/admin/models", bearer("root")))[1][
                    "data"
                ]
                assert [each["state"] for each in model["replicas"]] == ["ready"] * count
                assert await answer(served.port, chat()) == expected
                await until(lambda: served.statistics.running == 1)
                assert (await read_metrics(served.port))["vllm:num_requests_running"] == 1
            await until(lambda: not served.live_requests)
            assert served.statistics.blocks_held == 0
        assert (await fetch(served.port, "/health")).status == 200
