"""`POST /v1/rerank`, in the shape that Cohere's, Jina's and vLLM's clients share."""

from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import trio
from pydantic import AliasChoices, Field

from tercet_server.api.common.dialect import Route
from tercet_server.api.common.fields import (
    AlsoAccepts,
    Integer,
    Many,
    Refusals,
    aliased,
    string_as,
    validated,
)
from tercet_server.api.common.rendering import Json, encode, encode_with_list
from tercet_server.api.common.truncation import TruncatingRequest
from tercet_server.http.errors import invalid, unsupported
from tercet_server.requests.scope import RequestScope

MAX_DOCUMENTS = 10_000

_MEDIA = "image", "video", "audio"
_PARAMS = {
    "max_tokens": "truncate_prompt_tokens",
    "max_query_tokens": "max_tokens_per_query",
    "max_document_tokens": "max_tokens_per_doc",
    "max_windows": "max_chunks_per_doc",
}


def _text_of(value: Any) -> Any:
    return value["text"] if isinstance(value, dict) and set(value) == {"text"} else value


Query = Annotated[
    str, AlsoAccepts(_text_of, lambda own: [{"type": "object", "required": ["text"]}])
]
Document = Annotated[Json, string_as(lambda text: {"text": text})]


class RerankRequest(TruncatingRequest):
    refused: ClassVar[Refusals] = {
        **TruncatingRequest.refused,
        "relevant_spans": ("finding the relevant parts of a document", ()),
        "return_embeddings": ("returning the documents' embeddings", ()),
        "raw_scores": ("a score that is not from 0 to 1", ()),
        "prompt": ("a prompt other than the field instruction", ()),
        "prompt_name": ("a prompt other than the field instruction", ()),
        "chat_template": ("a template other than the server's --chat-template", ()),
        "overlap_tokens": ("choosing how much windows overlap", ()),
        "chat_template_kwargs": ("a template variable other than the field instruction", ()),
    }

    query: Query
    documents: list[Document] = Field(min_length=1, max_length=MAX_DOCUMENTS, fail_fast=True)
    top_n: Integer | None = Field(None, ge=0, validation_alias=AliasChoices("top_n", "top_k"))
    return_documents: bool | None = aliased("return_documents", "return_text")
    rank_fields: Many[str] = Field(["text"], min_length=1, max_length=64)
    instruction: str | None = aliased("instruction", "instruct")
    max_tokens_per_query: Integer | None = None
    max_tokens_per_doc: Integer | None = aliased("max_tokens_per_doc", "max_doc_length")
    max_chunks_per_doc: Integer | None = None
    use_activation: Literal[True] = aliased(
        "use_activation", "activation", "normalize", default=True
    )
    add_special_tokens: Literal[True] = True

    def text(self, index: int) -> str:
        """The values of a document's `rank_fields`, a line each."""
        document, name = self.documents[index], f"documents[{index}]"
        if any(document.get(kind) for kind in _MEDIA) and self.rank_fields == ["text"]:
            raise unsupported("a document that is not text", name)
        values = [value for key in self.rank_fields if (value := document.get(key)) is not None]
        if not values:
            raise invalid(f"{name} has no {' or '.join(self.rank_fields):.200}", name)
        return "\n".join(v if isinstance(v, str) else encode(v).decode() for v in values)


def _parse(body: Json, *, returns_documents: bool) -> tuple[RerankRequest, list[str]]:
    request = validated(RerankRequest, body)
    if request.return_documents is None:
        request.return_documents = returns_documents
    return request, [*map(request.text, range(len(request.documents)))]


async def rerank(request: RerankRequest, texts: list[str], scope: RequestScope) -> bytes:
    """Jina's, vLLM's and Cohere's rerank. `/v2` returns the documents only if asked to."""
    async with scope.engine(request.common, _PARAMS, task="rerank") as engine:
        ranking = await engine.rerank(
            request.query,
            texts,
            instruction=request.instruction,
            max_tokens=request.token_limit,
            max_query_tokens=request.max_tokens_per_query,
            max_document_tokens=request.max_tokens_per_doc,
            max_windows=request.max_chunks_per_doc,
            truncate=request.truncate,
        )
    tokens = ranking.prompt_tokens
    envelope = {
        "id": f"rerank-{scope.stats.id}",
        "object": "list",
        "model": scope.stats.model,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        "meta": {"billed_units": {"search_units": 1}, "tokens": {"input_tokens": tokens}},
    }
    results = (
        {"index": index, "relevance_score": ranking.scores[index]}
        | ({"document": request.documents[index]} if request.return_documents else {})
        for index in ranking.order[: request.top_n or None]
    )
    return await trio.to_thread.run_sync(encode_with_list, envelope, "results", results)


_V1, _V2 = partial(_parse, returns_documents=True), partial(_parse, returns_documents=False)

ROUTES = [
    Route("POST", "/v1/rerank", rerank, RerankRequest, _V1, in_batches=True),
    Route("POST", "/v2/rerank", rerank, RerankRequest, _V2),
    Route("POST", "/rerank", rerank, RerankRequest, _V1),
]
