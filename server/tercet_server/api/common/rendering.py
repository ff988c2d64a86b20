"""How a generation goes over HTTP: whole, or as server-sent events."""

import json
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeAlias

import trio
from quart import Response

from tercet_engine import Piece
from tercet_server.http.errors import ApiError
from tercet_server.requests.generation import Generation

KEEP_ALIVE_SECONDS = 10

Json: TypeAlias = dict[str, Any]


class ResponseRenderer(Protocol):
    """How one API writes the replies to one request."""

    names_events: ClassVar[bool]
    """Whether each event has an `event:` line with its type. If not, `[DONE]` ends the stream."""

    async def whole(self, replies: Sequence[Piece]) -> bytes: ...

    def events(self, piece: Piece) -> Iterable[Json]: ...

    def ending(self) -> Iterable[Json]: ...

    def failure(self, error: ApiError) -> Iterable[Json]: ...


def json_response(
    value: Json | bytes, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    body = value if isinstance(value, bytes) else encode(value)
    return Response(body, status, dict(headers or {}), content_type="application/json")


def encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def encode_with_list(envelope: Json, name: str, entries: Iterable[Json]) -> bytes:
    """For a worker thread. An entry at a time, as the encoder keeps the GIL until it returns."""
    listed = b",".join(map(encode, entries))
    return b"%s,%s:[%s]}" % (encode(envelope).removesuffix(b"}"), encode(name), listed)


def encode_event(value: Json) -> str:
    # In ASCII, as some clients also end a line at U+2028.
    return json.dumps(value, separators=(",", ":"))


async def respond(generation: Generation, renderer: ResponseRenderer, *, stream: bool) -> Response:
    if not stream:
        return json_response(await renderer.whole(await generation.collect()))

    # The headers wait, so that a refusal can still have its real status.
    first = await _next_piece(generation, trio.current_time())
    events = _stream(first, generation, renderer)
    # The second header keeps nginx from holding the events back.
    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    return Response(events, headers=headers, content_type="text/event-stream; charset=utf-8")


async def _next_piece(generation: Generation, quiet_since: float) -> Piece | None:
    """None means that it is time for a keep-alive."""
    with trio.move_on_at(quiet_since + KEEP_ALIVE_SECONDS):
        return await anext(generation)
    return None


async def _stream(
    piece: Piece | None, generation: Generation, renderer: ResponseRenderer
) -> AsyncIterator[str]:
    """This only reads. It may never start, or never finish, so it must not own anything."""
    quiet_since = trio.current_time()
    try:
        while True:
            if text := ": ping\n\n" if piece is None else _framed(renderer.events(piece), renderer):
                yield text
                quiet_since = trio.current_time()
            piece = await _next_piece(generation, quiet_since)
    except ApiError as error:  # several clients take a stream that just stops for a success
        last = renderer.failure(error)
    except StopAsyncIteration:
        last = renderer.ending()
    yield _framed(last, renderer) + ("" if renderer.names_events else "data: [DONE]\n\n")


def _framed(events: Iterable[Json], renderer: ResponseRenderer) -> str:
    if renderer.names_events:
        return "".join(f"event: {e['type']}\ndata: {encode_event(e)}\n\n" for e in events)
    return "".join(f"data: {encode_event(event)}\n\n" for event in events)
