"""`/v1/responses` over HTTP."""

from functools import partial

from quart import Blueprint, Response

from tercet_server.api.common.parsing import parse_body, run_parser
from tercet_server.api.common.rendering import Json, json_response, respond
from tercet_server.api.common.state import request_key, request_scope, server_state
from tercet_server.api.openai.responses.renderer import ResponsesRenderer
from tercet_server.api.openai.responses.request import ResponsesRequest
from tercet_server.http.errors import ApiError, unsupported
from tercet_server.requests.scope import GenerationInput
from tercet_server.requests.stats import RequestStats
from tercet_server.requests.store import ResponseStore, StoredResponse

blueprint = Blueprint("responses", __name__)


@blueprint.post("/v1/responses")
async def create() -> Response:
    """OpenAI's Responses."""
    scope, request = request_scope(), await parse_body(ResponsesRequest)
    if not request.generate:
        raise unsupported("a response without a reply, outside a WebSocket,", "generate")
    parsed, renderer = await prepare(request, len(scope.body), scope.stats)
    scope.generate(parsed)
    return await respond(scope, renderer, stream=request.stream)


@blueprint.get("/v1/responses/<key>")
async def retrieve(key: str) -> Response:
    """A stored response."""
    return json_response(_find(key).response)


@blueprint.delete("/v1/responses/<key>")
async def delete(key: str) -> Response:
    """Forget a stored response."""
    _find(key)
    server_state().store.remove(request_key().name, key)
    return json_response({"id": key, "object": "response.deleted", "deleted": True})


async def prepare(
    request: ResponsesRequest, size: int, stats: RequestStats, socket: object = None
) -> tuple[GenerationInput, ResponsesRenderer]:
    """With `store: false`, a response is still kept for its own `socket`, while that is open."""
    server, tenant = server_state(), stats.caller.key.name
    recalled = request.recall(server.store, tenant, socket)
    if recalled > 2 * (limit := server.max_body_bytes):
        problem = f"the stored conversation is over twice the limit of {limit} bytes"
        raise ApiError(413, "request_too_large", f"{problem} (--max-body-bytes)")

    def build() -> tuple[GenerationInput, ResponsesRenderer]:
        keep = partial(_keep, server.store, tenant, request, socket)
        return request.to_input(), ResponsesRenderer(request, stats, keep)

    return await run_parser(size + recalled, build)


def _keep(
    store: ResponseStore, tenant: str, request: ResponsesRequest, socket: object, response: Json
) -> None:
    if request.store or socket:
        owner = None if request.store else socket
        store.put(tenant, response["id"], request.to_stored(response), owner)


def _find(key: str) -> StoredResponse:
    if stored := server_state().store.get(request_key().name, key):
        return stored
    raise ApiError(404, "not_found", f"{key!r:.100} has expired, or was never stored")
