"""Several models in one server, and the routes that manage them."""

import shutil
from functools import partial

import psutil
import pytest
import trio

from tests.forking import launch
from tests.helpers import together, until
from tests.server.harness import answer, chat, endless, post, serving
from tests.support.client import fetch, open_request, read_metrics
from tests.support.launch import SERVE
from tests.support.tiny_model import write_tiny_model
from tests.support.transports import CHAT, TRANSPORTS, ending

KEY = {"authorization": "Bearer admin"}


async def admin(port, path, body=None):
    method, _, route = path.rpartition(" ")
    response = await fetch(port, f"{method} /admin/{route}".strip(), body, KEY)
    return response.status, await response.json()


async def live_requests(port):
    return (await admin(port, "requests"))[1]["data"]


async def served_ids(port):
    return [card["id"] for card in (await (await fetch(port, "/v1/models")).json())["data"]]


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("other"), seed=1)


async def test_admin_needs_its_own_key_and_is_off_without_one(tiny):
    routes = [
        ("/admin/requests", None),
        ("//admin/models/", {}),
        ("DELETE /admin/models/tiny", None),
    ]
    for flags, refusal in ({}, 404), ({"admin_key": "admin"}, 401):
        async with serving(tiny, api_key="user", **flags) as server:
            for headers in {}, {"authorization": "Bearer user"}, {"x-api-key": ""}:
                for path, body in routes:
                    assert (await fetch(server.port, path, body, headers)).status == refusal
            assert (await admin(server.port, "requests"))[0] == (200 if flags else 404)


async def test_chat_is_served_beside_embeddings_and_a_name_is_needed_only_among_equals(
    tiny, other, minilm
):
    async with serving(tiny, minilm, quantize="int8", admin_key="admin") as server:
        first = await answer(server.port, chat())
        assert (await post(server.port, {"input": "a"}, "/v1/embeddings"))[1]["model"] == minilm
        status, card = await admin(
            server.port, "models", {"model": str(other), "max_context": 99, "quantize": None}
        )
        assert (status, card["id"], card["max_model_len"]) == (200, str(other), 99)
        assert await served_ids(server.port) == ["tiny", minilm, str(other)]
        status, refusal = await post(server.port, chat())
        assert (status, refusal["error"]["param"]) == (400, "model")
        assert await answer(server.port, chat(model=str(other))) != first
        assert await answer(server.port, chat(model="tiny")) == first


async def test_a_load_that_fails_leaves_the_others_untouched(tiny, tmp_path):
    broken = shutil.copytree(tiny, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"half")
    async with serving(tiny, admin_key="admin") as server:
        expected = await answer(server.port, chat())
        for body, status, complaint in [
            ({"model": str(broken)}, 400, "model.safetensors"),
            ({"model": str(tiny), "served_name": "tiny"}, 409, "is taken"),
            ({"model": str(tiny), "quantise": "int8"}, 400, "quantise"),
            ({"model": str(tiny), "chat_template": str(tmp_path / "no")}, 400, "chat template"),
            ({"model": str(tiny), "max_running": True}, 400, "max_running"),
            ({"model": " "}, 400, "model"),
        ]:
            actual, refusal = await admin(server.port, "models", body)
            assert (actual, complaint in refusal["error"]["message"]) == (status, True), refusal
        assert await served_ids(server.port) == ["tiny"]
        assert await answer(server.port, chat()) == expected


async def test_a_model_that_fails_at_the_start_does_not_stop_the_next(tiny, tmp_path):
    with launch([*SERVE, tmp_path, tiny]) as server:
        report = await (await fetch(server.port, "/health")).json()
        assert [model["state"] for model in report["models"].values()] == ["failed", "ready"]
        assert await served_ids(server.port) == [str(tiny)]
        probes = [await fetch(server.port, f"/health?model={name}") for name in (tmp_path, tiny)]
        assert [probe.status for probe in probes] == [503, 200]
        assert (await post(server.port, chat()))[0] == 200
        status, refusal = await post(server.port, chat(model=str(tmp_path)))
        assert (status, "has no config.json" in refusal["error"]["message"]) == (503, True)


async def test_unloading_ends_only_that_models_requests(tiny, other):
    async with serving(tiny, other, admin_key="admin") as server:
        port, neighbour = server.port, chat(model="tiny", max_tokens=1500)

        async def unload():
            async def all_run():
                return [each["state"] for each in await live_requests(port)] == ["running"] * 3

            await until(all_run)
            return await together(
                partial(admin, port, f"DELETE models/{other}"), partial(answer, port, neighbour)
            )

        *endings, ((status, _), undisturbed) = await together(
            *(partial(ending, port, t, endless(model=str(other))) for t in TRANSPORTS), unload
        )
        assert (status, [code for _, code in endings]) == (200, ["model_unloaded"] * 3)
        assert undisturbed == await answer(port, neighbour)
        assert (await post(port, chat(model=str(other))))[0] == 404
        assert (await admin(port, f"DELETE models/{other}"))[0] == 404

        await admin(port, "DELETE models/tiny")
        assert (await served_ids(port), (await post(port, chat()))[0]) == ([], 404)
        assert [(await fetch(port, p)).status for p in ("/health", "/health/live")] == [503, 200]


async def test_requests_are_listed_without_their_prompts_and_cancelled_by_id(tiny):
    async with serving(tiny, admin_key="admin", max_running=1) as server:
        port = server.port
        async with (
            open_request(port, CHAT, endless("a secret", stream=True)) as running,
            trio.open_nursery() as nursery,
        ):
            reply_id = (await anext(running))["id"]

            async def wait_in_the_queue():
                assert await ending(port, "whole", endless()) == ("", "cancelled")

            async def both():
                return [each["state"] for each in await live_requests(port)] == [
                    "running",
                    "waiting",
                ]

            nursery.start_soon(wait_in_the_queue)
            await until(both)
            first, second = listed = await live_requests(port)
            assert "secret" not in str(listed)
            assert reply_id.endswith(first["id"])
            assert 16 * first["blocks"] >= first["prompt_tokens"] + first["completion_tokens"] - 1
            assert (first["completion_tokens"] > 0, second["blocks"]) == (True, 0)
            assert first["age_seconds"] > second["age_seconds"]
            for name in second["id"], reply_id:
                assert (await admin(port, f"DELETE requests/{name}"))[0] == 200
            metrics = await read_metrics(port)
            assert (metrics["kv_blocks_held"], await live_requests(port)) == (0, [])
            assert [chunk async for chunk in running][-1]["choices"][0][
                "stop_reason"
            ] == "cancelled"
        assert (await admin(port, f"DELETE requests/{reply_id}"))[0] == 404


async def test_twenty_rounds_of_load_and_unload_under_traffic_leave_the_process_flat(
    tiny, tmp_path
):
    heavy = write_tiny_model(tmp_path, intermediate_size=40_000)  # 30 MB
    load, usage, outcomes = {"model": str(heavy), "served_name": "heavy"}, [], set()
    with launch([*SERVE, tiny, "--admin-key", "admin", "--kv-cache-tokens", "4096"]) as server:
        port, process = server.port, psutil.Process(server.process.pid)
        expected = await answer(port, steady := chat(model=str(tiny)))

        between_requests, connections = trio.Lock(), partial(process.net_connections, "tcp")

        async def measure():
            """Once every connection has closed, or those still closing would count as leaks."""
            async with between_requests:
                await until(lambda: all(c.status == "LISTEN" for c in connections()))
                return process.memory_info().rss, process.num_threads(), process.num_fds()

        async def traffic():
            while True:
                async with between_requests:
                    assert await answer(port, steady) == expected
                await trio.sleep(0.05)

        async def unload_once_busy():
            async def busy():
                return any(r["model"] == "heavy" and r["blocks"] for r in await live_requests(port))

            await until(busy)
            assert (await admin(port, "DELETE models/heavy"))[0] == 200

        async with trio.open_nursery() as nursery:
            nursery.start_soon(traffic)
            for _ in range(20):
                assert (await admin(port, "models", load))[0] == 200
                asking = partial(ending, port, "stream", endless(model="heavy"))
                outcomes.add((await together(asking, unload_once_busy))[0][1])
                usage.append(await measure())
            nursery.cancel_scope.cancel()
        assert "Traceback" not in server.output
    assert outcomes == {"model_unloaded"}
    # The minimum over a few rounds, as the traffic's own threads come and go.
    early, late = ([min(each) for each in zip(*u, strict=True)] for u in (usage[2:7], usage[-5:]))
    assert late[0] - early[0] < 30e6  # less than one copy of the model, after over ten more loads
    assert late[1] <= early[1] + 3
    assert late[2] <= early[2] + 1
