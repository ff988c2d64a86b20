"""What evaluation and load tools use."""

from tercet_server.requests import scope as request_scope
from tests.server.harness import answer, chat, events, post
from tests.support.client import fetch
from tests.support.transports import TEXT


async def test_a_batch_of_prompts_is_scored(server, monkeypatch):
    prompts = [list(range(40, 140)), [50], list(range(40, 75))]
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    choices, _ = await answer(server.port, body, TEXT)
    streamed = [chunk["choices"][0] for chunk in await events(server.port, body, TEXT)]
    for prompt, choice in zip(prompts, choices, strict=True):
        scores = choice["logprobs"]
        assert {len(values) for values in scores.values()} == {len(prompt) + 1}
        assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
        rows = zip(scores["tokens"], scores["token_logprobs"], scores["top_logprobs"], strict=True)
        assert all(top[token] == logprob < 0 for token, logprob, top in list(rows)[1:])
        own = [piece for piece in streamed if piece["index"] == choice["index"]]
        assert "".join(piece["text"] for piece in own) == choice["text"]
        assert {key: [v for p in own for v in p["logprobs"][key]] for key in scores} == scores
    assert (
        choices[2]["logprobs"]["token_logprobs"][:35]
        == choices[0]["logprobs"]["token_logprobs"][:35]
    )

    [only], _ = await answer(server.port, body | {"prompt": "the é fox", "max_tokens": 0}, TEXT)
    assert (only["text"], only["logprobs"]["text_offset"][-1]) == ("the é fox", 5)
    monkeypatch.setattr(request_scope, "MAX_COLLECTED_LOGPROBS", 100)
    status, reply = await post(server.port, body, TEXT)
    assert (status, reply["error"]["param"]) == (400, "logprobs")


async def test_the_tokenizer_routes(server):
    text = "the fox 😀<|im_end|>" * 5000  # more than the context holds
    _, reply = await post(server.port, {"prompt": text, "return_token_strs": True}, "/tokenize")
    assert reply["count"] == len(reply["tokens"]) > reply["max_model_len"]
    assert reply["token_strs"][:2] == ["the", " fox"]
    assert await post(server.port, reply, "/detokenize") == (200, {"prompt": text})
    _, reply = await post(server.port, chat(), "/tokenize")
    assert reply["count"] == (await answer(server.port, chat()))[1]
    assert (await (await fetch(server.port, "/tokenizer_info")).json())["eos_token"] == "<|im_end|>"
    for body, path, param in [
        ({}, "/tokenize", "prompt"),
        ({"prompt": "a" * (2**21 + 1)}, "/tokenize", "prompt"),
        ({"tokens": [-1]}, "/detokenize", "tokens"),
        ({"input": "a"}, "/v1/embeddings", "model"),
    ]:
        status, reply = await post(server.port, body, path)
        assert (status, reply["error"]["param"]) == (400, param)


async def test_usage_can_come_with_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = await events(server.port, chat(stream_options=options))
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts)
    assert counts[-1] == 12
