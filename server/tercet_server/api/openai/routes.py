"""OpenAI's dialect: its routes and its model cards. Its errors have the server's own shape."""

from tercet_server.api.common.dialect import Dialect, Route, generating
from tercet_server.api.common.framing import SERVER_SENT_EVENTS
from tercet_server.api.common.rendering import Json
from tercet_server.api.common.state import request_key, server_state
from tercet_server.api.openai.chat import ChatRenderer, ChatRequest
from tercet_server.api.openai.chat_socket import ChatSocket
from tercet_server.api.openai.completions import CompletionRenderer, CompletionRequest
from tercet_server.api.openai.embeddings import EmbeddingRequest, embeddings
from tercet_server.models.manager import ServedName


async def list_models() -> Json:
    """The cards of the models that take requests, and of their adapters."""
    return {"object": "list", "data": [*map(card, server_state().models.listed(request_key()))]}


async def get_model(name: str) -> Json:
    """One model's card."""
    return card(server_state().models.resolve(name, key=request_key()))


def card(served: ServedName) -> Json:
    """That of a model which is not loaded lacks what only its engine knows."""
    model, engine = served.model, served.model.engine_to_describe()
    has_parent = served.adapter and server_state().models.shows_base(served, request_key())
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
