"""The dialect of OpenAI's Responses API, and its routes over HTTP."""

from quart import request as http_request

from tercet_server.api.common.dialect import Dialect, Generation, Route
from tercet_server.api.common.framing import NAMED_SERVER_SENT_EVENTS
from tercet_server.api.common.rendering import Json
from tercet_server.api.common.state import request_key, server_state
from tercet_server.api.openai.responses.renderer import prepare
from tercet_server.api.openai.responses.request import ResponsesRequest
from tercet_server.api.openai.responses.socket import ResponsesSocket
from tercet_server.http.errors import ApiError, unsupported
from tercet_server.requests.scope import RequestScope
from tercet_server.requests.store import StoredResponse


async def create(request: ResponsesRequest, scope: RequestScope) -> Generation:
    """OpenAI's Responses."""
    if not request.generate:
        raise unsupported("a response without a reply, outside a WebSocket,", "generate")
    parsed, renderer = await prepare(request, len(scope.body), scope)
    return Generation(parsed, renderer, request.stream)


async def retrieve(key: str) -> bytes:
    """A stored response."""
    stored = _find(key)
    if http_request.args.get("stream", "").lower() not in ("", "false", "0"):
        raise unsupported("streaming a stored response", "stream")
    return stored.response


async def delete(key: str) -> Json:
    """Forget a stored response."""
    _find(key)
    server_state().store.remove(request_key().tenant, key)
    return {"id": key, "object": "response.deleted", "deleted": True}


def _find(key: str) -> StoredResponse:
    if stored := server_state().store.get(request_key().tenant, key):
        return stored
    raise ApiError(404, "not_found", f"{key!r:.100} has expired, or was never stored")


RESPONSES = Dialect(
    paths=("/v1/responses",),
    framing=NAMED_SERVER_SENT_EVENTS,
    routes=[
        Route("POST", "/v1/responses", create, ResponsesRequest, in_batches=True),
        Route("WS", "/v1/responses", ResponsesSocket),
        Route("GET", "/v1/responses/<key>", retrieve),
        Route("DELETE", "/v1/responses/<key>", delete),
    ],
)
