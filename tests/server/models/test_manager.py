"""Finding models by name, and loading and unloading them beside others."""

import threading

import pytest
import trio
import trio.testing

from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_server.cli.serve import create_application
from tercet_server.cli.settings import read_settings
from tercet_server.models import served
from tests.helpers import until
from tests.server.harness import bearer, chat, post, serving
from tests.support.client import fetch
from tests.support.tiny_model import write_tiny_model

KEY = {"authorization": "Bearer admin"}


async def test_a_load_waits_until_the_thread_of_an_unloaded_one_has_stopped(tiny, monkeypatch):
    read, gate, reading, statuses = Weights.read, threading.Event(), set(), {}

    def held(weights, *arguments, **options):
        reading.add(weights)
        gate.wait()
        return read(weights, *arguments, **options)

    async def load(name):
        body = {"model": str(tiny), "served_name": name}
        statuses[name] = (await post(server.port, body, "/admin/models", KEY))[0]

    async def unload(name):
        response = await fetch(server.port, f"DELETE /admin/models/{name}", None, KEY)
        statuses["unload"] = response.status

    def served_ids():
        return [model.id for model in server.state.models]

    async with serving(tiny, admin_key="admin") as server, trio.open_nursery() as nursery:
        monkeypatch.setattr(Weights, "read", held)
        try:
            nursery.start_soon(load, "first")
            await until(lambda: reading)
            nursery.start_soon(load, "second")
            nursery.start_soon(unload, "first")
            await until(lambda: served_ids() == ["tiny", "second"])
            await trio.testing.wait_all_tasks_blocked(0.05)
            waiting = server.manager.load_lock.statistics().tasks_waiting
            assert (len(reading), waiting, statuses) == (1, 1, {})
        finally:
            gate.set()
    assert statuses == {"first": 400, "unload": 200, "second": 200}


@pytest.mark.parametrize("flags", [{}, {"idle_timeout": 300}])
async def test_a_failed_load_at_the_start_is_tried_again(tiny, tmp_path, monkeypatch, flags):
    monkeypatch.setattr(served, "_FIRST_PAUSE", 0.01)
    settings = read_settings(model=[str(tmp_path / "late"), str(tiny)], **flags)
    late, other = models = create_application(settings, exposed=False).server.models
    async with trio.open_nursery() as nursery:
        nursery.start_soon(models.run)
        await other.settled.wait()
        assert (late.state, other.state) == ("failed", "ready")
        write_tiny_model(tmp_path / "copying").rename(tmp_path / "late")
        await until(lambda: late.state == "ready")
        assert not models.needs_restart
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize(
    ("allowed", "aliases"), [("open", []), ("open, se*", []), ("open", ["*"]), ("none", [])]
)
async def test_a_key_cannot_tell_a_hidden_model_from_a_missing_one(
    tiny, tmp_path, allowed, aliases
):
    async def answers(more):
        (config := tmp_path / "tercet.toml").write_text(
            f'on_demand = true\n[keys.k]\nkey = "k"\nmodels = "{allowed}"\n'
            f'[models.open]\nmodel = "{tiny}"\naliases = {aliases}\n{more}'
        )
        found = []
        async with serving(config=config) as server:
            for name in "hidden", "hidden-alias", "seen", None:
                status, reply = await post(server.port, chat(model=name), headers=bearer("k"))
                found.append((status, reply.get("error") or reply["model"]))
        return found

    hidden = f'[models.hidden]\nmodel = "{tiny}"\naliases = ["hidden-*"]'
    assert await answers(hidden) == await answers("")
