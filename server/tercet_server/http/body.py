"""Reads an HTTP request's body or a WebSocket's message, with a maximum size and a minimum rate."""

import zlib
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, cast

import trio

from tercet_server.http.connection_limit import has_unread_input
from tercet_server.http.errors import ApiError, invalid

Part = dict[str, Any]
"""An ASGI event with `body` and `more_body`. `connection.py` gives WebSockets these too."""
Receive = Callable[[], Awaitable[Any]]
"""ASGI's, which gives a `Part`, or another event when the client has left."""

_MIN_BYTES_PER_SECOND = 8192
_CATCH_UP_SECONDS = 1  # for a server that is behind with reading
_INFLATED_SLICE = 2**20


class BodyLimits(NamedTuple):
    max_bytes: int
    stall_timeout: float


class Body:
    """The one owner of a request's bytes, from the first until `close`.

    `claim` is told each size before the body grows to it, and raises an `ApiError` to refuse.
    """

    def __init__(self, limits: BodyLimits, claim: Callable[[int], None]) -> None:
        self.data = bytearray()
        self._limit, self._stall_timeout = limits
        self._claim = claim
        self._claimed = 0

    def __len__(self) -> int:
        return len(self.data)

    async def read(self, receive: Receive, length: int = 0, encoding: str = "") -> None:
        """`length` and `encoding` are as declared. Raises `EOFError` if the client leaves first."""
        inflater, received = _inflater(encoding.strip().lower()), 0
        self._make_room(length)
        deadline = trio.current_time() + self._stall_timeout
        while "body" in (part := await _receive_by(deadline, receive)):
            self._make_room(received := received + len(part["body"]))
            if inflater:
                await self._inflate(inflater, part["body"], is_last=not part["more_body"])
            else:
                self.data += part["body"]
            # Each byte extends the deadline a little, so a trickle cannot hold its room.
            now, earned = trio.current_time(), len(part.pop("body")) / _MIN_BYTES_PER_SECOND
            deadline = min(max(deadline, now) + earned, now + self._stall_timeout)
            if not part["more_body"]:
                return
        raise EOFError

    def close(self) -> None:
        """In place, as frames that refer to the bytes may wait for the garbage collector."""
        self.data.clear()

    async def _inflate(self, inflater: "zlib._Decompress", data: bytes, *, is_last: bool) -> None:
        try:
            while inflated := inflater.decompress(data, _INFLATED_SLICE):
                self._make_room(len(self.data) + len(inflated))
                self.data += inflated
                data = inflater.unconsumed_tail
                await trio.lowlevel.checkpoint()
        except zlib.error:
            raise invalid("the body is not valid gzip or deflate") from None
        if inflater.unused_data or (is_last and not inflater.eof):
            raise invalid("the body is not valid gzip or deflate: it must be one whole stream")

    def _make_room(self, size: int) -> None:
        if size > self._limit:
            problem = f"the request's body is over the limit of {self._limit} bytes"
            raise ApiError(413, "request_too_large", f"{problem} (--max-body-bytes)")
        if size > self._claimed:
            self._claim(size)
            self._claimed = size


async def _receive_by(deadline: float, receive: Receive) -> Part:
    while True:
        with trio.move_on_at(deadline):
            return cast(Part, await receive())
        if not has_unread_input():
            raise ApiError(408, "request_timeout", "the request's body came too slowly")
        deadline = trio.current_time() + _CATCH_UP_SECONDS


def _inflater(encoding: str) -> "zlib._Decompress | None":
    if encoding in ("br", "zstd", "compress"):
        raise ApiError(415, "unsupported_encoding", f"{encoding} is not supported; use gzip")
    # With 32 added, zlib reads either format's header.
    is_compressed = encoding in ("gzip", "x-gzip", "deflate")
    return zlib.decompressobj(zlib.MAX_WBITS + 32) if is_compressed else None
