"""The Messages API, through Anthropic's SDK and against its types."""

import anthropic
import pydantic
import pytest
import trio
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent

from tercet_server.api.common.transcript import signature_of
from tests.chat_formats import CITY, hermes
from tests.server.harness import post, serving

PATH = "/v1/messages"
ASK = {"model": "tiny", "max_tokens": 200, "messages": [{"role": "user", "content": "Weather?"}]}
TOOLS = [{"name": "weather", "input_schema": CITY}, {"name": "clock", "input_schema": {}}]
CALLS = f"<think>Hm.</think>One moment.\n{hermes('weather', city='Oslo')}\n{hermes('clock')}"
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def gist(message):
    fields = ("type", "thinking", "signature", "text", "name", "input")
    return [[getattr(b, f) for f in fields if f in b.to_dict()] for b in message.content]


async def test_a_tool_loop_whole_and_streamed(agent, script):
    script(CALLS)
    messages, ask = agent.anthropic.messages, ASK | {"tools": TOOLS, "system": "Be brief."}
    whole = Message.model_validate((await messages.create(**ask)).to_dict())
    assert gist(whole) == [
        ["thinking", "Hm.", signature_of("Hm.")],
        ["text", "One moment."],
        ["tool_use", "weather", {"city": "Oslo"}],
        ["tool_use", "clock", {}],
    ]
    async with messages.stream(**ask) as stream:
        streamed = await stream.get_final_message()
    assert (gist(streamed), streamed.stop_reason) == (gist(whole), "tool_use")
    assert streamed.usage.to_dict() == whole.usage.to_dict()
    count = await messages.count_tokens(**{k: v for k, v in ask.items() if k != "max_tokens"})
    assert count.input_tokens == whole.usage.input_tokens

    events = [
        EVENT.validate_python(e.to_dict()) async for e in await messages.create(**ask, stream=True)
    ]
    assert [(e.type, getattr(e, "index", None)) for e in events if "block_delta" not in e.type] == [
        ("message_start", None),
        *((f"content_block_{verb}", index) for index in range(4) for verb in ("start", "stop")),
        *(("message_delta", None), ("message_stop", None)),
    ]

    script("It is sunny.")
    weather, clock = (block.id for block in streamed.content[2:])
    results = [
        {
            "type": "tool_result",
            "tool_use_id": weather,
            "content": [{"type": "text", "text": "sun"}],
        },
        {"type": "tool_result", "tool_use_id": clock, "content": "stopped", "is_error": True},
        {"type": "text", "text": "So?", "cache_control": {"type": "ephemeral"}},
    ]
    turns = [
        {"role": "assistant", "content": streamed.content},
        {"role": "user", "content": results},
    ]
    last = await messages.create(**ask | {"messages": ASK["messages"] + turns})
    assert (gist(last), last.stop_reason) == ([["text", "It is sunny."]], "end_turn")
    prompt = agent.last_prompt().replace("<|im_end|><|im_start|>", "|")
    assert CALLS.replace(".\n<", ".<") + "|tool\nsun|tool\nError: stopped|user\nSo?|" in prompt
    usage = last.usage
    assert usage.cache_read_input_tokens > 0
    assert usage.input_tokens + usage.cache_read_input_tokens == len(agent.last_prompt_ids())


async def test_the_tool_runner_is_told_to_send_the_whole_conversation(agent, script):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Get the weather."""
        script("It is sunny.")
        return f"sun in {city}"

    def run():
        with anthropic.Anthropic(base_url=agent.anthropic.base_url, api_key="unused") as client:
            return client.beta.messages.tool_runner(**ASK, tools=[weather]).until_done()

    script(hermes("weather", city="Oslo"))
    assert (await trio.to_thread.run_sync(run)).content[0].text == "It is sunny."
    assert all(text in agent.last_prompt() for text in ("Weather?", "sun in Oslo"))
    status, reply = await post(agent.port, ASK | {"thread": {"type": "create"}}, PATH)
    assert (status, reply["error"]["details"]) == (
        400,
        {"error_code": "thread_unsupported_request"},
    )


async def test_stops_limits_choices_and_a_begun_reply(agent, script):
    async def create(**fields):
        return await agent.anthropic.messages.create(**ASK | fields)

    script("<think>xxxx</think>One END two")
    stopped = await create(stop_sequences=["END"], thinking={"type": "enabled", "budget_tokens": 3})
    assert (gist(stopped)[0][1], stopped.stop_reason) == ("xx", "stop_sequence")
    assert stopped.stop_sequence == "END"
    assert (await create(max_tokens=2)).stop_reason == "max_tokens"
    assert gist(await create(thinking={"type": "adaptive", "display": "omitted"}))[0][1] == ""
    forced = await create(
        tools=TOOLS, tool_choice={"type": "tool", "name": "clock"}, thinking={"type": "disabled"}
    )
    assert gist(forced) == [["tool_use", "clock", {}]]
    script(" is blue.")
    begun = await create(messages=[*ASK["messages"], {"role": "assistant", "content": "The sky"}])
    assert (gist(begun), agent.last_prompt()[-8:]) == ([["text", " is blue."]], "\nThe sky")
    [card] = (await agent.anthropic.models.list()).data
    assert ModelInfo.model_validate(card.to_dict()).id == "tiny"


async def test_errors_have_this_apis_shape(tiny, steps):
    image = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    key = {"x-api-key": "secret"}
    async with serving(tiny, api_key="secret", max_body_bytes=5000) as server:
        for fields, headers, status, kind, complaint in [
            ({}, {}, 401, "authentication_error", "key"),
            ({"model": "other"}, key, 404, "not_found_error", "tiny"),
            ({"system": "a" * 5000}, key, 413, "request_too_large", "5000"),
            ({"messages": image}, key, 400, "invalid_request_error", "messages[0].content[0]"),
            ({"tools": [{"type": "bash_20250124"}]}, key, 400, "invalid_request_error", "bash"),
            ({"mcp_servers": [{}]}, key, 400, "invalid_request_error", "mcp_servers"),
        ]:
            got, reply = await post(server.port, ASK | fields, PATH, headers)
            assert (got, reply["type"], reply["error"]["type"]) == (status, "error", kind)
            assert complaint in reply["error"]["message"]
        steps.before = lambda plan: 1 / (len(plan[0].output) < 3)
        url = f"http://127.0.0.1:{server.port}"
        async with anthropic.AsyncAnthropic(base_url=url, auth_token="secret") as client:
            stream = await client.messages.create(**ASK, stream=True, extra_body={"min_tokens": 9})
            with pytest.raises(anthropic.APIStatusError, match="api_error"):
                [event async for event in stream]


class Place(pydantic.BaseModel):
    city: str


def test_a_real_models_reply_is_parsed(smol_server, smol):
    question = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    url = f"http://127.0.0.1:{smol_server.port}"
    with anthropic.Anthropic(base_url=url, api_key="unused") as client:
        reply = client.messages.parse(
            model=smol,
            max_tokens=40,
            messages=question,
            output_format=Place,
            extra_body={"temperature": 0},
        )
    assert reply.parsed_output == Place(city="Paris")
