"""Models that load at their first request, and leave when idle or in the way."""

import threading

import pytest
import trio

from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.loading.memory import sizing
from tercet_server.cli.serve import create_application
from tercet_server.cli.settings import read_settings
from tercet_server.models import served
from tests.helpers import together, until
from tests.server.harness import answer, bearer, chat, endless, post, serving
from tests.support.client import fetch, open_request
from tests.support.tiny_model import write_tiny_model
from tests.support.transports import CHAT, open_socket


@pytest.fixture
def config(tmp_path):
    def write(**tables):
        text = "".join(
            f'[models.{name}]\nmodel = "{folder}"\non_demand = true\n{more}\n'
            for name, (folder, more) in tables.items()
        )
        (path := tmp_path / "tercet.toml").write_text(text)
        return path

    return write


async def states(server):
    status, health = await post(server.port, None, "/health")
    return status, {name: model["state"] for name, model in health["models"].items()}


async def listed(server):
    return [card["id"] for card in (await post(server.port, None, "/v1/models"))[1]["data"]]


async def test_it_loads_once_for_many_leaves_when_idle_and_comes_back(tiny, config, steps):
    path = config(a=(tiny, 'idle_timeout = 0.2\naliases = ["claude-*"]'))
    async with serving(config=path) as server:
        [model], unloaded = server.manager, (200, {"a": "unloaded"})
        assert (await states(server), await listed(server)) == (unloaded, ["a"])
        asks = [chat(model=name) for name in ("a", "claude-x", None)]
        first, *others = await together(*(lambda b=b: answer(server.port, b) for b in asks))
        assert others == [first] * 2
        await until(lambda: model.state == "unloaded" and not model.holds_memory)

        async with trio.open_nursery() as nursery:
            with steps.held():
                nursery.start_soon(answer, server.port, chat())
                await steps.begun(len(steps.plans) + 1)
                await trio.sleep(0.5)  # past the timeout
                assert await states(server) == (200, {"a": "ready"})
        assert (await post(server.port, chat(model="gpt")))[0] == 404


async def test_a_request_that_waits_for_a_load_can_be_cancelled(tiny, config, monkeypatch):
    gate, read = threading.Event(), Weights.read
    monkeypatch.setattr(Weights, "read", lambda *a, **k: gate.wait() and read(*a, **k))
    async with serving(config=config(a=(tiny, "max_waiting = 0"))) as server:
        try:
            assert (await post(server.port, chat(deadline_seconds=0.1)))[0] == 504
            async with open_request(server.port, CHAT, chat()):
                await until(lambda: server.live_requests)
                assert await states(server) == (200, {"a": "loading"})
                assert (await post(server.port, chat()))[0] == 429
            await until(lambda: not server.live_requests)
            async with open_socket(server.port) as socket:
                await socket.send("a", chat())
                await socket.send("a", kind="cancel")
                assert (await socket.ending())[1]["finish_reason"] == "cancelled"
        finally:
            gate.set()
        await answer(server.port, chat())


async def test_it_makes_room_for_another_but_never_under_a_request(tiny, config, monkeypatch):
    async def ask(name):
        await answer(server.port, chat(model=name))
        order.append(name)

    monkeypatch.setattr(sizing, "available_memory", lambda: sizing._WORKING_BYTES + 12 * 2**20)
    model = tiny, "kv_cache_tokens = 32768"  # 8 MiB
    async with serving(config=config(a=model, b=model)) as server:
        (a, _), order = server.manager, []
        await ask("a")
        await ask("b")
        assert await states(server) == (200, {"a": "unloaded", "b": "ready"})
        async with trio.open_nursery() as nursery:
            body = endless(model="a", stream=True, top_logprobs=20)
            async with open_request(server.port, CHAT, body, small_window=True) as live:
                await anext(live)
                nursery.start_soon(ask, "b")
                await until(lambda: a._joining is not a._current)
                nursery.start_soon(ask, "a")  # it must not keep b waiting for ever
                await until(lambda: a._joining.requests)
                assert "choices" in await anext(live)
                assert await states(server) == (200, {"a": "ready", "b": "loading"})
        assert order == ["a", "b", "b", "a"]


async def test_one_that_failed_to_load_is_not_listed_and_is_tried_again(
    tiny, config, tmp_path, monkeypatch
):
    monkeypatch.setattr(served, "_RETRY_SECONDS", 0)
    (folder := tmp_path / "later").mkdir()
    async with serving(config=config(good=(tiny, ""), bad=(folder, ""))) as server:
        status, reply = await post(server.port, chat(model="bad"))
        assert (status, "has no config.json" in reply["error"]["message"]) == (503, True)
        assert await listed(server) == ["good"]
        assert (await post(server.port, chat(model="x")))[1]["error"]["message"].endswith(": good")
        assert (await fetch(server.port, "/health?model=bad")).status == 503
        assert (await fetch(server.port, "/health/live")).status == 200
        write_tiny_model(folder)
        await answer(server.port, chat(model="bad"))
        assert await listed(server) == ["good", "bad"]


async def test_a_failure_to_release_memory_does_not_end_the_server(tiny, config, monkeypatch):
    def release_memory():
        calls.append(1)
        raise OSError("Too many open files")

    calls = []
    monkeypatch.setattr(served, "release_memory", release_memory)
    async with serving(config=config(a=(tiny, "idle_timeout = 0.01"))) as server:
        await answer(server.port, chat())
        await until(lambda: calls)
        await answer(server.port, chat())


async def test_an_idle_timeout_does_not_hide_that_no_model_could_load(tmp_path):
    settings = read_settings(model=[str(tmp_path)], idle_timeout=300)
    models = create_application(settings, exposed=False).server.models
    async with trio.open_nursery() as nursery:
        nursery.start_soon(models.run)
        await until(models.given_up.is_set)
        nursery.cancel_scope.cancel()
    assert ([model.state for model in models], models.needs_restart) == (["failed"], True)


async def test_a_refused_load_leaves_nothing_and_an_alias_unloads_nothing(tiny, config, tmp_path):
    async with serving(config=config(a=(tiny, 'aliases = ["*"]')), admin_key="root") as server:
        port, root = server.port, bearer("root")
        body = {"model": str(tmp_path), "idle_timeout": 300}
        assert (await post(port, body, "/admin/models", root))[0] == 400
        status, refusal = await post(port, None, "DELETE /admin/models/typo", root)
        assert (status, refusal["error"]["message"].endswith("alias of a")) == (404, True)
        assert await states(server) == (200, {"a": "unloaded"})
        assert (await post(port, None, "DELETE /admin/models/a", root))[0] == 200
