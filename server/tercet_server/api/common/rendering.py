"""Sends a request's replies to its client: as one JSON body, or as a stream of events."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import trio
from quart import Response

from tercet_engine import Piece
from tercet_server.api.common.framing import Framing
from tercet_server.http.errors import ApiError
from tercet_server.requests.scope import RequestScope
from tercet_server.requests.stats import RequestStats

PING_SECONDS = 8  # so that no client waits 10 s, even on a busy machine

Json: TypeAlias = dict[str, Any]


class ResponseRenderer(ABC):
    """How one API writes the replies to one request."""

    @abstractmethod
    async def whole(self, replies: Sequence[Piece]) -> bytes: ...

    @abstractmethod
    def events(self, piece: Piece) -> Iterable[Json]: ...

    def keep_alive(self) -> Iterable[Json]:
        """Events that say nothing new, for clients whose idle timeout ignores a ping."""
        return ()

    def ending(self) -> Iterable[Json]:
        return ()

    def failure(self, error: ApiError, body: Json) -> Iterable[Json]:
        """The last events of a stream that fails. `body` is the error in its dialect's shape."""
        return [body]


def new_call_id(prefix: str = "call") -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def unenforced(stats: RequestStats) -> Json:
    """A response's field for the keywords that its grammar left out. It is absent if none were."""
    keywords = stats.stream.unenforced if stats.stream else ()
    return {"unenforced": keywords} if keywords else {}


def json_response(
    value: Json | bytes, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    body = value if isinstance(value, bytes) else encode(value)
    return Response(body, status, dict(headers or {}), content_type="application/json")


def encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def encode_with_list(envelope: Json, name: str, entries: Iterable[Json | bytes]) -> bytes:
    """Encode a long list an entry at a time, so that this thread does not hold the GIL for long."""
    listed = b",".join(entry if isinstance(entry, bytes) else encode(entry) for entry in entries)
    return b"%s,%s:[%s]}" % (encode(envelope).removesuffix(b"}"), encode(name), listed)


async def whole_response(scope: RequestScope, renderer: ResponseRenderer) -> Response:
    body = await renderer.whole(await scope.collect())
    return json_response(body, headers=_unenforced_header(scope.stats))


async def streamed_response(
    scope: RequestScope,
    renderer: ResponseRenderer,
    framing: Framing,
    error_body: Callable[[ApiError], Json],
) -> Response:
    def framed(events: Iterable[Json]) -> str:
        return "".join(map(framing.frame, events))

    # An async generator may never be started or closed, so this only reads, and owns nothing.
    async def texts(piece: Piece | None) -> AsyncIterator[str]:
        quiet_since = trio.current_time()
        try:
            while True:
                if piece is None:
                    text = framing.ping + framed(renderer.keep_alive())
                else:
                    text = framed(renderer.events(piece))
                if text:
                    yield text
                if text or piece is None:
                    quiet_since = trio.current_time()
                piece = await _next_piece(scope, quiet_since)
        except ApiError as error:  # several clients take a stream that just stops for a success
            last = renderer.failure(error, error_body(error))
        except StopAsyncIteration:
            last = renderer.ending()
        yield framed(last) + framing.end

    # The headers wait for the first piece or ping, so that an early error has its own status.
    first = await _next_piece(scope, trio.current_time())
    # The second header keeps nginx from buffering the events.
    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    headers |= _unenforced_header(scope.stats)
    return Response(texts(first), headers=headers, content_type=framing.content_type)


def _unenforced_header(stats: RequestStats) -> dict[str, str]:
    """Only the keywords: their places are the client's text, and may be long."""
    keywords = {each.partition(" ")[0] for each in unenforced(stats).get("unenforced", ())}
    return {"x-unenforced-keywords": ", ".join(sorted(keywords))} if keywords else {}


async def _next_piece(scope: RequestScope, quiet_since: float) -> Piece | None:
    """None means that it is time for a keep-alive."""
    with trio.move_on_at(quiet_since + PING_SECONDS):
        return await anext(scope)
    return None


async def relay(
    scope: RequestScope,
    events: Callable[[Piece], Iterable[Json]],
    keep_alive: Callable[[], Iterable[Json]],
    send: Callable[[Json], Awaitable[None]],
) -> None:
    """Send each piece's events on a WebSocket, and a keep-alive whenever there are none."""
    quiet_since = trio.current_time()
    with suppress(StopAsyncIteration):
        while True:
            piece = await _next_piece(scope, quiet_since)
            for event in keep_alive() if piece is None else events(piece):
                await send(event)
                quiet_since = trio.current_time()
