"""What the server says of itself: its health and its metrics."""

from contextlib import nullcontext, suppress

from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from quart import Response, request

from tercet_server.api.common.dialect import Route
from tercet_server.api.common.rendering import json_response
from tercet_server.http.errors import ApiError
from tercet_server.requests.scope import RequestScope
from tercet_server.telemetry.metrics import KeyView


async def health(scope: RequestScope) -> Response:
    """Readiness, with the state of each model that the caller may use, or of `?model=` alone."""
    server, key, name = scope.server, scope.key, request.args.get("model")
    served = server.models.served(key)
    # A probe needs no key. It learns no name, not even by guessing one.
    is_probe = server.keys.is_required and key is server.keys.anonymous
    if name:
        with suppress(ApiError) if is_probe else nullcontext():
            served = [server.models.resolve(name, key=key)]
    draining = server.draining.is_set()
    # An adapter is listed only for a key that may not see its base model.
    asked = {s.model.id if server.models.shows_base(s, key) else s.id: s.model for s in served}
    states = {n: "draining" if draining and not m.failure else m.state for n, m in asked.items()}
    # One that loads on demand takes requests before it is loaded.
    waking = any(m.on_demand and states[n] in ("unloaded", "loading") for n, m in asked.items())
    ready = waking or "ready" in states.values()
    not_failed = [state for state in states.values() if state != "failed"]
    report = {
        "status": "ready" if ready else next(iter([*not_failed, *states.values()]), "empty"),
        "models": {} if is_probe else {each: {"state": state} for each, state in states.items()},
    }
    return json_response(report, 200 if ready else 503)


async def liveness(scope: RequestScope) -> Response:
    """Whether this process can still serve, now or later."""
    failed = scope.server.models.needs_restart
    return json_response({"status": "failed" if failed else "alive"}, 503 if failed else 200)


async def metrics(scope: RequestScope) -> Response:
    """Prometheus metrics: for an API key, those of its own use and of its models."""
    server, key = scope.server, scope.key
    shown: Collector = server.metrics.registry
    if key not in (server.keys.admin, server.keys.anonymous):
        names = {"", *(served.id for served in server.models.served(key))}
        shown = KeyView(shown, key.name, lambda name: name in names or key.allows([name]))
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(shown), content_type=content_type)


ROUTES = [
    Route("GET", "/health", health),
    Route("GET", "/health/live", liveness),
    Route("GET", "/metrics", metrics),
]
