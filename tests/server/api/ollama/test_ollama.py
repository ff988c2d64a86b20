"""Ollama's API, through its own client."""

import json
import math
import threading
from contextlib import asynccontextmanager

import ollama
import pytest
import trio

from tercet_server.api.common import rendering
from tests.chat_formats import CITY, hermes
from tests.helpers import until
from tests.local_hub import MODEL, local_hub
from tests.server.harness import answer, bearer, chat, post, serving
from tests.support.client import open_request
from tests.vision import picture, saved

ASK = [{"role": "user", "content": "the fox"}]
SHORT = {"num_predict": 12, "seed": 1, "ignore_eos": True}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}


@asynccontextmanager
async def client_of(server, key=None):
    url, headers = f"http://127.0.0.1:{server.port}", key and bearer(key)
    async with ollama.AsyncClient(url, headers=headers) as client:
        yield client


async def lines(port, path, body):
    async with open_request(port, path, body) as response:
        text = await response.read()
    assert (response.status, response.headers["content-type"]) == (200, "application/x-ndjson")
    return [*map(json.loads, text.splitlines())]


async def test_a_chat_is_the_same_whole_streamed_and_in_openais_api(server):
    [expected], prompt_tokens = await answer(server.port, chat())
    tuning = {"num_ctx": 2, "num_gpu": 1, "num_thread": 1, "mirostat": 0, "tfs_z": 1, "num_keep": 4}
    async with client_of(server) as client:
        whole = await client.chat("tiny:latest", ASK, options=SHORT | tuning, top_logprobs=2)
    assert (whole.model, whole.message.content) == ("tiny:latest", expected["message"]["content"])
    assert (whole.done_reason, whole.prompt_eval_count, whole.eval_count) == (
        "length",
        prompt_tokens,
        12,
    )
    assert whole.total_duration > whole.eval_duration > 0 < whole.prompt_eval_duration
    assert len(whole.logprobs[0].top_logprobs) == 2
    *parts, last = await lines(server.port, "/api/chat", {"messages": ASK, "options": SHORT})
    assert "".join(part["message"]["content"] for part in parts) == whole.message.content
    assert (last["done"], last["eval_count"], {part["done"] for part in parts}) == (
        True,
        12,
        {False},
    )


async def test_tools_and_thinking_go_both_ways(agent, script):
    script(f"<think>Hm.</think>{hermes('weather', city='Rome')}\n{hermes('weather', city='Oslo')}")
    async with client_of(agent) as client:
        first = await client.chat("tiny", ASK, tools=[WEATHER], think=True)
        calls = [call.function.arguments for call in first.message.tool_calls]
        assert (first.message.thinking, first.done_reason) == ("Hm.", "stop")
        assert calls == [{"city": "Rome"}, {"city": "Oslo"}]
        parts = await lines(agent.port, "/api/chat", {"messages": ASK, "tools": [WEATHER]})
        streamed = [c["function"] for p in parts for c in p["message"].get("tool_calls", ())]
        assert [(each["index"], each["arguments"]) for each in streamed] == [*enumerate(calls)]
        result = {"role": "tool", "tool_name": "weather", "content": "Sunny"}
        history = [*ASK, first.message, result, result | {"content": ""}]
        second = await client.chat("tiny", history, tools=[WEATHER], think=False)
    assert not second.message.thinking
    assert all(text in agent.last_prompt() for text in (hermes("weather", city="Oslo"), "Sunny"))


async def test_generate_takes_a_system_prompt_a_context_a_format_and_raw_text(agent, script):
    async with client_of(agent) as client:
        shaped = await client.generate("tiny", "Go", format={"enum": [[1]]}, think=False)
        assert json.loads(shaped.response) == [1]
        script("Ada")
        first = await client.generate("tiny", "Who?", system="Be brief.")
        await client.generate("tiny", "Why?", context=first.context)
        turns = [
            "system",
            "Be brief.",
            "user",
            "Who?",
            "assistant",
            "Ada",
            "user",
            "Why?",
            "assistant",
        ]
        assert (
            agent.last_prompt().replace("<|im_end|>", " ").replace("<|im_start|>", "").split()
            == " ".join(turns).split()
        )
        assert (await client.generate("tiny", "Go", raw=True)).context is None
        assert agent.last_prompt() == "Go"


async def test_an_image_is_bare_base64(seeing):
    async with serving(seeing) as server, client_of(server) as client:
        replies = [
            await client.generate("tiny", "the fox", images=images, options=SHORT)
            for images in ([], [saved(picture(1))], [saved(picture(2))])
        ]
        same = await client.chat("tiny", [ASK[0] | {"images": [saved(picture(2))]}], options=SHORT)
        assert "vision" in (await client.show("tiny")).capabilities
    assert len({reply.response for reply in replies}) == 3
    assert same.message.content == replies[2].response


@pytest.mark.parametrize(
    ("fields", "status", "complaint"),
    [
        ({"options": {"mirostat": 2}}, 400, "options.mirostat"),
        ({"options": {"typical_p": 0.5}}, 400, "options.typical_p"),
        ({"template": "{{ .System }}"}, 400, "--chat-template"),
        ({"context": [1, 50000]}, 400, "context is not from this server"),
        ({"raw": True, "system": "a"}, 400, "system"),
        ({"suffix": "a"}, 400, "fill-in-the-middle"),
        ({"keep_alive": "5 minutes"}, 400, "keep_alive"),
        ({"prompt": "fox " * 99, "options": {"num_ctx": 8}}, 400, "too long"),
        ({"model": "llama3"}, 404, "served: tiny"),
    ],
)
async def test_an_error_is_one_string_with_its_status(tiny, fields, status, complaint):
    async with serving(tiny, max_context=64) as server:
        found, body = await post(server.port, {"prompt": "a"} | fields, "/api/generate")
    assert (found, complaint in body["error"]) == (status, True), body


async def test_options_have_ollamas_meaning(server, steps):
    async def sampling(**options):
        body = {"prompt": "a", "stream": False, "options": {"num_predict": 1} | options}
        assert (await post(server.port, body, "/api/generate"))[0] == 200
        return steps.plans[-1][0].request.sampling

    assert (await sampling(seed=-1)).seed != (await sampling(seed=-1)).seed
    assert (await sampling(repeat_penalty=1.1)).repeat_last_n == 64
    found = await sampling(repeat_penalty=1.2, repeat_last_n=8, top_k=3, stop=["x"])
    assert (found.repetition_penalty, found.repeat_last_n, found.top_k, found.stop) == (
        1.2,
        8,
        3,
        ("x",),
    )


async def test_options_override_a_models_defaults_and_keep_its_window(tiny, steps):
    defaults = {"seed": 7, "max_tokens": 2, "repeat_last_n": 9, "repetition_penalty": 1.5}
    async with serving(tiny, defaults=defaults, max_context=64) as server:
        options = {"seed": -1, "num_predict": -1, "presence_penalty": 1, "repeat_penalty": 0}
        body = {"prompt": "a", "stream": False, "options": options | {"ignore_eos": True}}
        _, reply = await post(server.port, body, "/api/generate")
    assert reply["prompt_eval_count"] + reply["eval_count"] == 64
    used = steps.plans[-1][0].request.sampling
    assert (used.seed != 7, used.repeat_last_n, used.repetition_penalty) == (True, 9, 1.5)


async def test_a_quiet_stream_has_only_json_and_a_disconnect_cancels(server, steps, monkeypatch):
    monkeypatch.setattr(rendering, "PING_SECONDS", 0.01)
    steps.before = lambda plan: threading.Event().wait(0.05)
    parts = await lines(
        server.port, "/api/generate", {"prompt": "a", "options": SHORT | {"num_predict": 2}}
    )
    assert (parts[0]["response"], parts[0]["done"]) == ("", False)
    for stream in True, False:
        body = {"messages": ASK, "stream": stream, "options": SHORT | {"num_predict": -2}}
        async with open_request(server.port, "/api/chat", body):
            await until(lambda: server.statistics.blocks_held)
        await until(lambda: not (server.statistics.blocks_held or server.live_requests))


async def test_keys_and_the_origin_check_apply(tiny, server):
    foreign = {"origin": "https://example.com"}
    assert (await post(server.port, {"prompt": "a"}, "/api/generate", foreign))[0] == 403
    async with serving(tiny, api_key="k") as keyed:
        status, body = await post(keyed.port, None, "/api/tags")
        assert (status, body["error"].startswith("an API key")) == (401, True)
        assert (await post(keyed.port, None, "/api/tags", bearer("k")))[0] == 200


async def test_show_loads_nothing_and_keep_alive_reaches_only_models_on_demand(marked, server):
    async def loaded():
        return [each.model for each in (await client.ps()).models]

    async with serving(marked, on_demand=True, max_context=99) as lazy, client_of(lazy) as client:
        shown = await client.show("tiny:latest")
        assert shown.capabilities == ["completion", "tools", "thinking"]
        assert shown.template.endswith("{# .Tools #}")
        assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 99
        [listed] = (await client.list()).models
        assert (listed.model, listed.size > 0, await loaded()) == ("tiny:latest", True, [])
        assert (await client.generate("tiny", keep_alive="1h30m")).done_reason == "load"
        assert 5300 < next(iter(lazy.manager)).seconds_left <= 5400
        assert await loaded() == ["tiny:latest"]
        assert (await client.chat("tiny", [], keep_alive=0)).done_reason == "unload"
        assert await loaded() == []
        await client.chat("tiny", ASK, options=SHORT, keep_alive="0s")
        await until(lambda: not next(iter(lazy.manager)).holds_memory)
    async with client_of(server) as client:
        await client.chat("tiny", ASK, options=SHORT, keep_alive=0)
        await client.generate("tiny", keep_alive=0)
        assert await loaded() == ["tiny:latest"]


async def test_embeddings_are_cut_only_as_asked(minilm):
    long = "fox " * 600
    async with serving(minilm) as server, client_of(server) as client:
        found = await client.embed("tiny", ["a cat", long], dimensions=64)
        assert [round(math.hypot(*each), 4) for each in found.embeddings] == [1, 1]
        older = (await client.embeddings("tiny", "a cat")).embedding
        assert older == pytest.approx((await client.embed("tiny", "a cat")).embeddings[0], abs=1e-6)
        assert (await client.show("tiny")).capabilities == ["embedding"]
        assert len((await client.embed("tiny", ["a"] * 2100, dimensions=2)).embeddings) == 2100
        with pytest.raises(ollama.ResponseError, match="too long"):
            await client.embed("tiny", long, truncate=False)
        refused = await post(server.port, {"input": long}, "/v1/embeddings")
        assert "--truncate-inputs" in refused[1]["error"]["message"]
    async with serving(minilm, truncate_inputs=True) as server:
        assert (await post(server.port, {"input": long}, "/v1/embeddings"))[1]["usage"][
            "total_tokens"
        ] == 256
        assert (await post(server.port, {"input": long, "truncate": False}, "/v1/embeddings"))[
            0
        ] == 400


async def test_pull_and_delete_need_the_admin_key(tiny, tmp_path, monkeypatch):
    with local_hub(tiny, tmp_path, monkeypatch) as hub:
        async with (
            serving(tiny, admin_key="root") as server,
            client_of(server) as user,
            client_of(server, "root") as admin,
        ):
            for call, command in (user.pull, "pull"), (user.delete, "rm"):
                with pytest.raises(ollama.ResponseError, match=f"`tercet {command} {MODEL}`.*403"):
                    await call(MODEL)
            assert not hub.requests
            *_, last = [each.status async for each in await admin.pull(MODEL, stream=True)]
            assert (last, (await user.chat(MODEL, ASK, options=SHORT)).eval_count) == (
                "success",
                12,
            )
            assert (await admin.delete(MODEL)).status == "success"
            assert [each.model for each in (await user.list()).models] == ["tiny:latest"]
            assert not [*tmp_path.glob("models--*")]


async def test_langchains_chat_model_calls_tools(agent, script):
    from langchain_ollama import ChatOllama

    def ask():
        url = f"http://127.0.0.1:{agent.port}"
        model = ChatOllama(model="tiny", base_url=url, validate_model_on_init=True, reasoning=True)
        with model._client:
            return model.bind_tools([WEATHER]).invoke("Go")

    script(f"<think>Hm.</think>{hermes('weather', city='Rome')}")
    reply = await trio.to_thread.run_sync(ask)
    assert [call["args"] for call in reply.tool_calls] == [{"city": "Rome"}]
    assert reply.additional_kwargs["reasoning_content"] == "Hm."
