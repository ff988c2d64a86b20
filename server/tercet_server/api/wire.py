"""How a generation goes over HTTP in OpenAI's APIs: whole, or as server-sent events."""

import json
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any, ClassVar, Protocol, TypeAlias

import trio
from quart import Response

from tercet_engine import Piece, Usage
from tercet_server.api.schema import GenerationRequest
from tercet_server.errors import ApiError
from tercet_server.generation import Generation

KEEP_ALIVE_SECONDS = 10

Json: TypeAlias = dict[str, Any]


class Dialect(Protocol):
    """How one API writes the choices of one request."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def whole(self, reply: Piece) -> Json: ...

    def chunks(self, piece: Piece) -> Iterable[Json]:
        """The choices of the chunks that this piece makes, if it makes any."""


def json_response(
    value: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_encode(value), status, dict(headers or {}), content_type="application/json")


def usage_json(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


async def respond(request: GenerationRequest, generation: Generation, dialect: Dialect) -> Response:
    if not request.stream:
        replies = await generation.collect()
        envelope = _envelope(generation, dialect, dialect.whole_object)
        envelope["usage"] = usage_json(generation.usage)
        # With logprobs a reply can run to many megabytes.
        body = await trio.to_thread.run_sync(_whole, envelope, replies, dialect)
        return Response(body, content_type="application/json")

    # The headers wait, so that a refusal can still have its real status.
    first = await _next_piece(generation, trio.current_time())
    events = _events(first, generation, dialect, usage=request.stream_options.include_usage)
    # The second header keeps nginx from holding the events back.
    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    return Response(events, headers=headers, content_type="text/event-stream; charset=utf-8")


def _envelope(generation: Generation, dialect: Dialect, kind: str) -> Json:
    return {
        "id": dialect.id_prefix + generation.id,
        "object": kind,
        "created": generation.created,
        "model": generation.model,
    }


def _whole(envelope: Json, replies: Iterable[Piece], dialect: Dialect) -> bytes:
    # A choice at a time, as the encoder keeps the GIL until it returns.
    choices = b",".join(_encode(dialect.whole(reply)) for reply in replies)
    return b'%s,"choices":[%s]}' % (_encode(envelope).removesuffix(b"}"), choices)


async def _next_piece(generation: Generation, quiet_since: float) -> Piece | None:
    """None means that it is time for a keep-alive."""
    with trio.move_on_at(quiet_since + KEEP_ALIVE_SECONDS):
        return await anext(generation)
    return None


async def _events(
    piece: Piece | None, generation: Generation, dialect: Dialect, *, usage: bool
) -> AsyncIterator[str]:
    """This only reads. It may never start, or never finish, so it must not own anything."""
    envelope = _envelope(generation, dialect, dialect.chunk_object)
    quiet_since = trio.current_time()
    try:
        while True:
            if piece is None:
                text = ": ping\n\n"
            else:
                text = "".join(_event({**envelope, "choices": [c]}) for c in dialect.chunks(piece))
            if text:
                yield text
                quiet_since = trio.current_time()
            piece = await _next_piece(generation, quiet_since)
    except ApiError as error:  # several clients take a stream that just stops for a success
        yield _event(error.body)
    except StopAsyncIteration:
        if usage:
            yield _event({**envelope, "choices": [], "usage": usage_json(generation.usage)})
    yield "data: [DONE]\n\n"


def _event(value: Json) -> str:
    # In ASCII, as some clients also end a line at U+2028.
    return f"data: {json.dumps(value, separators=(',', ':'))}\n\n"


def _encode(value: Json) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
