"""Untidy requests give the clean request's reply, and bad ones a 4xx that names the field."""

import gzip
import json
import zlib
from contextlib import suppress

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet_server.api.openai.chat import ChatRequest
from tercet_server.api.openai.completions import CompletionRequest
from tests.forking import launch
from tests.server.harness import answer, chat, events, post, serving
from tests.support.client import fetch
from tests.support.launch import SERVE
from tests.support.transports import CHAT, TEXT, open_socket

FIELDS = sorted({*ChatRequest.model_fields, *CompletionRequest.model_fields})


def said(role, content):
    return {"role": role, "content": content}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def history(*messages):
    return {"messages": [*messages, said("user", "go")]}


async def test_untidy_fields_give_the_clean_reply(server):
    nulls = {name: None for name in [*FIELDS, "tools", "echo"] if name not in chat()}
    for untidy, clean in [
        (nulls, {}),
        ({"user": "u", "store": False, "metadata": {"a": [1]}, "new_field": 1}, {}),
        ({"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}}, {}),
        ({"stop": "", "logit_bias": [], "stream_options": {"include_usage": None}}, {}),
        ({"model": "", "best_of": 1, "top_k": 0, "stop": [None]}, {}),
        ({"model": " tiny/ ", "top_k": 10**30, "seed": 1 + 2**64}, {}),
        ({"max_tokens": None, "max_completion_tokens": 12.0, "temperature": "1"}, {}),
        ({"top_k": 1e30, "logit_bias": {"5": None}, "stop_token_ids": [None]}, {}),
        ({"temperature": 1e-40}, {"temperature": 0}),
        ({"top_p": 0}, {"temperature": 0}),
        ({"logit_bias": {"70": 1e308}}, {"logit_bias": {"70": 100}}),
        ({"stop": "e"}, {"stop": ["e"]}),
        (history(said("user", parts("a ", "b", "c"))), history(said("user", "a b\nc"))),
        (history(said("developer", parts("be brief"))), history(said("system", "be brief"))),
        (history(said("User", "a") | {"name": None}), history(said("user", "a"))),
        (history(said("assistant", None)), history(said("assistant", ""))),
        (history({"role": "assistant", "tool_calls": []}), history(said("assistant", ""))),
        (history(said("user", "cut \ud83d")), history(said("user", "cut \ufffd"))),
    ]:
        reply = await answer(server.port, chat() | untidy)
        assert reply == await answer(server.port, chat() | clean), untidy


async def test_untidy_encodings_headers_and_urls_give_the_clean_reply(server):
    body = chat("café\tau lait")
    clean, text = await answer(server.port, body), json.dumps(body, ensure_ascii=False, indent=1)
    for data, headers in [
        (text.encode("utf-8-sig"), {"content-type": "application/x-www-form-urlencoded"}),
        (text.encode("utf-16"), {"content-type": "text/plain"}),
        (text.encode("utf-16-be"), {"content-type": 'Application/JSON; Charset="UTF-16"'}),
        (text.encode(), {"content-encoding": "UTF-8"}),
        (text.encode(), {"content-type": "application/json; charset=iso-8859-1"}),
        (text.replace("\n", "\r\n").replace("\\t", "\t").encode(), {"expect": "100-continue"}),
        (gzip.compress(text.encode()), {"content-encoding": "GZIP"}),
        (zlib.compress(text.encode()), {"content-encoding": "deflate"}),
        (text.encode(), {"authorization": "Bearer ", "x-note": "\xff", "cookie": "=;;"}),
    ]:
        assert await answer(server.port, data, CHAT, headers) == clean, headers
    for path in f"{CHAT}/", "//v1//chat/completions", f"{CHAT}?v=%ff", f"http://localhost{CHAT}":
        assert await answer(server.port, body, path) == clean, path


async def test_a_reply_of_ours_is_accepted_in_the_history(server):
    for fields in {"max_tokens": 200}, {"ignore_eos": False, "logit_bias": {"2": 100}}:
        [choice], _ = await answer(server.port, chat(**fields))
        await answer(server.port, chat() | history(said("user", "hi"), choice["message"]))


@pytest.mark.parametrize("max_tokens", [-1, 100_000, 10**40, 1e30])
async def test_a_cap_past_the_context_means_the_room_that_is_left(tiny, max_tokens):
    async with serving(tiny, max_context=100, default_max_tokens=5) as server:
        _, reply = await post(server.port, chat(max_tokens=max_tokens))
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["stop_reason"]) == (100, "context")


@pytest.mark.parametrize("path", [CHAT, TEXT])
async def test_a_stream_adds_up_to_the_whole_reply(server, path):
    body = chat(prompt=["a", "b"], n=2, max_tokens=80, logprobs=True, return_token_ids=True)
    choices, _ = await answer(server.port, body, path)
    streamed = [chunk["choices"][0] for chunk in await events(server.port, body, path)]
    assert len(choices) == (2 if path == CHAT else 4)
    for whole in choices:
        own = [choice for choice in streamed if choice["index"] == whole["index"]]
        if path == CHAT:
            assert (
                "".join(c["delta"].get("content", "") for c in own) == whole["message"]["content"]
            )
        else:
            assert "".join(choice["text"] for choice in own) == whole["text"]
        assert [token for c in own for token in c.get("token_ids", [])] == whole["token_ids"]
        for key, values in whole["logprobs"].items():
            pieces = [choice["logprobs"][key] or [] for choice in own if choice["logprobs"]]
            assert [value for piece in pieces for value in piece] == (values or [])


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
BAD = [
    ({"messages": []}, "messages"),
    ({"messages": None}, "messages"),
    ({"messages": "hi"}, "messages"),
    ({"messages": ["hi"]}, "messages[0]"),
    ({"messages": [said("robot", "a")]}, "messages[0].role"),
    ({"messages": [said("user", 5)]}, "messages[0].content"),
    ({"messages": [said("user", None)]}, "messages[0].content"),
    ({"messages": [said("user", [{"type": "text"}])]}, "messages[0].content[0].text"),
    ({"messages": [said("user", [IMAGE])]}, "messages"),
    ({"messages": [said("user", [{"type": "input_audio"}])]}, "messages[0].content[0]"),
    (history({"role": "assistant", "tool_calls": [{}]}), "messages[0].tool_calls[0].function.name"),
    ({"messages": [said("user", "a")] * 10_001}, "messages"),
    ({"prompt": ""}, "prompt"),
    ({"prompt": []}, "prompt"),
    ({"prompt": ["a", ""]}, "prompt"),
    ({"prompt": [5, 10**6]}, "prompt"),
    ({"prompt": [[5], [-1]]}, "prompt"),
    ({"prompt": [5, "a"]}, "prompt"),
    ({"prompt": [True]}, "prompt"),
    ({"prompt": ["a"] * 9, "n": 128}, "prompt"),
    ({"prompt": "a", "logprobs": 21}, "logprobs"),
    ({"echo": True}, "echo"),
    ({"prompt": "a", "tools": [tool("f")]}, "tools"),
    ({"prompt": "a", "suffix": "z"}, "suffix"),
    ({"stop_token_ids": [10**30]}, "stop_token_ids"),
    ({"logit_bias": {"999999": 1}}, "logit_bias"),
    ({"logit_bias": {"the": 1}}, "logit_bias.the"),
    ({"logit_bias": {"5": float("nan")}}, "logit_bias"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": float("nan")}, "temperature"),
    ({"temperature": "warm"}, "temperature"),
    ({"top_p": 1.5}, "top_p"),
    ({"top_k": -2}, "top_k"),
    ({"min_p": 2}, "min_p"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"presence_penalty": 1e308}, "presence_penalty"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_completion_tokens": -2}, "max_completion_tokens"),
    ({"min_tokens": 13}, "min_tokens"),
    ({"n": 0}, "n"),
    ({"n": 10**9}, "n"),
    ({"best_of": 3}, "best_of"),
    ({"top_logprobs": 21}, "top_logprobs"),
    ({"stop": ["a"] * 257}, "stop"),
    ({"stop_token_ids": [5] * 257}, "stop_token_ids"),
    ({"logit_bias": dict.fromkeys(range(4097), 1)}, "logit_bias"),
    ({"stop": "a" * 1025}, "stop"),
    ({"stop": [1]}, "stop[0]"),
    ({"deadline_seconds": 0}, "deadline_seconds"),
    ({"deadline_seconds": float("nan")}, "deadline_seconds"),
    ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
    ({"tools": [{"type": "function"}]}, "tools[0].name"),
    ({"tools": [{"type": "web_search"}]}, "tools[0]"),
    ({"tools": [tool("a b")]}, "tools"),
    ({"tools": [tool("f"), tool("f")]}, "tools"),
    ({"tools": [tool("f", parameters={"type": "string"})]}, "tools"),
    ({"tools": [tool("f", parameters={"required": "city"})]}, "tools"),
    ({"tools": [tool("f", parameters={"not": {"required": ["a"]}}, strict=True)]}, "tools"),
    ({"tools": [tool("f")], "tool_choice": tool("g")}, "tool_choice"),
    ({"tools": [tool("f")], "tool_choice": "sometimes"}, "tool_choice"),
    ({"functions": [{"name": "f"}]}, "functions"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"response_format": {"type": "json_schema"}}, "response_format"),
    ({"response_format": {"type": "xml"}}, "response_format"),
    ({"response_format": {"json_schema": {"schema": {"type": "text"}}}}, "response_format"),
    ({"guided_json": {"type": "array", "uniqueItems": True}}, "guided_json"),
    ({"guided_json": {"format": "isbn", "x-guidance": {"lenient": True}}}, "guided_json"),
    ({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, "guided_json"),
    ({"guided_json": "{"}, "guided_json"),
    ({"guided_choice": []}, "guided_choice"),
    ({"structured_outputs": {"regex": "(a"}}, "structured_outputs.regex"),
    ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
    ({"prompt_logprobs": 0}, "prompt_logprobs"),
    ({"bad_words": ["a"]}, "bad_words"),
    ({"grammar": 'root ::= "a"'}, "grammar"),
    ({"thinking_token_budget": -2}, "thinking_token_budget"),
]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_bad_field_gets_a_400_that_names_it(server, stream):
    for fields, param in BAD:
        path = TEXT if "prompt" in fields else CHAT
        status, reply = await post(server.port, chat(stream=stream) | fields, path)
        assert (status, reply["error"]["param"]) == (400, param), reply
        assert param in reply["error"]["message"]
        assert reply["error"]["type"] == "invalid_request_error"
    assert server.statistics.steps == 0


async def test_a_body_that_cannot_be_read_gets_an_error_that_says_why(server):
    zipped = {"content-encoding": "gzip"}
    for body, headers, status, complaint in [
        (b"", {}, 400, "not valid JSON"),
        (b'{"messages": [}', {}, 400, "line 1 column 15"),
        (b"[]", {}, 400, "must be a JSON object"),
        (b'{"a": "caf\xe9"}', {}, 400, "not UTF-8"),
        (b'{"a": "caf\xe9"}', {"content-type": "text/plain; charset=latin1"}, 400, "not UTF-8"),
        (b'{"n": %s}' % (b"9" * 5000), {}, 400, "not valid JSON"),
        (b'{"a": %s}' % (b"[" * 65 + b"]" * 65), {}, 400, "more than 64 levels"),
        (b"[" * 100_000, {}, 400, "more than 64 levels"),
        (b"[]," * 600_000, {}, 400, "more than 500000"),
        (b"{}", zipped, 400, "not valid gzip"),
        (gzip.compress(b"{}")[:-4], zipped, 400, "one whole stream"),
        (gzip.compress(b"{") + gzip.compress(b"}"), zipped, 400, "one whole stream"),
        (gzip.compress(b" " * 6 * 10**7, 1), zipped, 413, "52428800 bytes"),
        (b"1," * 5_000_000, {}, 400, "commas"),
        (b"{}", {"content-encoding": "br"}, 415, "br is not supported"),
        (chat("word " * 10**6), {}, 400, "at least"),
        (history(*(said("system", f"{n:>700}.") for n in range(9999))), {}, 400, "at least"),
    ]:
        got, reply = await post(server.port, body, CHAT, headers)
        assert (got, complaint in reply["error"]["message"]) == (status, True), reply


async def test_a_wrong_route_or_method_gets_an_error_of_the_same_shape(server):
    status, reply = await post(server.port, chat(), "/chat/completions")
    assert (status, CHAT in reply["error"]["message"]) == (404, True)
    status, reply = await post(server.port, None, "/v1/chat/ws")
    assert (status, "takes a WebSocket" in reply["error"]["message"]) == (400, True)
    response = await fetch(server.port, CHAT)
    assert (response.status, response.headers["allow"]) == (405, "OPTIONS, POST")


async def test_a_chat_template_file_replaces_the_models(tiny, tmp_path):
    (tmp_path / "plain.jinja").write_text("{{ messages[0].content }}\r\n", "utf-8-sig")
    async with serving(tiny, chat_template=tmp_path / "plain.jinja") as server:
        [by_chat], _ = await answer(server.port, chat("a fox", return_token_ids=True))
        [by_text], _ = await answer(server.port, chat(prompt="a fox", return_token_ids=True), TEXT)
    assert by_chat["token_ids"] == by_text["token_ids"]


WORDS = st.sampled_from([*FIELDS, "role", "content", "type", "text", "user", "tools", "5", "-1"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | WORDS
JSON = st.recursive(
    SCALARS | st.sampled_from([2**31, 2**63, 10**400, 0.5, 2]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
MESSAGES = st.lists(
    st.fixed_dictionaries({"role": st.sampled_from(["user", "system"]), "content": JSON}),
    max_size=2,
)


def test_generated_json_never_gets_a_500(tiny):
    async def check(body):
        for path in CHAT, TEXT:
            response = await fetch(server.port, path, body)
            assert response.status in (200, 400, 404, 504), await response.read()
            assert b'"server_error"' not in await response.read() or response.status == 504
        async with open_socket(server.port) as socket:
            await socket.send("a", {k: v for k, v in body.items() if k not in ("type", "id")})
            _, last = await socket.ending()
            with suppress(KeyError):
                assert last["error"]["code"] not in ("internal_error", "generation_failed")

    @settings(max_examples=400)
    @given(st.dictionaries(WORDS, JSON, max_size=2) | st.fixed_dictionaries({"messages": MESSAGES}))
    def generated(fields):
        trio.run(check, chat(prompt="a", max_tokens=2) | fields)

    with launch([*SERVE, tiny, "--max-context", "64"]) as server:
        generated()
        assert "Traceback" not in server.output
