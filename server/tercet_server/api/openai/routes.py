"""OpenAI's dialect. Its errors have the server's own shape."""

from tercet_server.api.common.dialect import Dialect, Route, generating
from tercet_server.api.common.framing import SERVER_SENT_EVENTS
from tercet_server.api.openai.chat import ChatRenderer, ChatRequest
from tercet_server.api.openai.chat_socket import ChatSocket
from tercet_server.api.openai.completions import CompletionRenderer, CompletionRequest
from tercet_server.api.openai.embeddings import EmbeddingRequest, embeddings
from tercet_server.api.openai.models import get_model, list_models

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
