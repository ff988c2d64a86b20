"""Other servers' fields are honoured or refused, on every route and at any depth."""

import pytest

from tercet_server.api.anthropic.request import MessagesRequest
from tercet_server.api.openai.chat import ChatRequest
from tercet_server.api.openai.completions import CompletionRequest
from tercet_server.api.openai.responses.request import ResponsesRequest
from tercet_server.http.errors import ApiError
from tests.server.harness import post
from tests.support.transports import CHAT, TEXT, open_socket

HI = {"role": "user", "content": "Hi"}
BODIES = {
    ChatRequest: {"messages": [HI]},
    CompletionRequest: {"prompt": "Hi"},
    ResponsesRequest: {"input": [HI]},
    MessagesRequest: {"messages": [HI]},
}
SCHEMA = {"type": "object", "properties": {"max_new_tokens": {"type": "string", "format": "date"}}}
AS_SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
every_route = pytest.mark.parametrize("route", BODIES)


def parse(route, fields):
    return route.parse(BODIES[route] | fields)[1]


@every_route
def test_other_names_mean_what_ours_do(route):
    three = {"max_tokens": 3}
    for theirs, ours in [
        ({"max_new_tokens": 3}, three),
        ({"max_output_tokens": 3}, three),
        ({"n_predict": 3, "max_tokens": 3}, three),
        ({"n_predict": -1, "max_tokens": 3}, three),
        ({"maxTokens": 3}, three),
        ({"extra_body": {"sampling_params": {"max_new_tokens": 3}}}, three),
        ({"options": {"num_predict": 3, "stop": ["a"]}}, three | {"stop": "a"}),
        ({"generationConfig": {"maxOutputTokens": 3, "topK": 4}}, three | {"top_k": 4}),
        ({"parameters": {"do_sample": False}}, {"temperature": 0}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ({"do_sample": False, "options": {"temperature": 0.7}}, {"temperature": 0}),
        ({"stop_sequences": ["a"]}, {"stop": "a"}),
        ({"stop": "a", "stop_strings": ["a"]}, {"stop": "a"}),
        ({"stop": ["a"], "stop_sequence": "a"}, {"stop": "a"}),
        ({"repeat_penalty": 1.2, "random_seed": 5}, {"repetition_penalty": 1.2, "seed": 5}),
        ({"no_stop_trim": True}, {"include_stop_str_in_output": True}),
        ({"format": "json"}, {"response_format": {"type": "json_object"}}),
        ({"format": SCHEMA}, AS_SCHEMA),
        ({"response_format": {"schema": SCHEMA}}, AS_SCHEMA),
        ({"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}, AS_SCHEMA),
        ({"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}, AS_SCHEMA),
    ]:
        assert parse(route, theirs).sampling == parse(route, ours).sampling, theirs
        assert parse(route, ours).sampling != parse(route, {}).sampling


@every_route
def test_what_cannot_be_honoured_gets_a_400_with_our_name(route):
    for fields, param, ours in [
        ({"typical_p": 0.5}, "typical_p", "top_p"),
        ({"options": {"mirostat": 2}}, "options.mirostat", "temperature"),
        ({"num_beams": 4}, "num_beams", "beam search"),
        ({"max_length": 9}, "max_length", "max_tokens"),
        ({"max_new_tokens": 0}, "max_tokens", "at least 1"),
        ({"max_new_tokens": 3, "max_completion_tokens": 9}, "max_new_tokens", "max_completion"),
        ({"stop": "a", "stop_strings": ["b"]}, "stop_strings", "contradicts stop"),
        ({"generation_config": {"response_schema": SCHEMA}}, "generation_config.", "response_f"),
        ({"structured_outputs": {"whitespace_pattern": " "}}, "structured_outputs.white", "JSON"),
        ({"response_format": {"max_new_tokens": 3}}, "response_format.max_new", "max_tokens"),
        ({"stream_options": {"options": {"stop": "a"}}}, "stream_options.options.stop", "top"),
        ({"response_format": {"type": "json_object", "value": SCHEMA}}, "value", "schema"),
        ({"system_prompt": "Be brief."}, "system_prompt", "system message"),
        ({"detokenize": False}, "detokenize", "return_token_ids"),
    ]:
        with pytest.raises(ApiError, match=ours) as refusal:
            parse(route, fields)
        assert (refusal.value.status, refusal.value.param.startswith(param)) == (400, True)


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (ChatRequest, {"verbosity": "low"}, "verbosity"),
        (ChatRequest, {"system": "Be brief."}, "system"),
        (ChatRequest, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (ChatRequest, {"reasoning": {"budget_tokens": 5}}, "reasoning.budget_tokens"),
        (ChatRequest, {"messages": [HI | {"images": ["aGk="]}]}, "messages[0].images"),
        (ChatRequest, {"messages": [{"role": "user", "parts": ["a"]}, HI]}, "messages[0].parts"),
        (ChatRequest, {"tools": [{"name": "f", "inputSchema": SCHEMA}]}, "tools[0].inputSchema"),
        (CompletionRequest, {"think": False}, "think"),
        (CompletionRequest, {"top_logprobs": 2}, "top_logprobs"),
        (MessagesRequest, {"instructions": "Be brief."}, "instructions"),
        (MessagesRequest, {"messages": [HI | {"tool_calls": [{}]}]}, "messages[0].tool_calls"),
        (ResponsesRequest, {"echo": True}, "echo"),
    ],
)
def test_a_field_of_another_api_is_refused_where_it_would_be_lost(route, fields, param):
    with pytest.raises(ApiError) as refusal:
        parse(route, fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)


@every_route
def test_neutral_and_unknown_fields_pass_and_are_noted(route):
    neutral = {
        "typical_p": 1,
        "mirostat": 0,
        "mirostat_tau": 5,
        "k": "v",
        "num_beams": 1,
        "length_penalty": 1.2,
        "context": {"a": 1},
    }
    nested = {
        "options": {"keep_alive": 5},
        "stream_options": {"mine": 1},
        "trace": {"n_predict": 1},
    }
    quiet = {"do_sample": True, "bad_words": [], "format": "", "metadata": {"max_new_tokens": 1}}
    parsed = parse(route, neutral | nested | quiet)
    assert parsed.sampling == parse(route, {}).sampling
    assert {*parsed.common.ignored} == {
        *neutral,
        "options.keep_alive",
        "stream_options.mine",
        "trace",
    }


def test_unknown_fields_in_messages_and_tools_are_noted_once_each():
    message = {"role": "user", "content": [{"text": "Hi", "format": "plain"}], "id": 1}
    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "mine": 1}}]
    parsed = parse(ChatRequest, {"messages": [message] * 100, "tools": tools})
    expected = ["messages[].content[].format", "messages[].id", "tools[].mine"]
    assert sorted(parsed.common.ignored) == expected


def test_a_level_of_think_is_an_effort_and_parts_may_repeat_the_content():
    for theirs, ours in [
        ({"think": "high"}, {"reasoning_effort": "high"}),
        ({"messages": [HI | {"parts": [{"type": "text", "text": "Hi"}]}]}, {}),
    ]:
        assert parse(ChatRequest, theirs).prompts == parse(ChatRequest, ours).prompts


def test_a_flood_of_unknown_fields_is_refused_but_not_a_long_history_with_a_few():
    flood = {f"field{number}": 1 for number in range(1001)}
    for fields in flood, {"options": flood}, {"reasoning": flood}, {"messages": [HI | flood]}:
        with pytest.raises(ApiError, match="more than 1000 unknown fields"):
            parse(ChatRequest, fields)
    assert parse(ChatRequest, {"messages": [HI | {"id": 1, "createdAt": 2}] * 2000})


async def test_a_server_applies_the_table_on_every_transport(server):
    limited = {"max_new_tokens": 3, "ignore_eos": True}
    for path, body in zip(
        [CHAT, TEXT, "/v1/responses", "/v1/messages"], BODIES.values(), strict=True
    ):
        usage = (await post(server.port, body | limited, path))[1]["usage"]
        assert usage.get("completion_tokens", usage.get("output_tokens")) == 3
    async with open_socket(server.port) as socket:
        await socket.send("a", BODIES[ChatRequest] | limited)
        assert (await socket.ending())[1]["usage"]["completion_tokens"] == 3
        await socket.send("b", BODIES[ChatRequest] | {"tfs_z": 0.5})
        assert (await socket.ending())[1]["error"]["param"] == "tfs_z"
