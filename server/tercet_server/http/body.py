"""Reads and parses a request's body or a WebSocket's message, within limits of size and time."""

import json
import zlib
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, cast

import trio

from tercet_engine import Client, replace_surrogates
from tercet_server.http.connection_limit import has_unread_input
from tercet_server.http.errors import ApiError, invalid

Part = dict[str, Any]
"""An ASGI event with `body` and `more_body`. `connection.py` gives WebSockets these too."""
Receive = Callable[[], Awaitable[Any]]
"""ASGI's, which gives a `Part`, or another event when the client has left."""

MAX_DEPTH = 64
MAX_CONTAINERS = 500_000
MAX_COMMAS = 2**22
_MIN_BYTES_PER_SECOND = 8192
_CATCH_UP_SECONDS = 1  # for a server that is behind with reading
_INFLATED_SLICE = 2**20
_SMALL_BYTES = 64 * 1024  # these always pass: the limit on connections bounds them
# Each may hold so many times what is still free, so that some is always left for the others.
_USER_FACTOR, _TENANT_FACTOR = 3, 7


class Body:
    """The one owner of a request's bytes, from the first until `close`.

    `claim` is told each size before the body grows to it, and raises an `ApiError` to refuse.
    """

    flag = "max_body_bytes"

    def __init__(self, max_bytes: int, stall_timeout: float, claim: Callable[[int], None]) -> None:
        self.data = bytearray()
        self._limit, self._stall_timeout = max_bytes, stall_timeout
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
                self._append(part["body"])
            # Each byte extends the deadline a little, so a trickle cannot hold its room.
            now, earned = trio.current_time(), len(part.pop("body")) / _MIN_BYTES_PER_SECOND
            deadline = min(max(deadline, now) + earned, now + self._stall_timeout)
            if not part["more_body"]:
                return
        raise EOFError

    def close(self) -> None:
        """In place, as frames that refer to the bytes may wait for the garbage collector."""
        self.data.clear()

    def _append(self, data: bytes) -> None:
        self.data += data

    async def _inflate(self, inflater: "zlib._Decompress", data: bytes, *, is_last: bool) -> None:
        try:
            while inflated := inflater.decompress(data, _INFLATED_SLICE):
                self._make_room(len(self) + len(inflated))
                self._append(inflated)
                data = inflater.unconsumed_tail
                await trio.lowlevel.checkpoint()
        except zlib.error:
            raise invalid("the body is not valid gzip or deflate") from None
        if inflater.unused_data or (is_last and not inflater.eof):
            raise invalid("the body is not valid gzip or deflate: it must be one whole stream")

    def _make_room(self, size: int) -> None:
        if size > self._limit:
            problem = f"the request's body is over the limit of {self._limit} bytes"
            error = ApiError(
                413, "request_too_large", f"{problem} (--{self.flag.replace('_', '-')})"
            )
            error.sizes = {"body_bytes": size, self.flag: self._limit}
            raise error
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


class BodyBudget:
    """Bounds the bytes of all the request bodies that the server holds at once."""

    def __init__(self, limit: int, flag: str = "--max-inflight-bytes") -> None:
        self._flag = flag
        self.freed_bytes = 0
        self._limit = limit
        self._claims: dict[object, tuple[Client, int]] = {}
        self._held = Counter[Hashable]()  # by user, by tenant, and under None by all

    def claim(self, owner: object, client: Client, size: int) -> None:
        """In place of the owner's last claim. Raises an `ApiError` if there is no room."""
        self.release(owner)
        if size <= _SMALL_BYTES:
            return
        held = self._held
        free = self._limit - held[None] - size
        shares = (client.id, _USER_FACTOR), (client.tenant, _TENANT_FACTOR)
        if held and any(held[name] + size > factor * free for name, factor in shares):
            problem = f"too many large requests are in progress ({self._flag})"
            raise ApiError(429, "overloaded", problem)
        self._claims[owner] = client, size
        self._held += dict.fromkeys([client.id, client.tenant, None], size)

    def release(self, owner: object) -> None:
        if claim := self._claims.pop(owner, None):
            client, size = claim
            self._held -= dict.fromkeys([client.id, client.tenant, None], size)


def load_object(data: bytes | bytearray | str) -> dict[str, Any]:
    """Bytes may be in any of JSON's encodings: UTF-8, UTF-16 or UTF-32."""
    data = data.encode(errors="surrogatepass") if isinstance(data, str) else data
    # The JSON parser holds the GIL, for a time that follows the number of values.
    if data.count(b"[") + data.count(b"{") > MAX_CONTAINERS:
        raise invalid(f"the request has more than {MAX_CONTAINERS} opening brackets")
    if data.count(b",") > MAX_COMMAS:
        raise invalid(f"the request has more than {MAX_COMMAS} commas")
    try:
        # A shell lets raw tabs and line breaks into strings, and their meaning is plain.
        value = json.loads(data, strict=False)
    except RecursionError:
        raise _too_deep() from None
    except UnicodeError:
        raise invalid("the request is not UTF-8 or UTF-16; send its JSON as UTF-8") from None
    except ValueError as error:
        raise invalid(f"the request is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise invalid("the request must be a JSON object")
    cleaned: dict[str, Any] = _clean(value, 1)
    return cleaned


def _clean(value: Any, depth: int) -> Any:
    """Check the nesting depth, and replace lone surrogates."""
    if isinstance(value, str):
        return replace_surrogates(value)
    if not isinstance(value, dict | list):
        return value
    if depth > MAX_DEPTH:
        raise _too_deep()
    if isinstance(value, list):
        return [_clean(item, depth + 1) for item in value]
    return {_clean(key, depth): _clean(item, depth + 1) for key, item in value.items()}


def _too_deep() -> Exception:
    return invalid(f"the request is nested more than {MAX_DEPTH} levels deep")
