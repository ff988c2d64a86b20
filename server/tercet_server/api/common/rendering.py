"""Turns a request's replies into JSON: one body, or a stream of events."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import trio
from quart import Response

from tercet_engine import Piece
from tercet_server.http.errors import ApiError
from tercet_server.requests.scope import RequestScope
from tercet_server.requests.stats import RequestStats

PING_SECONDS = 8  # so that no client waits 10 s, even on a busy machine

# The second header keeps nginx from buffering the events.
UNBUFFERED = {"cache-control": "no-cache", "x-accel-buffering": "no"}

Json: TypeAlias = dict[str, Any]


class Framing(NamedTuple):
    """How the events of a streamed reply are laid out in the body of an HTTP response."""

    content_type: str
    frame: Callable[[Json], str]
    ping: str = ""
    """Text that clients skip. It keeps a quiet stream open."""
    end: str = ""
    """It follows the last event, also after an error."""


# In ASCII, as some clients also end a line at U+2028.
encode_event = json.JSONEncoder(separators=(",", ":")).encode


SERVER_SENT_EVENTS = Framing(
    "text/event-stream; charset=utf-8",
    lambda event: f"data: {encode_event(event)}\n\n",
    ": ping\n\n",
)
JSON_LINES = Framing("application/x-ndjson", lambda event: f"{encode_event(event)}\n")
NAMED_SERVER_SENT_EVENTS = SERVER_SENT_EVENTS._replace(
    frame=lambda event: f"event: {event['type']}\ndata: {encode_event(event)}\n\n"
)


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
    value: Json | bytes, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    body = value if isinstance(value, bytes) else encode(value)
    return Response(body, status, headers, content_type="application/json")


def encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def encode_with_list(envelope: Json, name: str, entries: Iterable[Json | bytes]) -> bytes:
    """Encode a long list an entry at a time, so that this thread does not hold the GIL for long."""
    listed = b",".join(entry if isinstance(entry, bytes) else encode(entry) for entry in entries)
    return b"%s,%s:[%s]}" % (encode(envelope).removesuffix(b"}"), encode(name), listed)


def unenforced_header(stats: RequestStats) -> dict[str, str]:
    """Only the keywords: their places are the client's text, and may be long."""
    keywords = {each.partition(" ")[0] for each in unenforced(stats).get("unenforced", ())}
    return {"x-unenforced-keywords": ", ".join(sorted(keywords))} if keywords else {}


async def next_events(
    scope: RequestScope, events: Callable[[Piece], Iterable[Json]]
) -> list[Json] | None:
    """Those of the next piece that has any. Empty when a keep-alive is due, and None at the end."""
    with trio.move_on_after(PING_SECONDS):
        async for piece in scope:
            if found := [*events(piece)]:
                return found
        return None
    return []
