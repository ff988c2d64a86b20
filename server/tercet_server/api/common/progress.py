"""Streams the events of work that is not a reply's generation, such as a transcription."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable

import trio
from quart import Response

from tercet_server.api.common import rendering
from tercet_server.api.common.rendering import Framing, Json
from tercet_server.http.errors import ApiError, api_error
from tercet_server.requests.scope import RequestScope

Send = Callable[[Json], None]


async def stream_events(
    scope: RequestScope,
    framing: Framing,
    error_body: Callable[[ApiError], Json],
    work: Callable[[Send], Awaitable[None]],
    idle: Json | None = None,
) -> Response:
    """`work` ends with the request. `idle` is the event for a quiet stream, if not a ping."""
    content_type, frame, ping, end = framing
    send, receive = trio.open_memory_channel[Json | ApiError](math.inf)

    async def run() -> None:
        with send:
            try:
                await work(send.send_nowait)
            except Exception as error:
                scope.stats.fail(refusal := api_error(error))
                send.send_nowait(refusal)

    async def next_event() -> Json | ApiError | None:
        """Empty when a keep-alive is due, and None at the end."""
        with trio.move_on_after(rendering.PING_SECONDS):
            return await anext(receive, None)
        return {}

    # An async generator may never be started or closed, so this only reads, and owns nothing.
    async def texts(event: Json | ApiError | None) -> AsyncIterator[str]:
        while event is not None:
            body = error_body(event) if isinstance(event, ApiError) else event or idle
            yield frame(body) if body else ping
            event = await next_event()
        yield end

    scope.nursery.start_soon(run)
    if isinstance(first := await next_event(), ApiError):  # an early error has its own status
        raise first
    return Response(texts(first), headers=rendering.UNBUFFERED, content_type=content_type)
