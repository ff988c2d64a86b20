import threading

import pytest

from tercet_engine.runtime.encoder_runner import Encoder
from tests.engine.tasks.models import FAMILIES, texts, write_qwen3, write_transformer
from tests.server.harness import chat, post, serving
from tests.support.client import fetch, idle, metrics_reach, open_request

PATH = "/v1/rerank"
DOCUMENTS = texts(4, 9, 400, 2)
BODY = {"query": "the lazy dog", "documents": DOCUMENTS}


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    write_transformer(folder, "AutoModelForSequenceClassification", FAMILIES["bert"])
    return folder


async def results(port, path=PATH, **fields):
    status, reply = await post(port, BODY | fields, path)
    assert status == 200, reply
    return reply["results"]


async def scores(port, **fields):
    return {each["index"]: each["relevance_score"] for each in await results(port, **fields)}


async def test_each_clients_fields_are_applied(reranker):
    async with serving(reranker) as server:
        port, engine = server.port, server.manager.resolve(None).model.engine
        ranking = await engine.rerank(BODY["query"], DOCUMENTS)
        bare = [{"index": i, "relevance_score": ranking.scores[i]} for i in ranking.order]
        full = [each | {"document": {"text": DOCUMENTS[each["index"]]}} for each in bare]
        _, reply = await post(port, BODY, PATH)
        assert (reply["results"], reply["model"]) == (full, "tiny")
        tokens = reply["usage"]["total_tokens"], reply["meta"]["tokens"]["input_tokens"]
        assert tokens == (ranking.prompt_tokens,) * 2
        for count in 99, 0:
            assert await results(port, "/rerank", top_n=count) == full
        assert await results(port, "/v2/rerank", top_n=2, priority=1) == bare[:2]
        assert await results(port, return_documents=False, top_n=None) == bare
        as_objects = [{"text": text} for text in DOCUMENTS]
        assert await results(port, documents=as_objects, query={"text": BODY["query"]}) == full

        record = {"year": 7, "title": "a fox", "text": "tea"}
        [result] = await results(port, documents=[record], rank_fields=["title", "lost", "year"])
        assert result["document"] == record
        assert {0: result["relevance_score"]} == await scores(port, documents=["a fox\n7"])
        short = await scores(port, documents=["the quick"])
        for limit in {"max_tokens_per_doc": 2}, {"max_doc_length": 2}:
            assert await scores(port, documents=["the quick brown fox"], **limit) == short
        assert await scores(port, max_tokens_per_query=1) == await scores(port, query="the")
        cut = dict(enumerate((await engine.rerank(BODY["query"], DOCUMENTS, truncate=True)).scores))
        assert cut != await scores(port)
        for asked in [
            *({"truncation": True}, {"truncate": "END"}, {"parameters": {"truncate": "END"}}),
            *({"truncate_prompt_tokens": -1}, {"max_chunks_per_doc": 1}),
        ]:
            assert await scores(port, **asked) == cut
        _, reply = await post(port, BODY | {"truncate_prompt_tokens": 8}, PATH)
        assert reply["usage"]["total_tokens"] == 8 * len(DOCUMENTS)


async def test_a_bad_field_is_refused_by_name(reranker):
    async with serving(reranker) as server:
        for name, value, complaint in [
            ("query", " ", "blank"),
            ("query", {"image": "a"}, "string"),
            ("documents", [], "at least 1"),
            ("documents", "a", "list"),
            ("documents", ["a"] * 10_001, "at most 10000"),
            ("documents", [{"title": "a"}], "documents[0] has no text"),
            ("documents", ["a", {"image": "b"}], "not text"),
            ("documents", [None], "documents[0]"),
            ("top_n", -1, "equal to 0"),
            ("max_tokens_per_doc", 0, "max_tokens_per_doc must be at least 1"),
            ("truncate_prompt_tokens", 5, "truncate_prompt_tokens leaves no room"),
            ("max_chunks_per_doc", 0, "max_chunks_per_doc must be at least 1"),
            ("query", texts(190)[0], "Shorten the query"),
            ("documents", ["a" * 2**20 + "a"], "over 1048576 characters"),
            ("truncate", "START", "start of a text"),
            ("normalize", False, "True"),
            ("return_embeddings", True, "not supported"),
            ("use_activation", False, "True"),
            ("instruction", "be fair", "no place"),
        ]:
            status, reply = await post(server.port, BODY | {name: value}, PATH)
            assert (status, reply["error"]["param"].partition("[")[0]) == (400, name)
            assert complaint in reply["error"]["message"]
        status, reply = await post(server.port, BODY | {"truncation": False}, PATH)
        assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")


async def test_with_no_name_a_reranker_goes_before_a_generator_that_can_rerank(reranker, tmp_path):
    write_qwen3(tmp_path, "AutoModelForCausalLM")
    async with serving(tmp_path, reranker) as server:
        cards = (await (await fetch(server.port, "/v1/models")).json())["data"]
        assert [card["capabilities"] for card in cards] == [["chat", "rerank"], ["rerank"]]
        assert (await post(server.port, BODY, PATH))[1]["model"] == str(reranker)
        assert (await post(server.port, chat()))[1]["model"] == "tiny"
        together = await scores(server.port, model="tiny")
        alone = await scores(server.port, model="tiny", documents=DOCUMENTS[1:2])
        assert (len(set(together.values())), together[1]) == (4, alone[0])


async def test_a_hang_up_or_a_deadline_stops_the_work(reranker, monkeypatch):
    gate, encode = threading.Event(), Encoder.encode
    body = BODY | {"documents": ["a fox"] * 5000}
    async with serving(reranker, max_running=1) as server:
        monkeypatch.setattr(Encoder, "encode", lambda *a: gate.wait() and encode(*a))
        async with open_request(server.port, PATH, body):
            await metrics_reach(server.port, lambda metrics: metrics["requests_running"])
        gate.set()
        await metrics_reach(server.port, lambda m: idle(m) and m["requests_total"] == 1)
        status, reply = await post(server.port, body | {"deadline_seconds": 0.2}, PATH)
        assert (status, reply["error"]["code"]) == (504, "deadline_exceeded")
        assert server.statistics.running == 0
        assert server.statistics.steps < 5000


@pytest.mark.usefixtures("forked_workers")
async def test_an_isolated_reranker_gives_the_same_scores(reranker):
    async with serving(reranker) as server:
        expected = await scores(server.port)
    async with serving(reranker, isolate=True) as server:
        assert await scores(server.port) == expected
