"""The base of both WebSocket APIs: many replies at once, each with a scope of its own."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import cast

import trio
from pydantic_core import from_json
from quart import websocket

from tercet_engine import leaves
from tercet_server.api.common.dialect import Dialect, request_scope
from tercet_server.api.common.rendering import Json, encode_event
from tercet_server.http.body import Part, Receive
from tercet_server.http.connection_limit import keep_connection
from tercet_server.http.errors import ApiError, api_error, invalid
from tercet_server.requests.scope import LiveScopes, RequestScope

MAX_REPLIES_PER_SOCKET = 256
MAX_ID_LENGTH = 256
PROTOCOL = "tercet"
_GOING_AWAY = 1001
_CLOSE_CODES = {408: 1008, 413: 1009}  # for a message that is too slow, or too large
_START_BYTES = 4096

Reply = Callable[[RequestScope], Awaitable[None]]


class ReplySocket(ABC):
    """Each message has a scope, as an HTTP request has, from its first byte to its reply's end."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._server, self._caller = request_scope().server, request_scope().stats.caller
        self._replies = LiveScopes()
        self._receive = cast(Receive, websocket.scope.get("tercet.receive"))
        self._first_part: Part | None = None
        self._in_message = self._is_closing = False

    @abstractmethod
    async def handle(self, message: Json, size: int) -> Reply | None:
        """Act on a message of this many bytes, or raise to refuse it.

        If it starts a reply, that reaches its first checkpoint before the next message is handled.
        """

    @abstractmethod
    def refusal(self, error: ApiError, message: Json) -> Json:
        """The error event for a refused message. `message` is as much of it as could be read."""

    async def serve(self) -> None:
        """Until the socket closes, which cancels this, or the server has drained."""
        # A browser that offers its key as a subprotocol needs one of its offers back.
        offered = PROTOCOL in websocket.requested_subprotocols
        with keep_connection():
            await websocket.accept(subprotocol=PROTOCOL if offered else None)
        async with trio.open_nursery() as self._nursery:
            self._nursery.start_soon(self._serve_messages)
            await self._server.draining.wait()
            await self._replies.wait_until_empty()
            await self._close(_GOING_AWAY, "the server is shutting down")

    async def send(self, message: Json) -> None:
        if self._is_closing:
            await trio.sleep_forever()
        await websocket.send(encode_event(message))

    async def _serve_messages(self) -> None:
        # One at a time, so that a cancel always finds the request that came before it.
        while True:
            while self._in_message:  # the rest of one that was refused
                await self._next_part()
            self._first_part = await self._receive()
            if "body" in self._first_part:  # and not the event of the handshake
                await self._nursery.start(self._serve_message)

    async def _next_part(self) -> Part:
        part, self._first_part = self._first_part or await self._receive(), None
        self._in_message = part["more_body"]
        return part

    async def _serve_message(self, task_status: trio.TaskStatus[None]) -> None:
        async with self._server.open_request(websocket.path, self._caller) as scope:
            if reply := await self._read(scope):
                with self._replies.holding(scope), keep_connection():
                    task_status.started()
                    try:
                        return await reply(scope)
                    finally:
                        del reply  # it holds the request, and Quart's cycles keep this frame
        return task_status.started()

    async def _read(self, scope: RequestScope) -> Reply | None:
        message: Json = {}
        try:
            await scope.body.read(self._next_part)
            with keep_connection():
                message = await self._dialect.parse_body(scope, lambda value: value)
                reply = await self.handle(message, len(scope.body))
            if reply and len(self._replies) >= MAX_REPLIES_PER_SOCKET:
                limit = f"a socket may carry at most {MAX_REPLIES_PER_SOCKET} replies at once"
                raise ApiError(429, "overloaded", limit)
            return reply
        except Exception as error:
            scope.stats.fail(refusal := api_error(leaves(error)[0]))
        if refusal.status == 429 and not message:
            message = _first_fields(scope.body.data)
        scope.body.close()
        if code := _CLOSE_CODES.get(refusal.status):
            await self._close(code)
        await self.send(self.refusal(refusal, message))
        return None

    async def _close(self, code: int, reason: str = "") -> None:
        """The replies are cancelled last: one that was cut off in a send would drop the socket."""
        if not self._is_closing:
            self._is_closing = True
            await websocket.close(code, reason)
            self._nursery.cancel_scope.cancel()


def _first_fields(start: bytearray) -> Json:
    """Of a message that there was no room for, as its client waits for an answer with its id."""
    with suppress(ValueError):
        if isinstance(fields := from_json(start[:_START_BYTES], allow_partial=True), dict):
            return fields
    return {}


def is_id(value: object) -> bool:
    return isinstance(value, str | int) and len(str(value)) <= MAX_ID_LENGTH


def bad_id(param: str) -> ApiError:
    problem = f"Input should be a string of at most {MAX_ID_LENGTH} characters"
    return invalid(f"{param}: {problem}", param)
