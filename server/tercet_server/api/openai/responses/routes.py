"""`/v1/responses` over HTTP."""

from functools import partial

from quart import Blueprint, Response
from quart import request as http_request

from tercet_server.api.common.parsing import parse_body, run_parser
from tercet_server.api.common.rendering import Json, json_response, respond
from tercet_server.api.common.state import request_key, request_scope, server_state
from tercet_server.api.openai.responses.renderer import ResponsesRenderer
from tercet_server.api.openai.responses.request import ResponsesRequest
from tercet_server.http.errors import ApiError, unsupported
from tercet_server.requests.scope import GenerationInput, RequestScope
from tercet_server.requests.store import ResponseStore, StoredResponse

blueprint = Blueprint("responses", __name__)


@blueprint.post("/v1/responses")
async def create() -> Response:
    """OpenAI's Responses."""
    scope, request = request_scope(), await parse_body(ResponsesRequest)
    if not request.generate:
        raise unsupported("a response without a reply, outside a WebSocket,", "generate")
    parsed, renderer = await prepare(request, len(scope.body), scope)
    scope.generate(parsed)
    return await respond(scope, renderer, stream=request.stream)


@blueprint.get("/v1/responses/<key>")
async def retrieve(key: str) -> Response:
    """A stored response."""
    stored = _find(key)
    if http_request.args.get("stream", "").lower() not in ("", "false", "0"):
        raise unsupported("streaming a stored response", "stream")
    return json_response(stored.response)


@blueprint.delete("/v1/responses/<key>")
async def delete(key: str) -> Response:
    """Forget a stored response."""
    _find(key)
    server_state().store.remove(request_key().tenant, key)
    return json_response({"id": key, "object": "response.deleted", "deleted": True})


async def prepare(
    request: ResponsesRequest, size: int, scope: RequestScope, socket: object = None
) -> tuple[GenerationInput, ResponsesRenderer]:
    """With `store: false`, a response is still kept for its own `socket`, while that is open."""
    server, tenant = server_state(), scope.stats.caller.key.tenant
    recalled = request.recall(server.store, tenant, socket)
    scope.claim_bytes(size + recalled)  # a small request may continue a large conversation

    def build() -> tuple[GenerationInput, ResponsesRenderer]:
        keep = partial(_keep, server.store, tenant, request, socket)
        return request.to_input(), ResponsesRenderer(request, scope.stats, keep)

    return await run_parser(size + recalled, build)


def _keep(
    store: ResponseStore, tenant: str, request: ResponsesRequest, socket: object, response: Json
) -> None:
    if request.store or socket:
        owner = None if request.store else socket
        store.put(tenant, response["id"], request.to_stored(response), owner)


def _find(key: str) -> StoredResponse:
    if stored := server_state().store.get(request_key().tenant, key):
        return stored
    raise ApiError(404, "not_found", f"{key!r:.100} has expired, or was never stored")
