"""What the server says of itself: its models, its health and its metrics."""

from datetime import UTC, datetime

from prometheus_client.exposition import choose_encoder
from quart import Blueprint, Response, request

from tercet_engine import Engine
from tercet_server.api.common.rendering import Json, json_response
from tercet_server.api.common.state import server_state
from tercet_server.models.manager import ServedName

blueprint = Blueprint("status", __name__)


@blueprint.get("/v1/models")
async def models() -> Response:
    """The cards of the loaded models and their adapters."""
    served = server_state().models.served()
    # If no model is loaded, `card` raises a 503 that says why.
    cards = [card(each) for each in [each for each in served if each.model.engine] or served]
    return json_response({"object": "list", "data": cards, **_paging(cards)})


@blueprint.get("/v1/models/<path:name>")
async def model(name: str) -> Response:
    """One model's card."""
    return json_response(card(server_state().models.resolve(name)))


@blueprint.get("/health")
async def health() -> Response:
    """Readiness, with each model's state, or with that of `?model=` alone."""
    server = server_state()
    draining, name = server.requests.draining.is_set(), request.args.get("model")
    states = {
        model.id: "draining" if draining and model.state != "failed" else model.state
        for model in ([server.models.resolve(name).model] if name else server.models)
    }
    ready = "ready" in states.values()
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


def capabilities(engine: Engine) -> list[str]:
    known = {
        "chat": engine.generates,
        "images": engine.sees,
        "embeddings": engine.embeds,
        "rerank": engine.reranks,
    }
    return [name for name, has_it in known.items() if has_it]


def card(served: ServedName) -> Json:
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
        "capabilities": capabilities(engine),
        **({"chat_format": engine.chat_format} if engine.chat_format else {}),
        **({"parent": model.id} if served.adapter else {}),
    }
