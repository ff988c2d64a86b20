"""What the server says of itself: its models, its health and its metrics."""

from contextlib import nullcontext, suppress
from datetime import UTC, datetime

from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from quart import Blueprint, Response, request

from tercet_server.api.common.rendering import Json, json_response
from tercet_server.api.common.state import request_key, server_state
from tercet_server.http.errors import ApiError
from tercet_server.http.keys import Key
from tercet_server.models.manager import ServedName
from tercet_server.models.served import ServedModel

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
    """Readiness, with the state of each model that the caller may use, or of `?model=` alone."""
    server, key, name = server_state(), request_key(), request.args.get("model")
    served = server.models.served(key)
    # A probe needs no key. It learns no name, not even by guessing one.
    is_probe = server.keys.is_required and key is server.keys.anonymous
    if name:
        with suppress(ApiError) if is_probe else nullcontext():
            served = [server.models.resolve(name, key=key)]
    asked: dict[ServedModel, str] = {}
    for each in served:
        asked.setdefault(each.model, each.model.id if _sees_base(each, key) else each.id)
    draining = server.requests.draining.is_set()
    states = {
        shown: "draining" if draining and m.state != "failed" else m.state
        for m, shown in asked.items()
    }
    # One that loads on demand takes requests before it is loaded.
    waking = any(m.on_demand and states[asked[m]] in ("unloaded", "loading") for m in asked)
    ready = waking or "ready" in states.values()
    not_failed = [state for state in states.values() if state != "failed"]
    report = {
        "status": "ready" if ready else next(iter([*not_failed, *states.values()]), "empty"),
        "models": {} if is_probe else {each: {"state": state} for each, state in states.items()},
    }
    return json_response(report, 200 if ready else 503)


@blueprint.get("/health/live")
async def liveness() -> Response:
    """Whether this process can still serve, now or later."""
    failed = server_state().models.needs_restart
    return json_response({"status": "failed" if failed else "alive"}, 503 if failed else 200)


@blueprint.get("/metrics")
async def metrics() -> Response:
    """Prometheus metrics: for an API key, those of its own use and of its models."""
    server, key = server_state(), request_key()
    shown: Collector = server.metrics.registry
    if key not in (server.keys.admin, server.keys.anonymous):
        names = {"", *(served.id for served in server.models.served(key))}
        shown = server.metrics.visible(key.name, lambda name: name in names or key.allows([name]))
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(shown), content_type=content_type)


def _sees_base(served: ServedName, key: Key) -> bool:
    """A key may be for an adapter alone."""
    return not served.adapter or ServedName(served.model, None) in server_state().models.served(key)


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
        "chat_format": engine and engine.tokenizer_info(served.adapter)["chat_format"],
        "parent": served.adapter and _sees_base(served, request_key()) and model.id,
        "aliases": served.aliases,
    }
    return {
        "id": served.id,
        "object": "model",
        "created": model.created,
        "owned_by": "tercet",
        **{name: value for name, value in known.items() if value},
    }
