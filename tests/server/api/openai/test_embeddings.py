import json
import threading
from functools import partial

import numpy as np
import openai
import pytest

from tercet_engine.runtime.encoder_runner import Encoder
from tests.engine.tasks.models import FAMILIES, texts, write_embedder, write_transformer
from tests.helpers import together, until
from tests.server.harness import bearer, chat, post, serving
from tests.support.client import idle, metrics_reach, open_request

PATH = "/v1/embeddings"


async def test_the_sdk_gets_the_same_vectors_in_each_encoding(minilm):
    async with serving(minilm) as server:
        url, texts = f"http://127.0.0.1:{server.port}/v1", ["a cat", "a kitten", "tax law"]
        async with openai.AsyncOpenAI(base_url=url, api_key="unused") as client:

            async def vectors(given, **fields):
                reply = await client.embeddings.create(model="tiny", input=given, **fields)
                assert [entry.index for entry in reply.data] == list(range(len(reply.data)))
                return np.array([entry.embedding for entry in reply.data]), reply.usage.total_tokens

            packed, tokens = await vectors(texts)
            assert (packed.shape, tokens) == ((3, 384), 12)
            assert packed[0] @ packed[1] > 0.7 > 0.2 > packed[0] @ packed[2]
            assert ((await vectors(texts, encoding_format="float"))[0] == packed).all()
            _, own = await post(server.port, {"prompt": texts[0]}, "/tokenize")
            assert (await vectors(own["tokens"]))[0] == pytest.approx(packed[:1], abs=1e-5)
            [short], _ = await vectors(texts[0], dimensions=8)
            assert short == pytest.approx(packed[0, :8] / np.linalg.norm(packed[0, :8]), abs=1e-4)
            assert (await vectors("a " * 999, extra_body={"truncate_prompt_tokens": -1}))[1] == 256

        for fields, param, complaint in [
            ({"input": []}, "input", "from 1 to 2048"),
            ({"input": ["a"] * 2049}, "input", "from 1 to 2048"),
            ({"input": [[64, 8415]]}, "input", "check_embedding_ctx_length=False"),
            ({"input": [101, 10**6, 102]}, "input", "token ids run from"),
            ({"input": "a " * 999}, "input", "maximum context length is 256"),
            ({"input": "a" + " " * 20_000 + "b"}, "input", "over 16384 characters"),
            ({"normalize": False}, "normalize", "last module normalizes"),
            ({"dimensions": 385}, "dimensions", "384"),
            ({"truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "none of the text"),
            ({"encoding_format": "int8"}, "encoding_format", "base64"),
        ]:
            status, reply = await post(server.port, {"input": "a"} | fields, PATH)
            assert (status, reply["error"]["param"]) == (400, param)
            assert complaint in reply["error"]["message"]
        status, reply = await post(server.port, chat())
        assert (status, reply["error"]["param"]) == (400, "model")


async def test_a_hang_up_or_a_deadline_stops_the_work(minilm, monkeypatch):
    gate, encode = threading.Event(), Encoder.encode
    body = {"input": ["a cat " * 100] * 2000}
    async with serving(minilm) as server:
        monkeypatch.setattr(Encoder, "encode", lambda *a: gate.wait() and encode(*a))
        async with open_request(server.port, PATH, body):
            await metrics_reach(server.port, lambda metrics: metrics["requests_running"])
        gate.set()
        await metrics_reach(server.port, lambda m: idle(m) and m["requests_total"] == 1)
        status, reply = await post(server.port, body | {"deadline_seconds": 0.3}, PATH)
        assert (status, reply["error"]["code"]) == (504, "deadline_exceeded")
        assert server.statistics.running == 0
        assert server.statistics.steps < 100  # of 800


async def test_other_servers_fields_are_applied_or_refused(tmp_path):
    write_embedder(tmp_path, FAMILIES["bert"], "mean")
    saved = {"prompts": {"query": "tea: ", "passage": "dog: "}}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(saved))
    async with serving(tmp_path) as server:

        async def vector(text="fox", **fields):
            status, reply = await post(server.port, {"input": text, **fields}, PATH)
            assert status == 200, reply
            return np.array(reply["data"][0]["embedding"])

        plain, long = await vector(), "fox " * 300
        for fields, expected in [
            ({"prompt_name": "query"}, await vector("tea: fox")),
            ({"input_type": "search_document"}, await vector("dog: fox")),
            ({"task": "retrieval.query"}, await vector("tea: fox")),
            ({"output_dimension": 5, "output_dtype": "float", "normalize": False}, plain[:5]),
            ({"normalized": True}, plain / np.linalg.norm(plain)),
            ({"text": long, "truncate": "END"}, await vector(long, truncate_prompt_tokens=200)),
        ]:
            assert await vector(**fields) == pytest.approx(expected, abs=1e-6)
        for name, value, complaint in [
            ("input_type", "title", "query, document, passage"),
            ("prompt_name", "title", "query, document, passage"),
            ("embedding_types", ["int8"], "encoding_format"),
            ("instruction", "be fair", "prompt_name"),
            ("add_special_tokens", False, "True"),
            ("truncate", "START", "start of a text"),
        ]:
            status, reply = await post(server.port, {"input": "fox", name: value}, PATH)
            assert (status, reply["error"]["param"]) == (400, name)
            assert complaint in reply["error"]["message"]


@pytest.mark.parametrize("path", [PATH, "/v1/rerank"])
async def test_a_key_is_charged_before_anything_is_computed(tmp_path, monkeypatch, path):
    if path == PATH:
        write_embedder(tmp_path, FAMILIES["bert"], "mean")
        body = {"input": texts(150, 150)}
    else:
        write_transformer(tmp_path, "AutoModelForSequenceClassification", FAMILIES["bert"])
        body = {"query": "fox", "documents": texts(150, 150)}
    (config := tmp_path / "tercet.toml").write_text('[keys.a]\nkey = "a"\ntokens_per_minute = 60')
    gate, encode, key = threading.Event(), Encoder.encode, {"Authorization": "Bearer a"}
    async with serving(tmp_path, config=config, admin_key="root") as server:
        monkeypatch.setattr(Encoder, "encode", lambda *a: gate.wait() and encode(*a))
        ask = partial(post, server.port, body | {"deadline_seconds": 5}, path, key)
        try:
            async with open_request(server.port, path, body, key):
                await until(lambda: server.statistics.running)
                assert [status for status, _ in await together(*[ask] * 4)] == [429] * 4
                _, live = await post(server.port, None, "/admin/requests", bearer("root"))
                assert [each["prompt_tokens"] >= 300 for each in live["data"]] == [True]
        finally:
            gate.set()
        await until(lambda: not server.statistics.running)
        assert (await ask())[0] == 429  # hanging up gives nothing back
