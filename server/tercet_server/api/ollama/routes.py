"""Ollama's dialect: its routes and its errors."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from quart import Response

from tercet_server.api.common.dialect import Dialect, Generation, Route
from tercet_server.api.common.rendering import JSON_LINES, Json
from tercet_server.api.ollama import downloads, embeddings, models
from tercet_server.api.ollama.renderer import (
    OllamaChatRenderer,
    OllamaGenerateRenderer,
    OllamaRenderer,
    error_body,
)
from tercet_server.api.ollama.requests import OllamaChatRequest, OllamaGenerateRequest
from tercet_server.requests.scope import GenerationInput, RequestScope

_API_VERSION = "0.24.0"  # of Ollama, as editors check it


def _generating(
    path: str,
    body: type[OllamaChatRequest | OllamaGenerateRequest],
    kind: Callable[..., OllamaRenderer[Any]],
) -> Route:
    async def handler(
        request: OllamaChatRequest | OllamaGenerateRequest,
        parsed: GenerationInput,
        scope: RequestScope,
    ) -> Generation | Response:
        """Ollama's generation. With no prompt or messages, it loads or unloads the model."""
        renderer = kind(request, scope.stats)
        if not request.is_empty:
            return Generation(parsed, renderer, request.stream)
        line = renderer.without_reply(await models.load_or_unload(request, scope))
        content_type = JSON_LINES.content_type if request.stream else "application/json"
        return Response(JSON_LINES.frame(line), content_type=content_type)

    return Route("POST", path, handler, body, body.parse)


async def _version(_: RequestScope) -> Json:
    """The version of Ollama whose API this is, and the server's own."""
    return {"version": _API_VERSION, "tercet": version("tercet")}


OLLAMA = Dialect(
    paths=("/api/",),
    framing=JSON_LINES,
    error_body=error_body,
    routes=[
        _generating("/api/chat", OllamaChatRequest, OllamaChatRenderer),
        _generating("/api/generate", OllamaGenerateRequest, OllamaGenerateRenderer),
        Route("POST", "/api/embed", embeddings.embed, embeddings.OllamaEmbedRequest),
        Route("POST", "/api/embeddings", embeddings.embeddings, embeddings.OllamaEmbeddingsRequest),
        Route("GET", "/api/tags", models.tags),
        Route("POST", "/api/show", models.show, models.NamedModel),
        Route("GET", "/api/ps", models.running),
        Route("GET", "/api/version", _version),
        Route("POST", "/api/pull", downloads.pull, downloads.PullRequest),
        Route("DELETE", "/api/delete", downloads.delete, models.NamedModel),
    ],
)
