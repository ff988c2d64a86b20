"""Every route tells its client which keywords of a schema were not enforced."""

import json

from trio_websocket import open_websocket_url

from tercet_engine import BlockingEngine, JsonSchema, Sampling
from tests.server.harness import chat, events
from tests.support.client import fetch

SCHEMA = {"type": "object", "properties": {"a": {"const": [1, 1], "uniqueItems": True}}}
SCHEMA |= {"required": ["a"], "additionalProperties": False}
FORMAT = {"type": "json_schema", "name": "f", "schema": SCHEMA, "strict": False}
NAMED = ["uniqueItems at properties.a"]
CHAT = chat(response_format={"type": "json_schema", "json_schema": FORMAT}, max_tokens=200)
RESPONSE = {"model": "tiny", "input": "a", "text": {"format": FORMAT}}


async def test_chat_and_text_completions_name_them_once(server):
    text = {"prompt": "a", "response_format": CHAT["response_format"], "max_tokens": 200}
    for path, body in ("/v1/chat/completions", CHAT), ("/v1/completions", text):
        response = await fetch(server.port, path, body)
        assert response.headers["x-unenforced-keywords"] == "uniqueItems"
        assert (await response.json())["unenforced"] == NAMED
        first, *rest = await events(server.port, body, path)
        assert first["unenforced"] == NAMED
        assert not any("unenforced" in chunk for chunk in rest)
    response = await fetch(server.port, "/v1/chat/completions", chat(guided_json={"const": 1}))
    assert "x-unenforced-keywords" not in response.headers
    assert "unenforced" not in await response.json()


async def test_the_sdks_show_them_in_responses_and_messages(agent):
    assert (await agent.openai.responses.create(**RESPONSE)).unenforced == NAMED
    async with agent.openai.responses.stream(**RESPONSE) as stream:
        assert (await stream.get_final_response()).unenforced == NAMED
    request = {"model": "tiny", "max_tokens": 200, "messages": CHAT["messages"]}
    request |= {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}}
    in_tool = [f"{NAMED[0]} in the tool f"]
    assert (await agent.anthropic.messages.create(**request)).unenforced == in_tool
    async with agent.anthropic.messages.stream(**request) as stream:
        assert stream.response.headers["x-unenforced-keywords"] == "uniqueItems"
        assert (await stream.get_final_message()).unenforced == in_tool


async def test_a_websockets_last_message_names_them(server):
    async def last(path, message, kind):
        async with open_websocket_url(f"ws://127.0.0.1:{server.port}{path}") as socket:
            await socket.send_message(json.dumps(message))
            while (event := json.loads(await socket.get_message()))["type"] != kind:
                assert event["type"] != "error", event
        return event

    done = await last("/v1/chat/ws", CHAT | {"type": "chat", "id": 1}, "done")
    assert done["unenforced"] == NAMED
    done = await last("/v1/responses", RESPONSE | {"type": "response.create"}, "response.completed")
    assert done["response"]["unenforced"] == NAMED


def test_a_python_reply_names_them(tiny):
    with BlockingEngine(tiny) as engine:
        reply = engine.generate("a", Sampling(constraint=JsonSchema(SCHEMA, strict=False)))
    assert [*reply.unenforced] == NAMED
