"""The Responses API, through the official SDK and against its types."""

import json

import openai
import pydantic
import pytest
import trio
from openai.types.responses import Response, ResponsesServerEvent, ResponseStreamEvent

from tests.chat_formats import CITY, hermes
from tests.helpers import until
from tests.server.harness import answer, busy, chat, post
from tests.support.client import idle, metrics_reach, open_request
from tests.support.transports import open_socket

PATH = "/v1/responses"
TOOLS = [{"type": "function", "name": "weather", "parameters": CITY}]
CALL = f"<think>Hm.</think>One moment.\n{hermes('weather', city='Oslo')}"
ENDLESS = {"input": "a", "max_output_tokens": 30_000, "ignore_eos": True}
SSE_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
SOCKET_EVENT = pydantic.TypeAdapter(ResponsesServerEvent)


def gist(response):
    return [
        (item.name, item.arguments) if item.type == "function_call" else item.content[0].text
        for item in response.output
    ]


async def test_a_stream_has_its_events_in_order_and_adds_up_to_the_whole(agent, script):
    script(CALL)
    ask = {"model": "tiny", "input": "Weather?", "tools": TOOLS, "top_logprobs": 1}
    whole = await agent.openai.responses.create(**ask)
    Response.model_validate(whole.to_dict())
    assert gist(whole) == ["Hm.", "One moment.", ("weather", '{"city": "Oslo"}')]
    async with agent.openai.responses.stream(**ask) as stream:
        assert gist(await stream.get_final_response()) == gist(whole)

    stream = await agent.openai.responses.create(**ask, stream=True)
    events = [SSE_EVENT.validate_python(event.to_dict()) async for event in stream]
    kinds = [event.type.removeprefix("response.") for event in events]
    text = (
        "output_item.added content_part.added {0}.delta {0}.done content_part.done output_item.done"
    )
    assert [kind for kind, after in zip(kinds, [*kinds[1:], ""], strict=True) if kind != after] == [
        *("created", "in_progress"),
        *text.format("reasoning_text").split(),
        *text.format("output_text").split(),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done"),
        *("output_item.done", "completed"),
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    first, last = events[0].response, events[-1].response
    assert (first.id, first.output, last.status) == (last.id, [], "completed")
    assert [e.item for e in events if e.type.endswith("item.done")] == last.output
    assert all(e.item_id == last.output[e.output_index].id for e in events if hasattr(e, "item_id"))
    assert last.usage.output_tokens_details.reasoning_tokens == 3
    for response in whole, last:
        assert "".join(t.token for t in response.output[1].content[0].logprobs) == "One moment."


async def test_every_way_of_giving_the_history_makes_the_prompt_that_chat_does(agent, script):
    script(CALL)
    create, ask = agent.openai.responses.create, {"model": "tiny", "tools": TOOLS}
    first = await create(input="Weather?", instructions="Not kept.", **ask)
    call = first.output[-1]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sun"}
    question = {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]}
    calls = [{"id": "a", "function": {"name": "weather", "arguments": call.arguments}}]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "reasoning": "Hm.", "content": "One moment.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "sun"},
    ]
    await answer(agent.port, chat(messages=messages, tools=TOOLS))
    expected = agent.last_prompt()
    script("It is sunny.")
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for history in [
        {"previous_response_id": first.id, "input": [result]},
        {"input": [question, *first.output, result]},
        {"input": [question, *references, result]},
    ]:
        last = await create(instructions="Be brief.", **history, **ask)
        assert (last.output_text, agent.last_prompt()) == ("It is sunny.", expected)

    assert await agent.openai.responses.retrieve(last.id) == last
    await agent.openai.responses.delete(first.id)
    await create(previous_response_id=last.id, input="Thanks.", **ask)
    unstored = await create(input="a", store=False, **ask)
    for gone in first, unstored:
        with pytest.raises(openai.BadRequestError, match="was not found"):
            await create(previous_response_id=gone.id, input="a", **ask)
        with pytest.raises(openai.NotFoundError):
            await agent.openai.responses.retrieve(gone.id)


async def test_a_reply_that_was_cut_off_is_incomplete(agent, script):
    script("One two three.")
    stream = await agent.openai.responses.create(
        model="tiny", input="a", max_output_tokens=3, stream=True
    )
    *_, last = [SSE_EVENT.validate_python(event.to_dict()) async for event in stream]
    assert (last.type, last.response.status) == ("response.incomplete", "incomplete")
    assert last.response.incomplete_details.reason == "max_output_tokens"
    assert last.response.output[0].status == "incomplete"


async def test_logprobs_are_bounded(server):
    _, reply = await post(server.port, ENDLESS | {"top_logprobs": 19}, PATH)
    assert (reply["status"], reply["usage"]["output_tokens"]) == ("incomplete", 1000)


async def test_a_stream_that_fails_says_so(agent, steps):
    steps.before = lambda plan: 1 / (len(plan[0].output) < 3)
    async with open_request(agent.port, PATH, ENDLESS | {"stream": True}) as stream:
        *_, error, failed = [SSE_EVENT.validate_python(event) async for event in stream]
    assert (error.type, error.code) == ("error", "generation_failed")
    assert (failed.type, failed.response.error.code) == ("response.failed", "server_error")


async def test_what_we_lack_is_refused_by_name(server):
    image = {"role": "user", "content": [{"type": "input_image", "file_id": "file_1"}]}
    for fields, param in [
        ({"input": []}, "input"),
        ({"input": [image]}, "input[0].content[0]"),
        ({"input": [{"id": "msg_1"}]}, "input[0].id"),
        ({"input": "a" * 40_000}, "input"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 5}}}}, "text.format"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        *(({name: 2}, name) for name in ("background", "conversation", "prompt", "n")),
    ]:
        status, reply = await post(server.port, {"input": "a", "stream": True} | fields, PATH)
        assert (status, reply["error"]["param"]) == (400, param), reply


async def test_the_sdks_websocket_keeps_a_conversation_that_is_not_stored(agent, script):
    def converse(client):
        def turn(**fields):
            socket.response.create(model="tiny", tools=TOOLS, store=False, **fields)
            for event in socket:
                SOCKET_EVENT.validate_python(event.to_dict())
                if event.type in ("response.completed", "error"):
                    return event
            raise AssertionError("the socket closed")

        with client, client.responses.connect() as socket:
            script(CALL)
            warm = turn(input="Weather?", generate=False).response
            first = turn(input=[], previous_response_id=warm.id).response
            assert (warm.output, gist(first)[-1]) == ([], ("weather", '{"city": "Oslo"}'))
            refused = turn(input="a", previous_response_id="resp_none")
            assert (refused.status, refused.error.code) == (400, "previous_response_not_found")
            with pytest.raises(openai.BadRequestError):
                client.responses.create(model="tiny", input="a", previous_response_id=first.id)
            script("It is sunny.")
            result = {"type": "function_call_output", "call_id": "a", "output": "sun"}
            return turn(input=[result], previous_response_id=first.id).response

    client = openai.OpenAI(base_url=agent.openai.base_url, api_key="unused")
    last = await trio.to_thread.run_sync(converse, client)
    assert last.output_text == "It is sunny."
    assert all(text in agent.last_prompt() for text in ("Weather?", "Oslo", "tool\nsun"))
    await until(lambda: agent.state.store.size == 0)


async def test_lanes_take_turns_run_beside_each_other_and_can_be_cancelled(server):
    async def send(kind, **fields):
        await socket.connection.send_message(json.dumps({"type": f"response.{kind}", **fields}))

    async def next_of(*kinds):
        while (event := await socket.receive())["type"].removeprefix("response.") not in kinds:
            pass
        SOCKET_EVENT.validate_python(event)
        return event.get("stream_id"), event.get("response")

    async with open_socket(server.port, PATH) as socket:
        await send("create", **ENDLESS)
        await send("create", **ENDLESS | {"max_output_tokens": 1})
        await send("create", temperature="hot")
        await send("create", **ENDLESS, stream_id="b")
        created = dict([await next_of("created"), await next_of("created")])
        await send("steer", stream_id="b")
        assert await next_of("error", "created", "incomplete") == ("b", None)
        await send("cancel", response_id=created["b"]["id"])
        lane, response = await next_of("incomplete", "created")
        assert (lane, response["status"]) == ("b", "cancelled")
        await send("cancel")
        statuses = [(await next_of("incomplete"))[1]["status"] for _ in range(2)]
        assert (statuses, server.statistics.blocks_held) == (["cancelled", "incomplete"], 0)
        assert (await socket.receive())["error"]["param"] == "temperature"
        await send("create", **ENDLESS)
        await metrics_reach(server.port, busy)
    await metrics_reach(server.port, idle)


class Place(pydantic.BaseModel):
    city: str


def test_a_real_models_reply_is_parsed(client, smol):
    question = "What is the capital of France? Answer in JSON."
    reply = client.responses.parse(model=smol, input=question, text_format=Place, temperature=0)
    assert reply.output_parsed == Place(city="Paris")
    assert reply.text.format.name == "Place"
