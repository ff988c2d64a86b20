"""Workers that die or hang, under a server."""

import logging
import os
import signal
from functools import partial

import psutil
import pytest
import trio

from bench.launch import SERVE, launch
from bench.transports import ending
from tercet_engine import EngineStoppedError, GenerationError, Sampling, open_engine
from tercet_engine.parallel import supervisor
from tests.helpers import complete, together, until
from tests.parallel.workers import groups, health, is_gone, reaches, replies, replies_across
from tests.server.harness import chat, endless, post, serving


@pytest.fixture
def started(caplog):
    caplog.set_level(logging.INFO, "tercet_engine")
    return lambda: groups(caplog.text)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
async def test_streams_carry_on_whenever_a_worker_fails(tiny, steps, started, fault):
    async def strike(rank=1):
        await until(started)
        os.kill(started()[-1][rank], fault)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(strike)  # while it loads
        async with serving(tiny, tp=2, step_timeout=2) as server:
            assert len(started()) == 2
            undisturbed = await replies(server)
            assert all(text for text, _ in undisturbed)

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

    async with open_engine(tiny, isolate=True) as engine:
        expected = await complete(engine, "a", seed=1, max_tokens=9)
        steps.before = poison
        with pytest.raises(GenerationError, match="the workers failed 3 times"):
            await complete(engine, [7, 7])
        await until(lambda: engine.recovering)
        # A request can come and go while there are no workers.
        async with engine.generate("a", Sampling(max_tokens=9)):
            pass
        assert engine.recovering
        assert (await complete(engine, "a", seed=1, max_tokens=9)).text == expected.text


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
        await server.service.keeper.given_up.wait()
    with pytest.raises(EngineStoppedError, match="the workers failed"):  # noqa: PT012
        async with open_engine(tiny, isolate=True):
            os.kill(started()[-1][0], signal.SIGKILL)
            await trio.sleep_forever()


async def test_no_worker_outlives_a_server_that_is_killed(tiny):
    with launch([*SERVE, tiny, "--tp", "2"]) as server:
        [pids] = groups(server.output)
        os.kill(pids[0], signal.SIGSTOP)  # this one cannot even look for its parent
        server.process.kill()
        await until(lambda: all(map(is_gone, pids)))
