"""Workers that die or hang, under a server."""

import logging
import os
import signal
import threading
from functools import partial

import psutil
import pytest
import trio

from tercet_engine import IMAGE, Chat, EngineStoppedError, GenerationError, Sampling, open_engine
from tercet_engine.distributed import supervisor
from tercet_engine.distributed.group import RemoteDecoder, WorkerGroup
from tests.engine.distributed.workers import (
    groups,
    health,
    is_gone,
    reaches,
    replies,
    replies_across,
    starts_held,
)
from tests.forking import launch
from tests.helpers import complete, together, until
from tests.server.harness import chat, endless, post, serving
from tests.support.launch import SERVE
from tests.support.tiny_model import write_tiny_model
from tests.support.transports import ending
from tests.vision import picture, saved

pytestmark = pytest.mark.usefixtures("forked_workers")


@pytest.fixture
def started(caplog):
    caplog.set_level(logging.INFO, "tercet_engine")
    return lambda: groups(caplog.text)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
async def test_streams_carry_on_whenever_a_worker_fails(tiny, steps, started, fault):
    async def strike(rank=1):
        await until(started)
        os.kill(started()[-1][rank], fault)

    async def strike_while_it_loads():
        with starts_held():
            await strike()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(strike_while_it_loads)
        async with serving(tiny, tp=2, step_timeout=2) as server:
            assert len(started()) == 2
            undisturbed = await replies(server)
            assert all(text for text, _ in undisturbed)

            with starts_held():
                await strike(0)  # while it is idle
                assert await reaches(server, "recovering") == (503, 200, "recovering")
            assert await replies(server) == undisturbed

            assert await replies_across(strike, server, steps) == undisturbed
            assert await health(server) == (200, 200, "ready")
            assert server.statistics.blocks_held == 0
            assert [[*map(psutil.pid_exists, pids)] for pids in started()] == [
                *[[False, False]] * 3,
                [True, True],
            ]
    assert not any(map(psutil.pid_exists, started()[-1]))


async def test_a_request_that_brings_the_worker_down_fails_alone(tiny, steps, started):
    def poison(plan):
        if any(chunk.request.prompt == (7, 7) for chunk in plan):
            os.kill(started()[-1][0], signal.SIGKILL)

    async def poisoned():
        with pytest.raises(GenerationError, match="the workers failed 3 times"):
            await complete(engine, [7, 7])
        with starts_held():
            await until(lambda: engine.recovering)
            async with engine.generate("a", Sampling(max_tokens=9)):
                pass  # a request can come and go while there are no workers
            assert engine.recovering

    async with open_engine(tiny, isolate=True, overlap=True) as engine:
        ask = partial(complete, engine, seed=1, max_tokens=300, ignore_eos=True)
        bystanders = [partial(ask, prompt) for prompt in ("a", "b", "c" * 300)]
        expected = [reply.text for reply in await together(*bystanders)]
        steps.before = poison
        _, *replies_beside = await together(poisoned, *bystanders)
        assert [reply.text for reply in replies_beside] == expected


async def test_an_image_that_brings_the_worker_down_fails_alone(seeing, started, monkeypatch):
    def poison(device, stage, x):
        os.kill(started()[-1][0], signal.SIGKILL)
        return device.group.call("device.run_vision_stage", stage, x)

    async def poisoned():
        asked = Chat([{"role": "user", "content": IMAGE}], images=[saved(picture(0))])
        with pytest.raises(GenerationError, match="the workers failed 3 times"):
            await complete(engine, asked)

    monkeypatch.setattr(RemoteDecoder, "run_vision_stage", poison)
    async with open_engine(seeing, isolate=True) as engine:
        beside = partial(complete, engine, "a", max_tokens=300, ignore_eos=True)
        assert len((await together(poisoned, beside))[1].token_ids) == 300
    assert len(started()) <= 4


async def test_new_workers_may_not_hang_at_their_start_or_load_other_weights(
    tmp_path, started, monkeypatch, caplog
):
    monkeypatch.setattr(supervisor, "PAUSES", (0, 0))
    monkeypatch.setattr(supervisor, "_LEAST_START_SECONDS", 3)
    released = threading.Event()

    def hang(group, facts):
        write_tiny_model(tmp_path, seed=1)
        released.wait()

    with pytest.raises(EngineStoppedError, match=r"the weights .* have changed"):  # noqa: PT012
        async with open_engine(write_tiny_model(tmp_path), isolate=True, step_timeout=0.5):
            monkeypatch.setattr(WorkerGroup, "start", hang)
            await kill_each_group(started, 1)
            await trio.sleep_forever()
    released.set()
    assert "they took over 3 s to start" in caplog.text


async def test_a_reply_that_ends_at_a_stop_string_starts_the_count_again(
    tiny, started, monkeypatch
):
    monkeypatch.setattr(supervisor, "PAUSES", (0,))
    async with open_engine(tiny, isolate=True) as engine:
        for index in range(3):
            assert (await complete(engine, "a", seed=1, stop=["e"], ignore_eos=True)).end[1] == "e"
            os.kill(started()[index][0], signal.SIGKILL)
        await until(lambda: len(started()) == 4)


async def kill_each_group(started, count):
    for index in range(count):
        await until(lambda index=index: len(started()) > index)
        os.kill(started()[index][0], signal.SIGKILL)


async def test_after_repeated_failures_the_model_is_failed_and_can_be_loaded_again(
    tiny, started, monkeypatch
):
    monkeypatch.setattr(supervisor, "PAUSES", (0, 0, 0, 0))
    admin = {"authorization": "Bearer secret"}
    async with serving(tiny, isolate=True, admin_key="secret") as server:

        async def kill():
            await until(lambda: server.statistics.running)
            with starts_held():
                await kill_each_group(started, 5)

        (_, code), _ = await together(partial(ending, server.port, "stream", endless()), kill)
        assert code == "engine_stopped"
        assert await reaches(server, "failed") == (503, 200, "failed")
        status, refusal = await post(server.port, chat())
        assert (status, refusal["error"]["code"]) == (503, "model_failed")
        assert "failed 5 times in a row" in refusal["error"]["message"]
        assert all(is_gone(pid) for [pid] in started())

        again = {"model": str(tiny), "served_name": "tiny", "isolate": False}
        assert (await post(server.port, again, "/admin/models", admin))[0] == 200
        assert (await post(server.port, chat()))[0] == 200


async def test_with_no_way_to_load_it_again_the_server_gives_up(tiny, started, monkeypatch):
    monkeypatch.setattr(supervisor, "PAUSES", ())
    async with serving(tiny, isolate=True, drain_timeout=0.1) as server:
        await kill_each_group(started, 1)
        assert await reaches(server, "failed") == (503, 503, "failed")
        await server.manager.given_up.wait()
    with pytest.raises(EngineStoppedError, match="the workers failed"):  # noqa: PT012
        async with open_engine(tiny, isolate=True):
            os.kill(started()[-1][0], signal.SIGKILL)
            await trio.sleep_forever()


async def test_no_worker_outlives_a_server_that_is_killed(tiny):
    with launch([*SERVE, tiny, "--tp", "2"]) as server:
        [pids] = groups(server.output)
        os.kill(pids[0], signal.SIGSTOP)  # a stopped worker cannot notice that its parent has died
        server.process.kill()
        await until(lambda: all(map(is_gone, pids)))
