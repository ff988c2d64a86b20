"""Loading and unloading while other models load."""

import threading

import trio
import trio.testing

from bench.client import fetch
from tercet_engine.models.weights.safetensors import Weights
from tests.helpers import until
from tests.server.harness import post, serving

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

    def served():
        return [model.id for model in server.state.models]

    async with serving(tiny, admin_key="admin") as server, trio.open_nursery() as nursery:
        monkeypatch.setattr(Weights, "read", held)
        try:
            nursery.start_soon(load, "first")
            await until(lambda: reading)
            nursery.start_soon(load, "second")
            nursery.start_soon(unload, "first")
            await until(lambda: served() == ["tiny", "second"])
            await trio.testing.wait_all_tasks_blocked(0.05)
            waiting = server.manager.load_lock.statistics().tasks_waiting
            assert (len(reading), waiting, statuses) == (1, 1, {})
        finally:
            gate.set()
    assert statuses == {"first": 400, "unload": 200, "second": 200}
