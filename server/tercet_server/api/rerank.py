"""`POST /v1/rerank`, in the shape that Cohere's, Jina's and vLLM's clients share."""

from typing import Annotated, Any, ClassVar, Literal

import trio
from pydantic import AliasChoices, Field
from quart import Blueprint, Response

from tercet_server.api.common.fields import AlsoAccepts, Integer, Refusals
from tercet_server.api.common.generation import ModelRequest, Texts
from tercet_server.api.common.parsing import parse_json, validated
from tercet_server.api.common.rendering import Json, encode, encode_with_list, json_response
from tercet_server.api.common.state import request_scope
from tercet_server.http.errors import invalid, unsupported

MAX_DOCUMENTS = 10_000

blueprint = Blueprint("rerank", __name__)

_MEDIA = "image", "video", "audio"
_PARAMS = {
    "max_tokens": "truncate_prompt_tokens",
    "max_query_tokens": "max_tokens_per_query",
    "max_document_tokens": "max_tokens_per_doc",
}


def _text_of(value: Any) -> Any:
    return value["text"] if isinstance(value, dict) and set(value) == {"text"} else value


def _as_object(value: Any) -> Any:
    return {"text": value} if isinstance(value, str) else value


Query = Annotated[
    str, AlsoAccepts(_text_of, lambda own: [{"type": "object", "required": ["text"]}])
]
Document = Annotated[Json, AlsoAccepts(_as_object)]


class RerankRequest(ModelRequest):
    refused: ClassVar[Refusals] = {
        "max_chunks_per_doc": ("scoring a document in several chunks", (1,)),
        "relevant_spans": ("finding the relevant parts of a document", ()),
        "return_embeddings": ("returning the documents' embeddings", ()),
        "raw_scores": ("a score that is not from 0 to 1", ()),
        "truncation_side": ("choosing where a text is cut", ("right",)),
        "truncation_direction": ("choosing where a text is cut", ("right", "Right")),
        "chat_template_kwargs": ("a template variable other than the field instruction", ()),
    }

    query: Query
    documents: list[Document] = Field(min_length=1, max_length=MAX_DOCUMENTS, fail_fast=True)
    top_n: Integer | None = Field(None, ge=1, validation_alias=AliasChoices("top_n", "top_k"))
    return_documents: bool | None = None
    rank_fields: Texts = Field(["text"], min_length=1, max_length=64)
    instruction: str | None = Field(None, validation_alias=AliasChoices("instruction", "instruct"))
    max_tokens_per_query: Integer | None = None
    max_tokens_per_doc: Integer | None = Field(
        None, validation_alias=AliasChoices("max_tokens_per_doc", "max_doc_length")
    )
    truncate_prompt_tokens: Integer = -1
    truncation: bool = Field(True, validation_alias=AliasChoices("truncation", "truncate"))
    use_activation: Literal[True] = Field(
        True, validation_alias=AliasChoices("use_activation", "activation")
    )

    def text(self, index: int) -> str:
        """The values of a document's `rank_fields`, a line each."""
        document, name = self.documents[index], f"documents[{index}]"
        if any(document.get(kind) for kind in _MEDIA) and self.rank_fields == ["text"]:
            raise unsupported("a document that is not text", name)
        values = [value for key in self.rank_fields if (value := document.get(key)) is not None]
        if not values:
            raise invalid(f"{name} has no {' or '.join(self.rank_fields):.200}", name)
        return "\n".join(v if isinstance(v, str) else encode(v).decode() for v in values)


def _parse(body: Json) -> tuple[RerankRequest, list[str]]:
    request = validated(RerankRequest, body)
    return request, [*map(request.text, range(len(request.documents)))]


@blueprint.post("/v1/rerank")
async def rerank() -> Response:
    """Jina's rerank, and the first version of Cohere's."""
    return await _answer(returns_documents=True)


@blueprint.post("/rerank")
async def rerank_unversioned() -> Response:
    """The same, where vLLM also has it."""
    return await _answer(returns_documents=True)


@blueprint.post("/v2/rerank")
async def rerank_v2() -> Response:
    """Cohere's rerank. It returns the documents only if asked to."""
    return await _answer(returns_documents=False)


async def _answer(*, returns_documents: bool) -> Response:
    scope, (request, texts) = request_scope(), await parse_json(_parse)
    limit = request.truncate_prompt_tokens
    async with scope.engine(request.common, _PARAMS, task="rerank") as engine:
        ranking = await engine.rerank(
            request.query,
            texts,
            instruction=request.instruction,
            max_tokens=None if limit == -1 else limit,
            max_query_tokens=request.max_tokens_per_query,
            max_document_tokens=request.max_tokens_per_doc,
            truncate=request.truncation,
            adapter=scope.adapter,
            client=scope.client,
        )
    scope.stats.count_prompt(tokens := ranking.prompt_tokens)
    if request.return_documents is not None:
        returns_documents = request.return_documents
    envelope = {
        "id": f"rerank-{scope.stats.id}",
        "object": "list",
        "model": scope.stats.model,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        "meta": {"billed_units": {"search_units": 1}, "tokens": {"input_tokens": tokens}},
    }
    results = (
        {"index": index, "relevance_score": ranking.scores[index]}
        | ({"document": request.documents[index]} if returns_documents else {})
        for index in ranking.order[: request.top_n]
    )
    body = await trio.to_thread.run_sync(encode_with_list, envelope, "results", results)
    return json_response(body)
