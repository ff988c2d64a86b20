"""What the server says of itself: its models, its health and its metrics."""

from datetime import UTC, datetime

from prometheus_client.exposition import choose_encoder
from quart import Blueprint, Response, request

from tercet_server.api.wire import Json, json_response
from tercet_server.call import current_call
from tercet_server.registry import Served

blueprint = Blueprint("status", __name__)


@blueprint.get("/v1/models")
async def models() -> Response:
    cards = [_card(served) for served in current_call().service.models.served()]
    return json_response({"object": "list", "data": cards, **_paging(cards)})


@blueprint.get("/v1/models/<path:name>")
async def model(name: str) -> Response:
    return json_response(_card(current_call().service.models.resolve(name)))


@blueprint.get("/health")
async def health() -> Response:
    service = current_call().service
    draining = service.draining.is_set()
    states = {
        model.id: "draining" if draining and model.state != "failed" else model.state
        for model in service.models
    }
    ready = "ready" in states.values()
    report = {
        "status": "ready" if ready else next(iter(states.values())),
        "models": {model_id: {"state": state} for model_id, state in states.items()},
    }
    return json_response(report, 200 if ready else 503)


@blueprint.get("/health/live")
async def liveness() -> Response:
    failed = all(model.state == "failed" for model in current_call().service.models)
    return json_response({"status": "failed" if failed else "alive"}, 503 if failed else 200)


@blueprint.get("/metrics")
async def metrics() -> Response:
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(current_call().service.metrics.registry), content_type=content_type)


def _is_anthropic() -> bool:
    return "anthropic-version" in request.headers


def _paging(cards: list[Json]) -> Json:
    page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
    return page if _is_anthropic() else {}


def _card(served: Served) -> Json:
    model, engine = served.model, served.model.loaded_engine()
    if _is_anthropic():
        return {
            "id": served.id,
            "type": "model",
            "display_name": served.id,
            "created_at": datetime.fromtimestamp(model.created, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": engine.max_context,
        }
    return {
        "id": served.id,
        "object": "model",
        "created": model.created,
        "owned_by": "tercet",
        "max_model_len": engine.max_context,
        "backend": engine.backend,
        **({"parent": model.id} if served.adapter else {}),
    }
