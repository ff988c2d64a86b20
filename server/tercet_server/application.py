"""The ASGI application. It opens a request's scope, checks access, and reads the body."""

import json
import re
from contextlib import nullcontext
from functools import partial
from typing import Any

import trio
from hypercorn.typing import ASGIReceiveCallable, ASGISendCallable, Scope
from quart import Response
from quart_trio import QuartTrio
from werkzeug.datastructures import Headers
from werkzeug.exceptions import MethodNotAllowed, NotFound
from werkzeug.routing import WebsocketMismatch

from tercet_engine import on_behalf_of
from tercet_server.api.common.dialect import Dialect, request_scope
from tercet_server.api.common.rendering import json_response
from tercet_server.api.dialects import DIALECTS, TERCET, all_routes
from tercet_server.api.missing import missing_route
from tercet_server.http.access import AccessControl
from tercet_server.http.connection_limit import keep_connection
from tercet_server.http.errors import ApiError, api_error, invalid
from tercet_server.requests.scope import ServerState
from tercet_server.ui import routes as ui


class Application:
    def __init__(self, server: ServerState, access: AccessControl) -> None:
        self.server = server
        self._access = access
        self._routers = {dialect: _router(dialect) for dialect in DIALECTS}
        self._routers[TERCET].register_blueprint(ui.blueprint)

    async def __call__(
        self, asgi: Scope, receive: ASGIReceiveCallable, send: ASGISendCallable
    ) -> None:
        if asgi["type"] == "lifespan":
            await self._routers[TERCET](asgi, receive, send)
            return
        path = _normalize_path(asgi["path"])
        headers = Headers([(k.decode("latin-1"), v.decode("latin-1")) for k, v in asgi["headers"]])
        dialect = next(each for each in self._routers if each.claims(path, headers))
        cors = self._access.cors_headers(headers)
        address = (asgi.get("client") or ("", 0))[0]
        caller, refusal = self._access.identify(path, headers, address)
        # The request's scope is opened here, as a route returns before its response has been sent.
        async with self.server.open_request(path, caller) as scope:
            # OpenAI's clients look for the first name, and Anthropic's for the second.
            ids = dict.fromkeys(["x-request-id", "request-id"], scope.stats.id)
            exchange = _Exchange(asgi["type"], send, ids | cors)
            if cors and asgi.get("method") == "OPTIONS":  # a CORS preflight carries no key
                await exchange.answer(204, {}, b"")
                return
            refusal = refusal or _check_route(self._routers[dialect], asgi, path)
            if asgi["type"] == "http" and not refusal:
                if dialect.takes_forms:
                    scope.expect_upload()
                try:
                    length = headers.get("content-length", 0, type=int)
                    await scope.body.read(receive, length, headers.get("content-encoding", ""))
                except ApiError as error:
                    refusal = error
                except EOFError:
                    return
            if refusal:
                scope.stats.fail(refusal)
                await exchange.refuse(refusal, dialect)
                return
            inner: Any = {**asgi, "path": path, "tercet.scope": scope, "tercet.receive": receive}
            # A WebSocket is busy only while it carries a reply.
            busy = keep_connection() if asgi["type"] == "http" else nullcontext()
            with busy, on_behalf_of(scope.client):
                # Quart receives nothing: it would keep copies of bodies, and at a disconnect cancel
                # the last send. `http/connection.py` cancels a departed client's requests.
                await self._routers[dialect](inner, trio.sleep_forever, exchange.send)


def _router(dialect: Dialect) -> QuartTrio:
    """Each dialect has its own, as two may have the same path."""
    router = QuartTrio(__name__, static_folder=None)
    router.config["RESPONSE_TIMEOUT"] = None  # it would silently cut a long stream
    for route in dialect.routes:
        name, view = f"{route.method} {route.path}", partial(dialect.answer, route)
        if route.method == "WS":
            router.add_websocket(route.path, name, view)
        else:
            router.add_url_rule(route.path, name, view, methods=[route.method])
    router.register_error_handler(Exception, partial(_answer_error, dialect))
    return router


def _check_route(router: QuartTrio, asgi: Any, path: str) -> ApiError | None:
    """Quart would look only once the body has been read."""
    method, is_socket = asgi.get("method", "GET"), asgi["type"] == "websocket"
    try:
        router.url_map.bind("").match(path, method, websocket=is_socket)
    except WebsocketMismatch:
        sockets = ", ".join(route.path for route in all_routes() if route.method == "WS")
        return invalid(f"each of {sockets} takes a WebSocket, and no other route does")
    except (NotFound, MethodNotAllowed) as error:
        return missing_route(method, path, error)
    return None


async def _answer_error(dialect: Dialect, error: Exception) -> Response:
    request_scope().stats.fail(answer := api_error(error))
    return json_response(dialect.error_body(answer), answer.status, answer.headers)


class _Exchange:
    """Wraps ASGI's `send`, and adds the headers that every response has."""

    def __init__(self, kind: str, send: ASGISendCallable, headers: dict[str, str]) -> None:
        self._prefix = "http" if kind == "http" else "websocket.http"
        self._send = send
        self._headers = headers

    async def send(self, message: Any) -> None:
        if message["type"] == f"{self._prefix}.response.start":
            message["headers"] = [*message["headers"], *_encode(self._headers)]
        await self._send(message)

    async def answer(self, status: int, headers: dict[str, str], body: bytes) -> None:
        start = {"status": status, "headers": _encode(headers)}
        await self.send({"type": f"{self._prefix}.response.start", **start})
        await self.send({"type": f"{self._prefix}.response.body", "body": body})

    async def refuse(self, error: ApiError, dialect: Dialect) -> None:
        body = json.dumps(dialect.error_body(error)).encode()
        headers = {
            "content-type": "application/json",
            "content-length": str(len(body)),
            "connection": "close",  # the request's body is left unread
        }
        await self.answer(error.status, headers | error.headers, body)


def _encode(headers: dict[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]


def _normalize_path(target: str) -> str:
    """Without doubled or final slashes, or the scheme and host that a proxy's client sends."""
    path = re.sub(r"^https?://[^/]*", "", target)
    return "/" + "/".join(part for part in path.split("/") if part)
