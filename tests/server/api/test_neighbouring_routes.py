"""The SDKs' routes beside those that generate: some work, and the rest say what to use."""

import pytest

from tests.chat_formats import CITY
from tests.server.harness import post, read_to_end
from tests.support.client import connect

WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
ITEMS = [
    {"role": "user", "content": "Go"},
    {"type": "function_call", "call_id": "c", "name": "weather", "arguments": '{"city": "Rome"}'},
    {"type": "function_call_output", "call_id": "c", "output": "Sunny"},
]


async def test_input_tokens_are_counted_as_a_response_counts_them(agent, script):
    script("Yes")
    responses, asked = agent.openai.responses, {"model": "tiny", "input": ITEMS, "tools": [WEATHER]}
    for _ in range(2):
        count = await responses.input_tokens.count(**asked, instructions="Be brief.")
        response = await responses.create(**asked, instructions="Be brief.")
        assert count.input_tokens == response.usage.input_tokens
        asked["previous_response_id"] = response.id


async def test_input_items_come_in_pages_with_the_earlier_turns(agent, script):
    script("Yes")
    responses = agent.openai.responses
    first = await responses.create(model="tiny", input=ITEMS)
    second = await responses.create(model="tiny", input="More", previous_response_id=first.id)
    items = [item async for item in responses.input_items.list(second.id, limit=2, order="asc")]
    assert [item.content[0].text for item in items if item.type == "message"] == [
        "Go",
        "Yes",
        "More",
    ]
    assert (items[1].arguments, items[2].output) == (ITEMS[1]["arguments"], "Sunny")
    assert (await responses.input_items.list(second.id)).data == items[::-1]
    for query, status in (f"{first.id}/input_items?after=x", 400), ("resp_0/input_items", 404):
        assert (await post(agent.port, None, f"/v1/responses/{query}"))[0] == status


@pytest.mark.parametrize(
    ("line", "status", "advice"),
    [
        ("POST /v1/files", 404, "tercet batch"),
        ("POST /v1/batches", 404, "tercet batch"),
        ("POST /v1/messages/batches", 404, "tercet batch"),
        ("POST /v1/responses/compact", 404, "summary"),
        ("POST /v1/responses/resp_1/cancel", 404, "close the connection"),
        ("DELETE /v1/models/org/tiny", 404, "tercet rm"),
        ("POST /api/create", 404, "--config"),
        ("POST /chat/completions", 404, "use /v1/chat/completions"),
        ("POST /v1/nothing", 404, "/v1/chat/completions"),
        ("PUT /v1/chat/completions", 405, "takes OPTIONS, POST"),
    ],
)
async def test_a_route_that_we_lack_is_refused_before_its_body(server, line, status, advice):
    head = f"{line} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {10**9}\r\n\r\n"
    async with await connect(server.port) as stream:
        await stream.send_all(head.encode())
        answer = (await read_to_end(stream)).decode()
    assert (answer.split()[1], advice in answer) == (str(status), True), answer
