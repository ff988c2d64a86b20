"""Named keys: their limits, and what they keep apart."""

import signal

import pytest
import trio
from pydantic import SecretStr

from tercet_server.http.access import Key, KeySettings
from tercet_server.http.errors import ApiError
from tests import forking
from tests.helpers import until
from tests.server.harness import bearer, chat, endless, post, serving
from tests.support.client import fetch, metrics_reach
from tests.support.launch import SERVE
from tests.support.transports import CHAT, open_socket, pending

KEYS = """
admin_key = "root"
api_key = "plain"
[keys.web]
key = "w"
[keys.jobs]
key = "j"
tokens_per_minute = 60
max_running = 1
models = "tiny"
"""


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "tercet.toml").write_text(KEYS)
    return path


async def test_keys_share_no_prefixes_and_no_stored_responses(tiny, config):
    async def cached(key, **fields):
        _, reply = await post(server.port, chat("fox " * 20, **fields), CHAT, bearer(key))
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    async with serving(tiny, config=config) as server:
        keys = ["w", "plain", "w", "plain"]
        assert [await cached(key) for key in keys] == [False, False, True, True]
        assert [await cached("w", cache_salt=salt) for salt in "aba"] == [False, False, True]

        body = {"input": "Hi", "max_output_tokens": 2}
        stored = (await post(server.port, body, "/v1/responses", bearer("w")))[1]["id"]
        for key, found in ("plain", False), ("w", True):
            later = body | {"previous_response_id": stored}
            statuses = [(await post(server.port, later, "/v1/responses", bearer(key)))[0]]
            for method in "", "DELETE ":
                path = f"{method}/v1/responses/{stored}"
                statuses.append((await fetch(server.port, path, None, bearer(key))).status)
            assert statuses == ([200] * 3 if found else [400, 404, 404])


async def test_a_key_has_its_own_models_tokens_and_metrics(tiny, marked, config):
    async with serving(tiny, marked, config=config) as server:
        port, jobs = server.port, bearer("j")
        for path, field in ("/v1/models", "data"), ("/ui/status", "models"):
            counts = [len((await post(port, None, path, bearer(key)))[1][field]) for key in "jw"]
            assert counts == [1, 2]
        assert (await fetch(port, "/ui/status", None, bearer("root"))).status == 200
        assert (await fetch(port, "/v1/models", None, bearer("root"))).status == 401
        status, refusal = await post(port, chat(model=str(marked)), CHAT, jobs)
        assert (status, refusal["error"]["code"]) == (403, "model_not_allowed")

        status, reply = await post(port, chat(max_tokens=100), CHAT, jobs)
        assert (status, reply["usage"]["completion_tokens"]) == (200, 100)
        refused = await fetch(port, CHAT, chat(), jobs)
        assert (await refused.json())["error"]["code"] == "rate_limit_exceeded"
        assert (refused.status, int(refused.headers["retry-after"]) > 30) == (429, True)
        assert (await post(port, chat(model="tiny"), CHAT, bearer("w")))[0] == 200

        await until(lambda: not server.state._live)
        sample = server.state.metrics.registry.get_sample_value
        assert sample("tercet_key_tokens_total", {"key": "jobs", "kind": "completion"}) == 100
        assert sample("tercet_key_requests_total", {"key": "jobs", "outcome": "overloaded"}) == 1


async def test_a_caller_is_shown_only_its_own_models_and_use(tiny, marked, config):
    async def shown(path, key):
        response = await fetch(server.port, path, None, bearer(key))
        text = (await response.read()).decode()
        return response.status, [name for name in names if f'"{name}"' in text]

    names = "tiny", str(marked), "web", "jobs"
    async with serving(tiny, marked, config=config) as server:
        for key, model in ("w", str(marked)), ("j", "tiny"):
            assert (await post(server.port, chat(model=model), CHAT, bearer(key)))[0] == 200
        await until(lambda: not server.state._live)
        for key, models, keys in [
            ("j", ["tiny"], ["jobs"]),
            ("w", ["tiny", str(marked)], ["web"]),
            ("plain", ["tiny", str(marked)], []),
            ("root", ["tiny", str(marked)], ["web", "jobs"]),
        ]:
            assert await shown("/health", key) == await shown("/ui/status", key) == (200, models)
            assert await shown("/metrics", key) == (200, models + keys)
        for query in "", "?model=tiny", "?model=guess":
            for key in "", "wrong":
                report = await post(server.port, None, f"/health{query}", bearer(key))
                assert report == (200, {"status": "ready", "models": {}})
        assert await shown("/metrics", "") == await shown("/ui/status", "") == (401, [])
        _, refusal = await post(server.port, None, "/health?model=guess", bearer("j"))
        assert str(marked) not in refusal["error"]["message"]


async def test_a_new_secret_reaches_nothing_of_the_last_holder(tiny):
    def give(name, secret):
        server.state.keys.replace({name: KeySettings(key=SecretStr(secret))}, None)

    async def reaches(secret):
        _, reply = await post(server.port, chat("fox " * 20), CHAT, bearer(secret))
        found = await fetch(server.port, f"/v1/responses/{stored['id']}", None, bearer(secret))
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0, found.status == 200

    async with serving(tiny) as server:
        for name in "", "web":
            give(name, "first")
            body = {"input": "Hi", "max_output_tokens": 2}
            _, stored = await post(server.port, body, "/v1/responses", bearer("first"))
            assert [await reaches("first") for _ in "12"] == [(False, True), (True, True)]
            give(name, "second")
            assert await reaches("second") == (False, False)
            give(name, "first")  # as after a restart, when prefixes come from the disk
            assert await reaches("first") == (True, True)


@pytest.mark.parametrize(
    ("models", "allowed"),
    [('["claude-haiku"]', "a"), ('"a, c"', "ac"), ('["c/"]', "c"), ('["c", "team-*"]', "c")],
)
async def test_a_keys_models_are_named_as_a_request_names_them(tiny, config, models, allowed):
    text = f'on_demand = true\n[keys.web]\nkey = "w"\nmodels = {models}\n'
    for name, aliases in ("a", ["claude-*"]), ("b", ["*"]), ("c", []):
        text += f'[models.{name}]\nmodel = "{tiny}"\naliases = {aliases}\n'
    config.write_text(text)
    async with serving(config=config) as server:
        _, listed = await post(server.port, None, "/v1/models", bearer("w"))
        assert [card["id"] for card in listed["data"]] == [*allowed]
        for asked, model in ("claude-haiku", "a"), ("team-1", "b"), ("c", "c"):
            status, _ = await post(server.port, None, f"/v1/models/{asked}", bearer("w"))
            assert status == (200 if model in allowed else 403)


async def test_a_keys_tokens_come_back_at_its_rate(autojump_clock):
    key = Key("a", KeySettings(key=SecretStr("a"), tokens_per_minute=600))
    key.charge(599)
    key.check()
    key.charge(301)
    with pytest.raises(ApiError) as refusal:
        key.check()
    assert refusal.value.retry_after == 31
    await trio.sleep(31)
    key.check()


@pytest.mark.parametrize(
    ("path", "field"),
    [(CHAT, {"user": "b"}), (CHAT, {"user": 7}), ("/v1/messages", {"metadata": {"user_id": "b"}})],
)
async def test_a_user_is_a_client_of_its_own_and_gets_into_a_full_queue(tiny, steps, path, field):
    statuses = {}

    async def ask(name, body, path=CHAT):
        statuses[name] = (await post(server.port, body, path))[0]

    async with serving(tiny, max_running=1, max_waiting=2) as server:
        async with trio.open_nursery() as nursery:
            async with pending(server.port, "stream", endless(), small_window=True):
                with steps.held():
                    await steps.begun(1)
                    engine = server.manager.resolve(None).model.engine
                    for taken, name in enumerate(["older", "newer"], 2):
                        nursery.start_soon(ask, name, chat())
                        await until(lambda taken=taken: engine._admission.taken == taken)
                    await ask("one too many", chat())
                    nursery.start_soon(ask, "newcomer", chat(**field), path)
                    await until(lambda: len(engine._admission._tenants[""].by_user) == 2)
        await metrics_reach(server.port, lambda m: not m["kv_blocks_held"])
    assert statuses == {"older": 200, "newer": 429, "one too many": 429, "newcomer": 200}


async def test_sighup_rereads_the_keys_and_a_bad_file_changes_nothing(tiny, config):
    async def reread(text, event):
        config.write_text(text)
        count = len(server.events(event)) + 1
        server.process.send_signal(signal.SIGHUP)
        await trio.to_thread.run_sync(lambda: server.wait_for(event, count=count))
        return [(await post(server.port, chat(), CHAT, bearer(key)))[0] for key in ("w", "new")]

    with forking.launch([*SERVE, tiny, "--config", config]) as server:
        headers = [(b"authorization", b"Bearer w")]
        async with open_socket(server.port, extra_headers=headers) as socket:
            assert await reread("[keys", "the keys stay as they were") == [200, 401]
            await socket.send("a", chat())
            assert (await socket.ending())[1]["type"] == "done"
            assert await reread('[keys.web]\nkey = "new"', "reread the keys") == [401, 200]
            await socket.send("b", chat())
            assert (await socket.ending())[1]["error"]["code"] == "invalid_api_key"
        assert await reread("", "the keys stay as they were") == [401, 200]
        assert await reread("max_running = 1", "reread the keys") == [401, 401]
        assert (await post(server.port, chat()))[0] == 401
        assert server.events("request")[0]["key"] == "web"
