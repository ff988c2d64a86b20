"""Hypercorn's handling of a connection, patched so that a bad client harms only itself.

All use of Hypercorn's private classes is here, and it is why the minor version is pinned.
"""

import copy
import json
import math
import os
import re
import socket
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import h11
import hypercorn.trio.run
import structlog
import trio
from hypercorn.events import Closed, Event, RawData
from hypercorn.protocol import events
from hypercorn.protocol.h11 import H11Protocol
from hypercorn.protocol.ws_stream import WSStream
from hypercorn.trio.tcp_server import TCPServer
from wsproto.events import Ping

from tercet_engine import leaves
from tercet_server.http.connection_limit import ConnectionLimit, has_unread_input, note_progress
from tercet_server.http.errors import ApiError

logger = structlog.get_logger(__name__)

_ACCEPT_BURST = 4  # each takes milliseconds to serve, and all replies wait for the whole burst
_PART_BYTES = 2**16  # the most that is parsed at once, and so the most in one ASGI event
_QUEUED_PARTS = 2  # their bytes are counted only once a `Body` has them
_READ_AHEAD, _READ_AHEAD_OF_ALL = 2**20, 64 * 2**20
# A WebSocket frame takes microseconds to parse, and may be only six bytes long.
_FRAMES_SLICE, _FRAMES_SECONDS = 2048, 0.001
_SEND_SLICE = 2**16  # each slice gets the whole stall timeout, so a slow link is not a stalled one
_PING_SECONDS, _PINGS_PER_TIMEOUT = 10, 3
_LINGER_SECONDS, _MAX_LINGER_SECONDS = 5, 30  # of silence, and in all


def install_connections(stall_timeout: float, drain_timeout: float, max_connections: int) -> None:
    """Patch every Hypercorn server that this process starts from now on."""
    worker: Any = hypercorn.trio.run
    limit = ConnectionLimit(max_connections)
    worker.TCPServer = partial(_Connection, limit, stall_timeout, drain_timeout)
    worker.trio = SimpleNamespace(**{**vars(trio), "SocketListener": partial(_Listener, limit)})


class _Listener(trio.abc.Listener[trio.SocketStream]):
    """Accepts in bursts. Trio accepts one per iteration of its loop, which is slow under load."""

    def __init__(self, limit: ConnectionLimit, listening: trio.socket.SocketType) -> None:
        self._limit = limit
        self._stock = trio.SocketListener(listening)
        self._plain = socket.socket(fileno=os.dup(listening.fileno()))
        self._plain.setblocking(False)
        self._accepted = 0

    async def accept(self) -> trio.SocketStream:
        while True:
            stream = await self._accept_any()
            with ExitStack() as unless_admitted:
                unless_admitted.callback(stream.socket.close)
                if await self._limit.admit():
                    unless_admitted.pop_all()
                    return stream
                await _turn_away(stream)

    async def _accept_any(self) -> trio.SocketStream:
        self._accepted += 1
        if self._accepted % _ACCEPT_BURST:
            with suppress(OSError):  # none is waiting, or an error that Trio knows how to handle
                return trio.SocketStream(trio.socket.from_stdlib_socket(self._plain.accept()[0]))
        return await self._stock.accept()

    async def aclose(self) -> None:
        self._plain.close()
        await self._stock.aclose()


async def _turn_away(stream: trio.SocketStream) -> None:
    """It never waits for the client, which may therefore see only a reset."""
    error = ApiError(503, "too_many_connections", "all of the server's connections are busy")
    body = json.dumps(error.body)
    head = f"HTTP/1.1 503 \r\nretry-after: 1\r\nconnection: close\r\ncontent-length: {len(body)}"
    with suppress(trio.BrokenResourceError):
        if stream.socket.is_readable():
            await stream.receive_some()
        await stream.send_all(f"{head}\r\n\r\n{body}".encode())


class _Connection(TCPServer):
    """One cancel scope owns the connection and every request on it. Any end cancels that scope."""

    def __init__(
        self, limit: ConnectionLimit, stall_timeout: float, drain_timeout: float, *stock: Any
    ) -> None:
        super().__init__(*stock)
        self._limit = limit
        # Hypercorn's master process takes the signals, and would cut its workers' replies at 3 s.
        self.config.graceful_timeout = max(self.config.graceful_timeout, drain_timeout)
        self.config = config = copy.copy(self.config)
        config.keep_alive_timeout = min(config.keep_alive_timeout, stall_timeout)  # slow headers
        config.max_app_queue_size = _QUEUED_PARTS
        config.websocket_max_message_size = sys.maxsize  # a `Body` has the limit
        config.websocket_ping_interval = None
        self._stall_timeout = stall_timeout
        self._scope = trio.CancelScope()
        self._socket: Any = getattr(self.stream, "transport_stream", self.stream)
        if isinstance(self.stream, trio.SSLStream):
            self.stream.context.set_alpn_protocols(["http/1.1"])
        self._unparsed = bytearray()
        self._last_parts = deque[dict[str, Any]](maxlen=_QUEUED_PARTS + 2)  # and one at each end
        self._unparsed_changed = trio.lowlevel.ParkingLot()

    async def run(self) -> None:
        with self._limit.hold(self._has_input):
            try:
                with self._scope:
                    await super().run()
            except Exception as error:  # Hypercorn would let this end the process
                names = ", ".join(type(e).__name__ for e in leaves(error))  # no client's text
                logger.warning("dropped a connection that broke protocol", error=names)
            finally:
                # Reference cycles in Hypercorn would keep these for the garbage collector.
                self._unparsed.clear()
                for part in self._last_parts:
                    part.clear()
                await self._linger()

    def _has_input(self) -> bool:
        """Whether the client is waiting for the server to read what it has sent."""
        return not self._scope.cancel_called and (
            bool(self._unparsed) or self._socket.socket.is_readable()
        )

    async def protocol_send(self, event: Event) -> None:
        if isinstance(event, RawData):
            await self._send(event.data)
        elif isinstance(event, Closed):
            await self._close()
        else:
            await super().protocol_send(event)

    async def _send(self, data: bytes) -> None:
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            if not (data := self._send_nowait(data)):
                return
            async with self.send_lock:
                for start in range(0, len(data), _SEND_SLICE):
                    with trio.fail_after(self._stall_timeout):
                        await self.stream.send_all(data[start : start + _SEND_SLICE])
        except trio.TooSlowError:
            logger.warning("dropped a client that stopped reading")
            await self._close()
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            await self._close()
        except trio.Cancelled:
            self._scope.cancel()  # half a message may have gone out
            raise

    def _send_nowait(self, data: bytes) -> bytes:
        """Returns the rest. An event nearly always fits, which saves three turns of Trio's loop."""
        if len(data) < _SEND_SLICE and self._socket is self.stream and not self.send_lock.locked():
            with suppress(OSError):
                return data[os.write(self._socket.socket.fileno(), data) :]
        return data

    async def _read_data(self) -> None:
        """Keep reading while the parser waits for a reply to end, or a hang-up would go unseen."""
        stock = self.protocol
        protocol = stock.protocol = _Http1(
            self._stall_timeout,
            self._last_parts.append,
            *(self.app, self.config, self.context, stock.task_group, stock.state),
            *(stock.ssl, stock.client, stock.server, self.protocol_send),
        )
        self._task_group.spawn(self._parse, protocol)
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError, trio.TooSlowError):
            while data := await self.stream.receive_some():
                note_progress(len(data))
                protocol.unanswered_pings = 0
                self._unparsed += data
                self._unparsed_changed.unpark_all()
                if len(self._unparsed) > _PART_BYTES:
                    await self._wait_for_parser(protocol)
        await self._close()

    async def _wait_for_parser(self, protocol: "_Http1") -> None:
        room = min(_READ_AHEAD, _READ_AHEAD_OF_ALL // self._limit.open)
        # Input behind a whole request waits for its reply, and could hide a hang-up until then.
        is_pipelined = protocol.connection.their_state in (h11.DONE, h11.MUST_CLOSE)
        with trio.fail_after(self._stall_timeout if is_pipelined else math.inf):
            while len(self._unparsed) > max(room, _PART_BYTES):
                await self._unparsed_changed.park()

    async def _parse(self, protocol: "_Http1") -> None:
        while True:
            while not self._unparsed:
                await self._unparsed_changed.park()
            await protocol.handle(RawData(self._take_part()))

    def _take_part(self) -> bytes:
        part = bytes(self._unparsed[:_PART_BYTES])
        del self._unparsed[:_PART_BYTES]
        self._unparsed_changed.unpark_all()
        return part

    async def _close(self) -> None:
        self._scope.cancel()
        await trio.lowlevel.checkpoint()

    async def _idle_timeout(self) -> None:
        """Hypercorn cancels this when a request's headers have been read."""
        with trio.move_on_after(self.config.keep_alive_timeout):
            await self.context.terminated.wait()
        while self._has_input():  # noqa: ASYNC110 (the server is behind, which is rare)
            await trio.sleep(1)
        self._scope.cancel()

    async def _linger(self) -> None:
        """Close gently: with input unread, the kernel would reset, and the reply could be lost."""
        async with self._socket:
            with trio.move_on_after(_LINGER_SECONDS) as timeout, suppress(trio.BrokenResourceError):
                latest = trio.current_time() + _MAX_LINGER_SECONDS
                await self._socket.send_eof()
                # Most clients read a refusal only when they have sent the whole body.
                while data := await self._socket.receive_some():
                    note_progress(len(data))
                    timeout.deadline = min(trio.current_time() + _LINGER_SECONDS, latest)


class _Http1(H11Protocol):
    def __init__(self, stall_timeout: float, on_part: Callable[[Any], None], *stock: Any) -> None:
        super().__init__(*stock)
        self._on_part = on_part
        self.unanswered_pings = 0
        self._stall_timeout = stall_timeout
        self.connection = _Parser(h11.SERVER, self.config.h11_max_incomplete_size)

    async def handle(self, event: Event) -> None:
        if isinstance(event, RawData) and isinstance(self.stream, WSStream):
            await self._handle_frames(event.data, self.stream)
        else:
            await super().handle(event)

    async def _handle_frames(self, data: bytes, stream: WSStream) -> None:
        """Pass a message on in parts, as an HTTP body is, so that it counts from its first byte."""
        since = trio.current_time()
        for start in range(0, len(data), _FRAMES_SLICE):
            await super().handle(RawData(data[start : start + _FRAMES_SLICE]))
            if trio.current_time() > since + _FRAMES_SECONDS:
                await trio.lowlevel.checkpoint()
                since = trio.current_time()
        if stream.buffer.length and stream.app_put:
            unfinished = stream.buffer.to_message() | {"more_body": True}
            stream.buffer.clear()
            await stream.app_put(unfinished)

    async def stream_send(self, event: events.Event) -> None:
        if isinstance(event, events.StreamClosed) and self.connection.their_state is not h11.DONE:
            # Hypercorn would first wait for room in the queue of an application that reads no more.
            await self.send(Closed())
        try:
            await super().stream_send(event)
        except h11.LocalProtocolError:  # Hypercorn has already answered this request with an error
            await self.send(Closed())
        if isinstance(event, events.EndBody) and isinstance(self.stream, WSStream):
            await self.send(Closed())  # the handshake was refused

    async def _check_protocol(self, event: h11.Request) -> None:
        """Never switch to HTTP/2, where Hypercorn buffers without bound."""

    async def _create_stream(self, request: h11.Request) -> None:
        note_progress()
        # No WebSocket compression: a frame is inflated whole, before its size is checked.
        headers = [header for header in request.headers if header[0] != b"sec-websocket-extensions"]
        if len(headers) < len(request.headers):
            request = h11.Request(
                method=request.method,
                target=request.target,
                headers=headers,
                http_version=request.http_version,
            )
        await super()._create_stream(request)
        if put := getattr(stream := self.stream, "app_put", None):
            vars(stream)["app_put"] = partial(self._put, put)
            if isinstance(stream, WSStream):
                self.task_group.spawn(self._ping, stream)

    async def _put(self, put: Callable[[Any], Awaitable[None]], event: dict[str, Any]) -> None:
        """A WebSocket's message gets the fields of an HTTP body's part."""
        if "text" in event:
            event["body"] = event.pop("bytes") or (event.pop("text") or "").encode()
            event.setdefault("more_body", False)
        self._on_part(event)
        await put(event)

    async def _ping(self, stream: WSStream) -> None:
        """Drop a silent peer. It counts pings, so that a server which stood still blames nobody."""
        seconds = min(_PING_SECONDS, self._stall_timeout / _PINGS_PER_TIMEOUT)
        await trio.sleep(seconds)  # a ping at once crashes a trio-websocket that closes at once
        while self.unanswered_pings * seconds < self._stall_timeout:
            if stream.handshake.accepted:
                self.unanswered_pings += not has_unread_input()  # its pong may be among that
                await stream._send_wsproto_event(Ping())
            await trio.sleep(seconds)
        await self.send(Closed())


class _Parser(h11.Connection):
    def next_event(self) -> Any:
        if self.their_state is h11.IDLE:
            # Some clients put a line break after a body, and RFC 9112 says to skip it.
            breaks = re.match(rb"[\r\n]+", self.trailing_data[0])
            if breaks:
                self._receive_buffer.maybe_extract_at_most(breaks.end())
        return super().next_event()
