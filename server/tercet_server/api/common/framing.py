"""How the events of a streamed reply are laid out in the body of an HTTP response."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple


class Framing(NamedTuple):
    content_type: str
    frame: Callable[[dict[str, Any]], str]
    ping: str = ""
    """Text that clients skip. It keeps a quiet stream open."""
    end: str = ""
    """It follows the last event, also after an error."""


def encode_event(event: dict[str, Any]) -> str:
    # In ASCII, as some clients also end a line at U+2028.
    return json.dumps(event, separators=(",", ":"))


SERVER_SENT_EVENTS = Framing(
    "text/event-stream; charset=utf-8",
    lambda event: f"data: {encode_event(event)}\n\n",
    ": ping\n\n",
)
NAMED_SERVER_SENT_EVENTS = SERVER_SENT_EVENTS._replace(
    frame=lambda event: f"event: {event['type']}\ndata: {encode_event(event)}\n\n"
)
