"""A WebSocket that carries many replies, whatever its messages look like."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

import trio
from quart import websocket

from tercet_server.api.common.parsing import load_object, parse_beside
from tercet_server.api.common.rendering import Json, encode_event
from tercet_server.api.common.state import current_call
from tercet_server.http.errors import ApiError, api_error, invalid
from tercet_server.requests.generation import Generation, GenerationInput
from tercet_server.requests.stats import RequestStats
from tercet_server.requests.tracker import Live, Service

MAX_REPLIES_A_SOCKET = 256
MAX_ID_LENGTH = 256
PROTOCOL = "tercet"
_GOING_AWAY = 1001


class Turn:
    """One reply on a socket. It can be cancelled even before its generation has begun."""

    def __init__(self, service: Service, record: RequestStats) -> None:
        self.record = record
        self.ended = trio.Event()
        self._service = service
        self._generation: Generation | None = None
        self._cancelled = False

    def cancel(self) -> None:
        self._cancelled = True
        if self._generation:
            self._generation.stop("cancelled")

    @asynccontextmanager
    async def generating(self, job: GenerationInput) -> AsyncIterator[Generation]:
        """The generation's KV blocks are free when the block exits."""
        async with trio.open_nursery() as nursery:
            self._generation = self._service.generate(job, nursery, self.record)
            if self._cancelled:
                self.cancel()
            yield self._generation


class ReplySocket(ABC):
    def __init__(self) -> None:
        self._service = current_call().service
        self._turns: Live[Turn] = Live()

    @abstractmethod
    async def obey(self, message: Json, size: int) -> None:
        """Act on a message of this many bytes, or raise to refuse it."""

    @abstractmethod
    def refusal(self, error: ApiError, message: Json) -> Json:
        """The answer to a message that was refused. It is empty if it was not even JSON."""

    async def serve(self) -> None:
        """Until the socket closes, which cancels this, or the server has drained."""
        # A browser that offers its key as a subprotocol needs one of its offers back.
        offered = PROTOCOL in websocket.requested_subprotocols
        await websocket.accept(subprotocol=PROTOCOL if offered else None)
        async with trio.open_nursery() as self._nursery:
            self._nursery.start_soon(self._receive)
            await self._service.draining.wait()
            await self._turns.wait_until_empty()
            await websocket.close(_GOING_AWAY, "the server is shutting down")
            self._nursery.cancel_scope.cancel()

    async def start(self, reply: Callable[[Turn], Awaitable[None]]) -> None:
        """Run a reply in a task of its own. On return, it has run up to its first checkpoint."""
        if len(self._turns) >= MAX_REPLIES_A_SOCKET:
            limit = f"a socket may carry at most {MAX_REPLIES_A_SOCKET} replies at once"
            raise ApiError(429, "overloaded", limit)
        await self._nursery.start(self._run, reply)

    async def send(self, message: Json) -> None:
        await websocket.send(encode_event(message))

    async def _run(
        self, reply: Callable[[Turn], Awaitable[None]], task_status: trio.TaskStatus[None]
    ) -> None:
        with (
            self._service.request(websocket.path) as record,
            self._turns.holding(Turn(self._service, record)) as turn,
        ):
            task_status.started()
            await reply(turn)
            turn.ended.set()

    async def _receive(self) -> None:
        # One message at a time, so that a cancel always finds the request that came before it.
        while True:
            await self._handle(await websocket.receive() or "")

    async def _handle(self, data: str | bytes) -> None:
        message: Json = {}
        try:
            message = await parse_beside(len(data), partial(load_object, data))
            await self.obey(message, len(data))
        except Exception as error:
            with self._service.request(websocket.path) as record:
                record.fail(refusal := api_error(error))
                await self.send(self.refusal(refusal, message))


def is_id(value: object) -> bool:
    return isinstance(value, str | int) and len(str(value)) <= MAX_ID_LENGTH


def bad_id(param: str) -> ApiError:
    return invalid(
        f"{param}: Input should be a string of at most {MAX_ID_LENGTH} characters", param
    )
