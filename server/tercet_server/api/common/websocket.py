"""The base of both WebSocket APIs: many replies at once, each with a scope of its own."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial

import trio
from quart import websocket

from tercet_engine.types.errors import leaves
from tercet_server.api.common.parsing import load_object, run_parser
from tercet_server.api.common.rendering import Json, encode_event
from tercet_server.api.common.state import request_scope, server_state
from tercet_server.http.connection_limit import keep_connection
from tercet_server.http.errors import ApiError, api_error, invalid
from tercet_server.requests.scope import RequestScope
from tercet_server.requests.tracker import LiveScopes

MAX_REPLIES_PER_SOCKET = 256
MAX_ID_LENGTH = 256
PROTOCOL = "tercet"
_GOING_AWAY = 1001

_Reply = Callable[[RequestScope], Awaitable[None]]


class ReplySocket(ABC):
    def __init__(self) -> None:
        self._server = server_state()
        self._caller = request_scope().stats.caller
        self._replies = LiveScopes()

    @abstractmethod
    async def handle(self, message: Json, size: int) -> None:
        """Act on a message of this many bytes, or raise to refuse it."""

    @abstractmethod
    def refusal(self, error: ApiError, message: Json) -> Json:
        """The error event for a refused message. `message` is empty if it was not JSON."""

    async def serve(self) -> None:
        """Until the socket closes, which cancels this, or the server has drained."""
        # A browser that offers its key as a subprotocol needs one of its offers back.
        offered = PROTOCOL in websocket.requested_subprotocols
        await websocket.accept(subprotocol=PROTOCOL if offered else None)
        async with trio.open_nursery() as self._nursery:
            self._nursery.start_soon(self._receive)
            await self._server.requests.draining.wait()
            await self._replies.wait_until_empty()
            await websocket.close(_GOING_AWAY, "the server is shutting down")
            self._nursery.cancel_scope.cancel()

    async def start(self, reply: _Reply, size: int) -> None:
        """Run a reply in its own task and scope. On return, it has reached its first checkpoint.

        `size` is that of its message.
        """
        if len(self._replies) >= MAX_REPLIES_PER_SOCKET:
            limit = f"a socket may carry at most {MAX_REPLIES_PER_SOCKET} replies at once"
            raise ApiError(429, "overloaded", limit)
        await self._nursery.start(self._run, reply, size)

    async def send(self, message: Json) -> None:
        await websocket.send(encode_event(message))

    async def _run(self, reply: _Reply, size: int, task_status: trio.TaskStatus[None]) -> None:
        async with self._server.requests.open(websocket.path, self._caller) as scope:
            with self._replies.holding(scope), keep_connection():
                scope.claim_bytes(size)
                task_status.started()
                await reply(scope)

    async def _receive(self) -> None:
        # One message at a time, so that a cancel always finds the request that came before it.
        while True:
            await self._on_message(await websocket.receive() or "")

    async def _on_message(self, data: str | bytes) -> None:
        message: Json = {}
        try:
            message = await run_parser(len(data), partial(load_object, data))
            await self.handle(message, len(data))
        except Exception as error:
            async with self._server.requests.open(websocket.path, self._caller) as scope:
                scope.stats.fail(refusal := api_error(leaves(error)[0]))
                await self.send(self.refusal(refusal, message))


def is_id(value: object) -> bool:
    return isinstance(value, str | int) and len(str(value)) <= MAX_ID_LENGTH


def bad_id(param: str) -> ApiError:
    problem = f"Input should be a string of at most {MAX_ID_LENGTH} characters"
    return invalid(f"{param}: {problem}", param)
