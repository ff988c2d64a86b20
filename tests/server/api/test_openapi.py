import jsonschema
import pytest

from tests.server.harness import chat
from tests.support.client import fetch


async def test_every_route_is_described_and_each_body_has_its_schema(server):
    document = await (await fetch(server.port, "/openapi.json")).json()
    operations = {(m, p): each for p, its in document["paths"].items() for m, each in its.items()}
    assert {("get", "/v1/models/{name}"), ("delete", "/admin/requests/{name}")} < set(operations)
    for (method, path), operation in operations.items():
        assert operation["summary"], path
        assert ("requestBody" in operation) == (method == "post" or path == "/api/delete"), path

    def check(path, body):
        schema = operations["post", path]["requestBody"]["content"]["application/json"]["schema"]
        jsonschema.validate(body, {**schema, "components": document["components"]})

    function = {"name": "f", "parameters": {"type": "object"}}
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    history = [{"role": "assistant", "tool_calls": [call]}]
    for path, body in [
        ("/v1/chat/completions", chat(stop="a", tool_choice="auto", logit_bias={"1": 2})),
        ("/v1/chat/completions", chat([{"type": "text", "text": "a"}], stop=["a"])),
        ("/v1/chat/completions", chat(tools=[{"type": "function", "function": function}])),
        ("/v1/chat/completions", {"messages": history, "response_format": {"type": "json_object"}}),
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/responses", {"input": "a"}),
        ("/v1/responses", {"input": [{"role": "user", "content": "a"}]}),
        ("/v1/messages", chat(system="a")),
        ("/v1/embeddings", {"input": ["a", [1]]}),
        ("/v1/rerank", {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1}),
        ("/admin/models", {"model": "a", "lora": ["b=c"]}),
    ]:
        check(path, body)
    for body in {}, chat(temperature="hot"), {"messages": [{"role": "nobody"}]}:
        with pytest.raises(jsonschema.ValidationError):
            check("/v1/chat/completions", body)
