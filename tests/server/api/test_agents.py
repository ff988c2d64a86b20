"""What coding agents send, and what they need back, in all three APIs."""

import json
import threading

import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from tercet_server.api.common import rendering
from tests.chat_formats import CITY, TEMPLATES, hermes
from tests.server.harness import events, post, serving
from tests.support.client import fetch, open_request
from tests.support.transports import open_socket

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
ASK = [{"role": "user", "content": "Go"}]
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
LONG = 'one "line"\n' * 8
BROKEN = "data:image/png;base64,AAAA"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


async def response_events(agent, **fields):
    stream = await agent.openai.responses.create(model="tiny", stream=True, **fields)
    return [EVENT.validate_python(event.to_dict()) async for event in stream]


@pytest.fixture
def slow_steps(steps, monkeypatch):
    """So that the reader keeps up, and each token is a piece."""
    monkeypatch.setenv("TERCET_SPECULATE", "off")
    steps.before = lambda plan: threading.Event().wait(0.003)


async def test_a_call_names_its_namespace_and_a_hosted_tool_is_left_out(agent, script):
    def namespace(name, *tools):
        return {"type": "namespace", "name": name, "description": f"All of {name}.", "tools": tools}

    clock = {"type": "function", "name": "clock"}
    tools = [
        namespace("north", WEATHER, clock),
        namespace("south", WEATHER),
        {"type": "web_search"},
    ]
    script(f"{hermes('south.weather', city='Rome')}\n{hermes('clock')}")
    first = await agent.openai.responses.create(model="tiny", input="Go", tools=tools)
    names = [(call.namespace, call.name) for call in first.output]
    assert names == [("south", "weather"), ("north", "clock")]
    assert "All of north." in agent.last_prompt()
    assert "web_search" not in agent.last_prompt()
    await agent.openai.responses.create(model="tiny", input=[*ASK, *first.output], tools=tools)
    assert hermes("south.weather", city="Rome") in agent.last_prompt()

    only = {"type": "allowed_tools", "mode": "auto", "tools": [WEATHER | {"namespace": "south"}]}
    body = {"input": "Go", "tools": tools, "tool_choice": only, "parallel_tool_calls": False}
    assert (await post(agent.port, body, RESPONSES))[1]["output"][0]["namespace"] == "south"
    added = {"type": "additional_tools", "role": "developer", "tools": tools}
    again = await agent.openai.responses.create(model="tiny", input=[added, added, *ASK])
    assert [(call.namespace, call.name) for call in again.output] == names

    hosted = {"messages": ASK, "tools": [{"type": "web_search_20250305", "name": "search"}]}
    assert (await post(agent.port, hosted, MESSAGES))[0] == 200
    demanded = hosted | {"tool_choice": {"type": "tool", "name": "search"}}
    status, reply = await post(agent.port, demanded, MESSAGES)
    assert (status, "hosted tool" in reply["error"]["message"]) == (400, True)


@pytest.mark.usefixtures("slow_steps")
async def test_a_custom_tool_takes_free_text_within_its_grammar(agent, script):
    patch = {"type": "custom", "name": "patch"}
    script(hermes("patch", input=LONG))
    found = await response_events(agent, input="Go", tools=[patch])
    [call] = found[-1].response.output
    deltas = [e.delta for e in found if e.type == "response.custom_tool_call_input.delta"]
    assert (call.type, call.input, "".join(deltas)) == ("custom_tool_call", LONG, LONG)
    assert len(deltas) > 1

    output = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "applied"}
    patch["format"] = {"type": "grammar", "syntax": "regex", "definition": 'a/"[0-9]'}
    choice = {"type": "custom", "name": "patch"}
    reply = await agent.openai.responses.create(
        model="tiny",
        input=[*ASK, call, output],
        tools=[patch],
        tool_choice=choice,
        reasoning={"effort": "none"},
    )
    assert reply.output[0].input[:-1] == 'a/"'
    assert (
        f"{hermes('patch', input=LONG)}<|im_end|><|im_start|>tool\napplied" in agent.last_prompt()
    )


@pytest.mark.usefixtures("slow_steps")
@pytest.mark.parametrize("max_tokens", [70, 500])
async def test_arguments_stream_and_a_call_that_is_cut_off_is_never_complete(
    agent, script, max_tokens
):
    script(hermes("weather", city=LONG))
    is_whole = max_tokens == 500
    ask = {"model": "tiny", "messages": ASK, "max_tokens": max_tokens, "stream": True}

    def check(fragments):
        assert len(fragments) > 1
        whole = json.dumps({"city": LONG})
        assert whole.startswith("".join(fragments))
        assert ("".join(fragments) == whole) is is_whole

    stream = await agent.openai.chat.completions.create(**ask, tools=[WEATHER])
    choices = [chunk.choices[0] async for chunk in stream]
    check([call.function.arguments for c in choices for call in c.delta.tool_calls or []])
    assert choices[-1].finish_reason == ("tool_calls" if is_whole else "length")
    assert not any(choice.delta.content for choice in choices)

    found = await response_events(agent, input="Go", tools=[WEATHER], max_output_tokens=max_tokens)
    check([e.delta for e in found if e.type == "response.function_call_arguments.delta"])
    assert [item.status for item in found[-1].response.output] == [found[-1].response.status]
    assert any(e.type == "response.function_call_arguments.done" for e in found) is is_whole

    tools = [{"name": "weather", "input_schema": CITY}]
    found = [event async for event in await agent.anthropic.messages.create(**ask, tools=tools)]
    check([e.delta.partial_json for e in found if e.type == "content_block_delta"])
    assert found[-2].delta.stop_reason == ("tool_use" if is_whole else "max_tokens")


async def test_a_streamed_call_that_turns_out_malformed_is_not_offered_to_be_run(agent, script):
    script(
        f"{hermes('weather', city=LONG).replace('}}', ' oops')}\n{hermes('weather', city='Oslo')}"
    )
    found = await response_events(agent, input="Go", tools=[WEATHER])
    calls = [item for item in found[-1].response.output if item.type == "function_call"]
    assert [call.status for call in calls] == ["incomplete", "completed"]
    chunks = await events(agent.port, {"messages": ASK, "tools": [WEATHER]})
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    async with agent.anthropic.messages.stream(
        model="tiny", max_tokens=500, messages=ASK, tools=[WEATHER]
    ) as stream:
        assert (await stream.get_final_message()).stop_reason == "max_tokens"


@pytest.mark.parametrize(
    ("path", "expected"), [(RESPONSES, "response.in_progress"), (MESSAGES, "ping")]
)
async def test_a_stream_that_waits_sends_events(server, steps, monkeypatch, path, expected):
    monkeypatch.setattr(rendering, "PING_SECONDS", 0.01)
    body = {"messages": ASK, "input": "Go", "max_tokens": 1, "stream": True}
    with steps.held():
        async with open_request(server.port, path, body) as response:
            assert await response.head() == 200
            kinds = [(await anext(response))["type"] for _ in range(4)]
    assert kinds[1:] == [expected] * 3


async def test_so_does_the_chat_socket(server, steps, monkeypatch):
    monkeypatch.setattr(rendering, "PING_SECONDS", 0.01)
    with steps.held():
        async with open_socket(server.port) as socket:
            await socket.send("a", {"messages": ASK})
            assert [(await socket.receive())["delta"] for _ in range(2)] == [{"content": ""}] * 2


def image_in(path, url):
    if path == MESSAGES:
        return {"type": "image", "source": {"type": "url", "url": url}}
    return {"type": "image_url" if path == CHAT else "input_image", "image_url": url}


@pytest.mark.parametrize("model", ["tiny", "seeing"])
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
async def test_what_the_model_cannot_take_is_refused_only_while_it_is_new(
    tiny, seeing, steps, model, path
):
    def body(*messages):
        return {"input" if path == RESPONSES else "messages": messages, "max_tokens": 1}

    later = {"role": "assistant", "content": "Well."}, {"role": "user", "content": "Forget it."}
    parts = [image_in(path, BROKEN), image_in(path, "https://example.invalid/a.png")]
    async with serving(tiny if model == "tiny" else seeing) as server:
        engine = server.manager.resolve(None).model.engine
        for part in *parts, {"type": "input_audio"}, {"type": "document", "source": {"data": "AA"}}:
            attached = {"role": "user", "content": [part]}
            assert (await post(server.port, body(attached), path))[0] == 400
            assert (await post(server.port, body(attached, *later), path))[0] == 200
            assert "cannot take" in await engine.detokenize(steps.plans[-1][0].request.prompt)


async def test_every_kind_of_result_and_item_reaches_the_prompt_or_leaves_a_note(agent):
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "open"}]}
    document = {"type": "document", "source": {"type": "text", "data": "plum"}}
    pdf = {"type": "document", "source": {"type": "base64", "data": "AA"}}
    result = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [document, image_in(MESSAGES, BROKEN)],
    }
    items = [{"type": "web_search_call"}, {"type": "function_call_output", "output": {"pear": 1}}]
    legacy = [
        {"role": "assistant", "function_call": {"name": "open", "arguments": "{}"}},
        {"role": "function", "name": "open", "content": "fig"},
    ]
    for path, fields, expected in [
        (
            MESSAGES,
            {"messages": [*ASK, use, {"role": "user", "content": [result, pdf]}]},
            ["plum", "[An image"],
        ),
        (RESPONSES, {"input": [*ASK, *items]}, ["it: web_search_call]", '{"pear": 1}']),
        (CHAT, {"messages": [*ASK, *legacy]}, [hermes("open"), "tool\nfig"]),
    ]:
        assert (await post(agent.port, fields | {"max_tokens": 1}, path))[0] == 200
        assert all(text in agent.last_prompt() for text in expected)


async def test_the_prefix_cache_survives_a_billing_line_and_late_system_messages(marked, tmp_path):
    picky = (
        "{{ raise_exception('late') if messages[1:] | selectattr('role', 'eq', 'system') | list }}"
    )
    (template := tmp_path / "template.jinja").write_text(picky + TEMPLATES["hermes"])
    messages, seen = [], 0
    async with serving(marked, chat_template=template) as server:
        for turn in range(4):
            system = [f"x-anthropic-billing-header: cch={turn};", "Work with care. " * 20]
            messages += [
                {"role": "user", "content": f"{turn}? " * 40},
                {"role": "system", "content": "Tick."},
            ]
            body = {
                "system": system,
                "messages": messages,
                "max_tokens": 1,
                "cache_control": {"type": "ephemeral"},
            }
            usage = (await post(server.port, body, MESSAGES))[1]["usage"]
            assert seen - usage["cache_read_input_tokens"] < 16
            seen = usage["input_tokens"] + usage["cache_read_input_tokens"]
            messages.append({"role": "assistant", "content": "Done."})


async def test_the_card_names_the_format_and_a_request_may_keep_tokens_as_text(
    agent, marked_tokenizer
):
    assert (await (await fetch(agent.port, "/v1/models/tiny")).json())["chat_format"] == "hermes"
    end = marked_tokenizer.eos_token_id
    for body, own in (
        ({"prompt": "<|im_end|>"}, 0),
        ({"messages": [{"role": "user", "content": "<|im_end|>"}]}, 1),
    ):
        for mode, count in ("parse", own + 1), ("text", own):
            _, reply = await post(agent.port, body | {"special_tokens": mode}, "/tokenize")
            assert reply["tokens"].count(end) == count
