"""`POST /api/embed`, and the older `/api/embeddings`."""

from typing import Annotated

import trio
from pydantic import Field
from pydantic_core import to_json

from tercet_server.api.common.fields import Many, OneOrMany
from tercet_server.api.common.rendering import Json, encode_with_list
from tercet_server.api.common.truncation import TruncatingRequest
from tercet_server.api.ollama.models import load_or_unload
from tercet_server.api.ollama.renderer import nanoseconds
from tercet_server.api.ollama.requests import OllamaRequest
from tercet_server.requests.scope import RequestScope

_MAX_INPUTS = 2**15  # LangChain sends a whole corpus at once


class OllamaEmbedRequest(OllamaRequest, TruncatingRequest):
    input: Annotated[Many[str], OneOrMany] = Field([], max_length=_MAX_INPUTS)
    dimensions: int | None = None


class OllamaEmbeddingsRequest(OllamaRequest):
    prompt: str = ""


async def embed(request: OllamaEmbedRequest, scope: RequestScope) -> Json | bytes:
    """Ollama's embeddings. As there, their length is 1, and long inputs are cut by default."""
    if request.input in ([], [""]):
        await load_or_unload(request, scope, "embeddings")
        return {"model": request.model or scope.stats.model, "embeddings": []}
    cut, dimensions = request.cut is None or request.cut, request.dimensions or None
    async with scope.engine(request.common, task="embeddings") as engine:
        result = await engine.embed(
            request.input, dimensions=dimensions, normalize=True, truncate=cut
        )
    envelope = {
        "model": request.model or scope.stats.model,
        "total_duration": nanoseconds(trio.current_time() - scope.stats.arrived),
        "load_duration": nanoseconds(scope.stats.load_seconds),
        "prompt_eval_count": result.prompt_tokens,
    }
    vectors = (to_json(list(vector)) for vector in result.vectors)
    return await trio.to_thread.run_sync(encode_with_list, envelope, "embeddings", vectors)


async def embeddings(request: OllamaEmbeddingsRequest, scope: RequestScope) -> Json:
    """Ollama's older embeddings, of one text."""
    if not request.prompt:
        await load_or_unload(request, scope, "embeddings")
        return {"embedding": []}
    async with scope.engine(request.common, {"input": "prompt"}, task="embeddings") as engine:
        result = await engine.embed([request.prompt])
    return {"embedding": list(result.vectors[0])}
