"""Tools, reasoning and constraints in chat completions, through the official SDK."""

import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.chat_formats import CITY, hermes
from tests.server.harness import answer, chat
from tests.support.transports import open_socket

ASK = [{"role": "user", "content": "Weather in Oslo?"}]
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]
CALLS = f"<think>Hm.</think>One moment.\n{hermes('weather', city='Oslo')}\n{hermes('clock')}"


def gist(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
    return message.reasoning_content, message.content, calls, choice.finish_reason


async def test_a_tool_loop_whole_and_streamed(agent, script):
    script(CALLS)
    create, ask = agent.openai.chat.completions.create, {"model": "tiny", "tools": TOOLS}
    whole = await create(messages=ASK, **ask)
    ChatCompletion.model_validate(whole.to_dict())
    calls = [("weather", '{"city": "Oslo"}'), ("clock", "{}")]
    assert gist(whole.choices[0]) == ("Hm.", "One moment.", calls, "tool_calls")
    assert whole.usage.completion_tokens_details.reasoning_tokens == 3

    async with agent.openai.chat.completions.stream(messages=ASK, n=2, **ask) as stream:
        chunks = [event.chunk async for event in stream if event.type == "chunk"]
        streamed = await stream.get_final_completion()
    assert [gist(choice) for choice in streamed.choices] == [gist(whole.choices[0])] * 2
    chunks = [ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in chunks]
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert sorted(delta.index for delta in deltas) == [0, 0, 1, 1]
    assert len({delta.id for delta in deltas}) == 4

    script("It is sunny.")
    message = streamed.choices[0].message
    results = [{"role": "tool", "tool_call_id": c.id, "content": "sun"} for c in message.tool_calls]
    last = await create(messages=[*ASK, message, *results], **ask)
    assert last.choices[0].message.content == "It is sunny."
    assert CALLS.replace(".\n<", ".<") + "<|im_end|><|im_start|>tool\nsun" in agent.last_prompt()


async def test_each_tool_choice(agent, script):
    async def names(**fields):
        reply = await agent.openai.chat.completions.create(
            model="tiny", messages=ASK, tools=TOOLS, seed=1, max_tokens=300, **fields
        )
        return [call.function.name for call in reply.choices[0].message.tool_calls or []]

    script(CALLS)
    assert await names(tool_choice="none") == []
    assert "weather" in agent.last_prompt()
    assert await names(parallel_tool_calls=False) == ["weather"]
    assert await names(tool_choice=TOOLS[1]) == ["clock"]
    allowed = {"mode": "required", "tools": TOOLS[1:]}
    assert set(await names(tool_choice={"type": "allowed_tools", "allowed_tools": allowed})) == {
        "clock"
    }


async def test_reasoning_can_be_capped_or_switched_off(agent, script):
    async def thought(**fields):
        [choice], _ = await answer(agent.port, chat(max_tokens=7, **fields))
        return choice["message"].get("reasoning")

    script("<think>xxxxxx")
    assert await thought(reasoning_effort="high") == "xxxxxx"
    assert await thought(thinking_token_budget=3) == "xx"
    assert await thought(reasoning={"max_tokens": 3}) == "xx"
    assert await thought(enable_thinking=False) is None
    assert await thought(thinking={"type": "disabled"}) is None
    assert await thought(reasoning_effort="none") is None
    assert agent.last_prompt().endswith("<think></think>")
    for name in "reasoning", "reasoning_content":
        await thought(messages=[*ASK, {"role": "assistant", name: "Before."}, *ASK])
        assert "<think>Before.</think>" in agent.last_prompt()


async def test_the_chat_socket_carries_calls(agent, script):
    script(CALLS)
    async with open_socket(agent.port) as socket:
        await socket.send("a", {"messages": ASK, "tools": TOOLS})
        names = []
        while (message := await socket.receive())["type"] == "delta":
            names += [call["function"]["name"] for call in message["delta"].get("tool_calls", [])]
    assert (names, message["finish_reason"]) == (["weather", "clock"], "tool_calls")


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
async def test_every_spelling_of_a_constraint(server, path):
    schema = {"enum": [7]}
    for fields in [
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "n", "schema": schema},
            }
        },
        {"response_format": {"type": "json_object", "schema": schema}},
        {"structured_outputs": {"json": schema, "regex": None}},
        {"structured_outputs": {"regex": "7"}},
        {"structured_outputs": {"choice": ["7"]}},
        {"guided_json": '{"const": 7}'},
        {"guided_regex": "^7$", "response_format": {"type": "text"}},
        {"guided_choice": ["7"]},
        {"json_schema": schema},
        {"regex": "7"},
    ]:
        body = chat(**fields) | ({"prompt": "a"} if path == "/v1/completions" else {})
        [choice], _ = await answer(server.port, body, path)
        text = choice["text"] if "text" in choice else choice["message"]["content"]
        assert (text, choice["finish_reason"]) == ("7", "stop"), fields


class Place(pydantic.BaseModel):
    city: str
    inhabitants: int


def test_a_real_model_is_parsed_and_calls_a_tool(client, smol):
    ask = {"model": smol, "temperature": 0, "max_tokens": 80}
    question = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    parsed = client.chat.completions.parse(messages=question, response_format=Place, **ask)
    assert parsed.choices[0].message.parsed.city == "Paris"
    free = client.chat.completions.create(
        messages=question, response_format={"type": "json_object"}, **ask
    )
    assert "Paris" in str(pydantic.TypeAdapter(dict).validate_json(free.choices[0].message.content))

    ask["tools"] = TOOLS[:1]
    first = client.chat.completions.create(messages=ASK, tool_choice=TOOLS[0], **ask).choices[0]
    [call] = first.message.tool_calls
    assert (call.function.arguments, first.message.content) == ('{"city": "Oslo"}', None)
    result = {"role": "tool", "tool_call_id": call.id, "content": "It is snowing."}
    last = client.chat.completions.create(
        messages=[*ASK, first.message, result], tool_choice="none", **ask
    )
    assert "snow" in last.choices[0].message.content
