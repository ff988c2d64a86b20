"""Sends a chat request over each transport: streaming, non-streaming ("whole") and WebSocket."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import trio
import trio_websocket

from tests.support.client import connect, open_request

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
SOCKET = "/v1/chat/ws"
TRANSPORTS = ["stream", "whole", "websocket"]
HANDSHAKE = {
    "upgrade": "websocket",
    "connection": "upgrade",
    "sec-websocket-version": "13",
    "sec-websocket-key": "MDEyMzQ1Njc4OWFiY2RlZg==",
}


class Socket:
    def __init__(self, connection: trio_websocket.WebSocketConnection) -> None:
        self.connection = connection

    async def send(self, reply_id: object, body: Any = None, kind: str = "chat") -> None:
        await self.connection.send_message(
            json.dumps({"type": kind, "id": reply_id, **(body or {})})
        )

    async def receive(self) -> Any:
        return json.loads(await self.connection.get_message())

    async def ending(self) -> tuple[str, Any]:
        """The text of the deltas up to the next `done` or `error`, and that message."""
        text = ""
        while (message := await self.receive())["type"] == "delta":
            text += message["delta"].get("content", "")
        return text, message


@asynccontextmanager
async def open_socket(port: int, path: str = SOCKET, **options: Any) -> AsyncIterator[Socket]:
    # Close the stream here, because trio-websocket leaves it open if the server closes first.
    async with await connect(port) as stream, trio.open_nursery() as nursery:
        wrap = trio_websocket.wrap_client_stream
        yield Socket(await wrap(nursery, stream, "localhost", path, **options))
        nursery.cancel_scope.cancel()


def frame(payload: bytes, opcode: int = 1, *, last: bool = True) -> bytes:
    """A client's WebSocket frame, with a mask of zeros."""
    size = len(payload)
    if size < 126:
        length = bytes([0x80 | size])
    else:
        length = b"\xfe" + size.to_bytes(2) if size < 2**16 else b"\xff" + size.to_bytes(8)
    return bytes([0x80 * last | opcode]) + length + bytes(4) + payload


def fragments(payload: bytes, size: int) -> bytes:
    """One text message, in frames of this many bytes."""
    starts = range(0, len(payload), size)
    return b"".join(
        frame(payload[at : at + size], 0 if at else 1, last=at == starts[-1]) for at in starts
    )


@asynccontextmanager
async def open_raw_socket(
    port: int, path: str = SOCKET, *, small_window: bool = False
) -> AsyncIterator[trio.SocketStream]:
    """A WebSocket after its handshake, for the caller's own frames."""
    async with open_request(port, path, None, HANDSHAKE, small_window=small_window) as response:
        assert (await response.stream.receive_some()).startswith(b"HTTP/1.1 101")
        yield response.stream


@asynccontextmanager
async def pending(
    port: int, transport: str, body: Any, *, small_window: bool = False
) -> AsyncIterator[trio.SocketStream]:
    """Send a chat request, read nothing, and disconnect when the block exits. Yields the socket."""
    if transport == "websocket":
        async with open_raw_socket(port, small_window=small_window) as stream:
            await stream.send_all(frame(json.dumps({"type": "chat", "id": "a", **body}).encode()))
            yield stream
    else:
        body = body | {"stream": transport == "stream"}
        async with open_request(port, CHAT, body, small_window=small_window) as response:
            yield response.stream


async def ending(port: int, transport: str, body: Any) -> tuple[str, Any]:
    """Run a chat request to its end. Returns its text, and its `stop_reason` or error code."""
    if transport == "websocket":
        async with open_socket(port) as socket:
            await socket.send("a", body)
            text, last = await socket.ending()
    else:
        async with open_request(port, CHAT, body | {"stream": transport == "stream"}) as response:
            if await response.head() == 200 and transport == "stream":
                chunks = [chunk async for chunk in response]
            else:
                chunks = [await response.json()]
        choices = [choice for chunk in chunks for choice in chunk.get("choices", [])]
        text = "".join(c.get("delta", c.get("message")).get("content", "") for c in choices)
        last = chunks[-1] if "error" in chunks[-1] else choices[-1]
    return text, last["error"]["code"] if "error" in last else last["stop_reason"]
