"""OpenAI's dialect: its routes and its model cards. Its errors have the server's own shape."""

from tercet_server.api.common.dialect import Dialect, Route, generating
from tercet_server.api.common.rendering import SERVER_SENT_EVENTS, Json
from tercet_server.api.openai.chat import ChatRenderer, ChatRequest
from tercet_server.api.openai.chat_socket import ChatSocket
from tercet_server.api.openai.completions import CompletionRenderer, CompletionRequest
from tercet_server.api.openai.embeddings import EmbeddingRequest, embeddings
from tercet_server.models.manager import ServedName
from tercet_server.requests.scope import RequestScope


async def list_models(scope: RequestScope) -> Json:
    """The cards of the models that take requests, and of their adapters."""
    cards = [card(served, scope) for served in scope.server.models.listed(scope.key)]
    return {"object": "list", "data": cards}


async def get_model(scope: RequestScope, name: str) -> Json:
    """One model's card."""
    return card(scope.server.models.resolve(name, key=scope.key), scope)


def card(served: ServedName, scope: RequestScope) -> Json:
    """That of a model which is not loaded lacks what only its engine knows."""
    model, engine = served.model, served.model.engine_to_describe()
    has_parent = served.adapter and scope.server.models.shows_base(served, scope.key)
    known = {
        "max_model_len": engine and engine.max_context,
        "backend": engine and engine.backend,
        "capabilities": model.capabilities,
        "chat_format": engine and engine.tokenizer_info(served.adapter)["chat_format"],
        "parent": has_parent and model.id,
        "aliases": served.aliases,
    }
    card = {"id": served.id, "object": "model", "created": model.created, "owned_by": "tercet"}
    return card | {name: value for name, value in known.items() if value}


OPENAI = Dialect(
    paths=("/v1/chat", "/v1/completions", "/v1/embeddings", "/v1/models"),
    framing=SERVER_SENT_EVENTS._replace(end="data: [DONE]\n\n"),
    routes=[
        generating("/v1/chat/completions", ChatRequest, ChatRenderer, "OpenAI's chat completions."),
        generating(
            "/v1/completions", CompletionRequest, CompletionRenderer, "OpenAI's text completions."
        ),
        Route("WS", "/v1/chat/ws", ChatSocket),
        Route("POST", "/v1/embeddings", embeddings, EmbeddingRequest, in_batches=True),
        Route("GET", "/v1/models", list_models),
        Route("GET", "/v1/models/<path:name>", get_model),
    ],
)
