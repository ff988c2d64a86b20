"""What the server says of itself: its models, its health and its metrics."""

from datetime import UTC, datetime

from prometheus_client.exposition import choose_encoder
from quart import Blueprint, Response, request

from tercet_server.api.common.rendering import Json, json_response
from tercet_server.api.common.state import request_key, server_state
from tercet_server.models.manager import ServedName

blueprint = Blueprint("status", __name__)


@blueprint.get("/v1/models")
async def models() -> Response:
    """The cards of the models that take requests, and of their adapters."""
    served = server_state().models.served(request_key())
    # If there is none, `card` raises a 503 that says why.
    cards = [*map(card, [each for each in served if each.model.takes_requests] or served)]
    return json_response({"object": "list", "data": cards, **_paging(cards)})


@blueprint.get("/v1/models/<path:name>")
async def model(name: str) -> Response:
    """One model's card."""
    return json_response(card(server_state().models.resolve(name, key=request_key())))


@blueprint.get("/health")
async def health() -> Response:
    """Readiness, with each model's state, or with that of `?model=` alone."""
    server = server_state()
    draining, name = server.requests.draining.is_set(), request.args.get("model")
    asked = [server.models.resolve(name).model] if name else [*server.models]
    states = {m.id: "draining" if draining and m.state != "failed" else m.state for m in asked}
    # One that loads on demand takes requests before it is loaded.
    waking = any(m.on_demand and states[m.id] in ("unloaded", "loading") for m in asked)
    ready = waking or "ready" in states.values()
    not_failed = [state for state in states.values() if state != "failed"]
    report = {
        "status": "ready" if ready else next(iter([*not_failed, *states.values()]), "empty"),
        "models": {model_id: {"state": state} for model_id, state in states.items()},
    }
    return json_response(report, 200 if ready else 503)


@blueprint.get("/health/live")
async def liveness() -> Response:
    """Whether this process can still serve, now or later."""
    failed = server_state().models.needs_restart
    return json_response({"status": "failed" if failed else "alive"}, 503 if failed else 200)


@blueprint.get("/metrics")
async def metrics() -> Response:
    """Prometheus metrics."""
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(server_state().metrics.registry), content_type=content_type)


def _is_anthropic() -> bool:
    return "anthropic-version" in request.headers


def _paging(cards: list[Json]) -> Json:
    ids = [each["id"] for each in cards] or [None]
    page = {"has_more": False, "first_id": ids[0], "last_id": ids[-1]}
    return page if _is_anthropic() else {}


def card(served: ServedName) -> Json:
    """That of a model which is not loaded lacks what only its engine knows."""
    model = served.model
    engine = model.engine if model.takes_requests else model.loaded_engine()
    if _is_anthropic():
        return {
            "id": served.id,
            "type": "model",
            "display_name": served.id,
            "created_at": datetime.fromtimestamp(model.created, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": engine and engine.max_context,
        }
    known = {
        "max_model_len": engine and engine.max_context,
        "backend": engine and engine.backend,
        "capabilities": model.capabilities,
        "chat_format": engine and engine.chat_format,
        "parent": served.adapter and model.id,
        "aliases": served.aliases,
    }
    return {
        "id": served.id,
        "object": "model",
        "created": model.created,
        "owned_by": "tercet",
        **{name: value for name, value in known.items() if value},
    }
