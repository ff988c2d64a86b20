"""What a route gets besides Quart's request: the server's state, and the request's scope."""

from dataclasses import dataclass
from typing import cast

from quart import has_request_context, request, websocket

from tercet_engine import FairLimiter
from tercet_server.http.body import Receive
from tercet_server.http.keys import Key, KeyRing
from tercet_server.models.manager import ModelManager
from tercet_server.requests.scope import RequestScope
from tercet_server.requests.store import ResponseStore
from tercet_server.requests.tracker import RequestTracker
from tercet_server.telemetry.metrics import Metrics


@dataclass(frozen=True, kw_only=True)
class ServerState:
    models: ModelManager
    requests: RequestTracker
    metrics: Metrics
    store: ResponseStore
    parser_threads: FairLimiter
    keys: KeyRing


def server_state() -> ServerState:
    return cast(ServerState, _from_asgi("tercet.server"))


def request_scope() -> RequestScope:
    return cast(RequestScope, _from_asgi("tercet.scope"))


def socket_receive() -> Receive:
    """For the parts of the current WebSocket's messages."""
    return cast(Receive, _from_asgi("tercet.receive"))


def request_key() -> Key:
    return request_scope().stats.caller.key


def _from_asgi(name: str) -> object:
    return (request.scope if has_request_context() else websocket.scope).get(name)
