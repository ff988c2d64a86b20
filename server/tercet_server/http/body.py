"""Reads a request's body, with a maximum size and a minimum rate."""

import zlib
from collections.abc import Callable
from contextlib import suppress

import trio
from hypercorn.typing import ASGIReceiveCallable
from werkzeug.datastructures import Headers

from tercet_server.http.errors import ApiError, invalid

_MIN_BYTES_PER_SECOND = 8192


async def read_body(
    receive: ASGIReceiveCallable,
    headers: Headers,
    limit: int,
    stall_timeout: float,
    claim: Callable[[int], None],
) -> bytes:
    """Raises `EOFError` if the client leaves first. `claim` is told the size, as that is known."""
    _check_size(declared := headers.get("content-length", 0, type=int), limit)
    claim(declared)
    body = bytearray()
    with trio.move_on_after(stall_timeout) as timeout:
        while (message := await receive())["type"] == "http.request":
            body += message["body"]
            _check_size(len(body), limit)
            if not message["more_body"]:
                whole = _decompress(bytes(body), headers.get("content-encoding", ""), limit)
                claim(len(whole))
                return whole
            if len(body) > declared:
                claim(len(body))
            # Each byte extends the deadline a little, so a trickle cannot hold a connection open.
            earned = timeout.deadline + len(message["body"]) / _MIN_BYTES_PER_SECOND
            timeout.deadline = min(earned, trio.current_time() + stall_timeout)
        raise EOFError
    raise ApiError(408, "request_timeout", "the request's body came too slowly")


def _decompress(body: bytes, encoding: str, limit: int) -> bytes:
    encoding = encoding.strip().lower()
    if encoding in ("br", "zstd", "compress"):
        raise ApiError(415, "unsupported_encoding", f"{encoding} is not supported; use gzip")
    if encoding not in ("gzip", "x-gzip", "deflate"):
        return body  # some clients put a charset here
    for header in zlib.MAX_WBITS | 32, -zlib.MAX_WBITS:  # gzip's or zlib's, or none
        with suppress(zlib.error):
            inflater = zlib.decompressobj(header)
            inflated = inflater.decompress(body, limit + 1)
            _check_size(len(inflated), limit)
            if inflater.eof:
                return inflated
    raise invalid(f"the body is not valid {encoding}")


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(
            413,
            "request_too_large",
            f"the request's body is over the limit of {limit} bytes (--max-body-bytes)",
        )
