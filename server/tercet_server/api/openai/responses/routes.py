"""`/v1/responses` over HTTP."""

from functools import partial

from quart import Blueprint, Response

from tercet_server.api.common.parsing import parse_beside, parse_body
from tercet_server.api.common.rendering import Json, encode, json_response, respond
from tercet_server.api.common.state import current_call
from tercet_server.api.openai.responses.renderer import ResponsesRenderer
from tercet_server.api.openai.responses.request import ResponsesRequest
from tercet_server.http.errors import ApiError, unsupported
from tercet_server.requests.generation import GenerationInput
from tercet_server.requests.stats import RequestStats
from tercet_server.requests.store import ResponseStore, StoredResponse

blueprint = Blueprint("responses", __name__)


@blueprint.post("/v1/responses")
async def create() -> Response:
    """OpenAI's Responses."""
    call, request = current_call(), await parse_body(ResponsesRequest)
    if not request.generate:
        raise unsupported("a response without a reply, outside a WebSocket,", "generate")
    job, renderer = await prepare(request, len(call.body), call.record)
    return await respond(call.generate(job), renderer, stream=request.stream)


@blueprint.get("/v1/responses/<key>")
async def retrieve(key: str) -> Response:
    """A stored response."""
    return json_response(_find(key).response)


@blueprint.delete("/v1/responses/<key>")
async def delete(key: str) -> Response:
    """Forget a stored response."""
    _find(key)
    current_call().service.store.remove(key)
    return json_response({"id": key, "object": "response.deleted", "deleted": True})


async def prepare(
    request: ResponsesRequest, size: int, record: RequestStats, socket: object = None
) -> tuple[GenerationInput, ResponsesRenderer]:
    """A response that is not to be stored is still kept for its own socket, while that is open."""
    service = current_call().service
    recalled = request.recall(service.store, socket)
    if recalled > 2 * (limit := service.settings.max_body_bytes):
        problem = f"the stored conversation is over twice the limit of {limit} bytes"
        raise ApiError(413, "request_too_large", f"{problem} (--max-body-bytes)")

    def build() -> tuple[GenerationInput, ResponsesRenderer]:
        job = request.job()
        return job, ResponsesRenderer(
            request, record, partial(_keep, service.store, request, socket)
        )

    return await parse_beside(size + recalled, build)


def _keep(store: ResponseStore, request: ResponsesRequest, socket: object, response: Json) -> None:
    if request.store or socket:
        stored = StoredResponse(request.conversation, encode(response))
        store.put(response["id"], stored, None if request.store else socket)


def _find(key: str) -> StoredResponse:
    if stored := current_call().service.store.get(key):
        return stored
    raise ApiError(404, "not_found", f"{key!r:.100} has expired, or was never stored")
