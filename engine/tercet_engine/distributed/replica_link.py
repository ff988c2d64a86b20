"""The front's connection to one replica, and the messages on it beside commands and reports."""

import logging
import math
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import count
from typing import Any, NamedTuple

import trio

from tercet_engine.distributed import wire
from tercet_engine.distributed.group import Worker
from tercet_engine.distributed.heartbeat import listen
from tercet_engine.distributed.launching import launch
from tercet_engine.loading.spec import MemoryProfile
from tercet_engine.types.errors import WorkersLostError
from tercet_engine.types.options import EngineOptions

logger = logging.getLogger(__name__)

MODULE = "tercet_engine.replica"
_SILENCE_SECONDS = 10  # once it serves. Its streams wait this long if its machine has gone.
_LAST_WORDS_SECONDS = 0.2  # for its last report, which says whose step it died in


class Loaded(NamedTuple):
    profile: MemoryProfile
    context: int
    fingerprint: bytes
    """Of its weights."""


class Call(NamedTuple):
    id: int
    method: str
    arguments: Sequence[object]


class Answer(NamedTuple):
    id: int
    result: Any


class Freed(NamedTuple):
    request_id: int


class Link:
    def __init__(self, worker: Worker, step_timeout: float) -> None:
        self.name = worker.name
        self.on_message: Callable[[Any], None] = lambda message: None
        self._stream = trio.SocketStream(trio.socket.from_stdlib_socket(worker.calls))
        self._timeout = step_timeout
        self._outbox, self._unsent = trio.open_memory_channel[object](math.inf)
        self._ids, self._calls = count(), dict[int, trio.MemorySendChannel[Any]]()

    def send(self, message: object) -> None:
        self._outbox.send_nowait(message)

    async def call(self, method: str, *arguments: object) -> Any:
        """Of the replica's `Relay`. Raises its error, or a `WorkersLostError` if it has gone."""
        call = Call(next(self._ids), method, arguments)
        self._calls[call.id], answers = trio.open_memory_channel[Any](1)
        self.send(call)
        try:
            result = await answers.receive()
        except trio.EndOfChannel:
            raise WorkersLostError(f"{self.name} has ended") from None
        finally:
            del self._calls[call.id]
        if isinstance(result, Exception):
            raise result
        return result

    def expect_heartbeats(self) -> None:
        """From now on it loads nothing, so a short silence means that it has gone."""
        self._timeout = min(self._timeout, _SILENCE_SECONDS)

    async def write(self) -> None:
        async for first in self._unsent:
            more = range(self._unsent.statistics().current_buffer_used)
            # In one pickle, so that the replies to a prompt share it.
            messages = [first, *(self._unsent.receive_nowait() for _ in more)]
            with suppress(trio.BrokenResourceError):  # `read` first takes what it had sent
                await self._stream.send_all(wire.frame(messages))
            del first, messages

    async def read(self) -> None:
        buffer = bytearray()
        with suppress(trio.BrokenResourceError):
            async for data in self._stream:
                buffer += data
                for message in wire.take_messages(buffer):
                    if not isinstance(message, Answer):
                        self.on_message(message)
                    elif message.id in self._calls:
                        self._calls[message.id].send_nowait(message.result)
        raise WorkersLostError(f"{self.name} has ended")

    async def watch(self, heartbeat: socket.socket) -> None:
        try:
            await listen(self.name, heartbeat, lambda: self._timeout, logging.WARNING)
        except WorkersLostError:
            await trio.sleep(_LAST_WORDS_SECONDS)
            raise

    def close(self) -> None:
        self._stream.socket.close()
        for answers in self._calls.values():
            answers.close()


@asynccontextmanager
async def open_link(name: str, options: EngineOptions) -> AsyncIterator[Link]:
    """Start a replica. Its death cancels the block, and after the block it is gone."""
    async with launch(MODULE, [name], options) as [worker]:
        logger.info("started %s", worker.name)
        link = Link(worker, options.step_timeout)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(link.write)
                nursery.start_soon(link.read)
                nursery.start_soon(link.watch, worker.heartbeat)
                yield link
                nursery.cancel_scope.cancel()
        finally:
            link.close()
