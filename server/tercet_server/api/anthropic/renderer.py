"""A reply in Anthropic's Messages API."""

import json
from collections.abc import Iterator, Sequence

from tercet_engine import Delta, Part, Piece, Reasoning, Text, ToolCall, ToolCallDelta
from tercet_server.api.anthropic.request import MessagesRequest
from tercet_server.api.common.rendering import (
    Json,
    ResponseRenderer,
    encode,
    new_call_id,
    unenforced,
)
from tercet_server.api.common.transcript import signature_of
from tercet_server.requests.stats import RequestStats


class MessagesRenderer(ResponseRenderer):
    def __init__(self, request: MessagesRequest, stats: RequestStats) -> None:
        self._request, self._stats = request, stats
        self._shows_thinking = not (request.thinking and request.thinking.display == "omitted")
        self._reports_cache = request.asks_for_caching
        self._last: Piece | None = None
        self._index = -1
        self._open: type[Part] | None = None
        self._reasoning: list[str] = []  # of the open block
        self._unfinished_calls = 0

    async def whole(self, replies: Sequence[Piece]) -> bytes:
        [reply] = replies
        content = [self._block(part) for part in reply.parts or [Text("")]]
        return encode(self._message(content) | _stop(reply) | self._edits())

    def events(self, piece: Piece) -> Iterator[Json]:
        if self._last is None:
            yield {"type": "message_start", "message": self._message([])}
        self._last = piece
        for delta in piece.deltas:
            yield from self._add(delta)

    def keep_alive(self) -> list[Json]:
        return [{"type": "ping"}]

    def ending(self) -> Iterator[Json]:
        assert self._last is not None
        if self._index < 0:
            yield from self._add(Text(""))
        yield from self._close()
        stop = _stop(self._last)
        # A block has no status, so only this can tell a client not to run a call that broke off.
        if self._unfinished_calls and self._last.finish_reason != "length":
            stop = {"stop_reason": "max_tokens", "stop_sequence": None}
        yield {"type": "message_delta", "delta": stop, "usage": self._usage(), **self._edits()}
        yield {"type": "message_stop"}

    def _add(self, delta: Delta) -> Iterator[Json]:
        match delta:
            case ToolCallDelta(str(name)):
                self._unfinished_calls += 1
                yield from self._begin(ToolCall(name, "{}"))
            case ToolCallDelta(None, arguments):
                yield self._delta("input_json_delta", partial_json=arguments)
            case ToolCall():
                self._unfinished_calls -= 1
                yield from self._close()
            case Text(text) | Reasoning(text):
                if type(delta) is not self._open:
                    yield from self._begin(type(delta)(""))
                if isinstance(delta, Text):
                    yield self._delta("text_delta", text=text)
                else:
                    self._reasoning.append(text)
                    if self._shows_thinking:
                        yield self._delta("thinking_delta", thinking=text)

    def _begin(self, empty: Part) -> Iterator[Json]:
        yield from self._close()
        self._index, self._open = self._index + 1, type(empty)
        block = self._block(empty) | ({"signature": ""} if self._open is Reasoning else {})
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _close(self) -> Iterator[Json]:
        if self._open is Reasoning:
            yield self._delta("signature_delta", signature=signature_of("".join(self._reasoning)))
            self._reasoning.clear()
        if self._open is not None:
            yield {"type": "content_block_stop", "index": self._index}
        self._open = None

    def _delta(self, kind: str, **fields: str) -> Json:
        delta = {"type": kind, **fields}
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _block(self, part: Part) -> Json:
        match part:
            case Text(text):
                return {"type": "text", "text": text}
            case Reasoning(text):
                thinking = text if self._shows_thinking else ""
                return {"type": "thinking", "thinking": thinking, "signature": signature_of(text)}
        call = {"id": new_call_id("toolu"), "name": part.name, "input": json.loads(part.arguments)}
        return {"type": "tool_use", **call}

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": f"msg_{self._stats.id}",
            "type": "message",
            "role": "assistant",
            "model": self._stats.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
            **unenforced(self._stats),
        }

    def _edits(self) -> Json:
        applied = self._request.applied_edits
        return {"context_management": {"applied_edits": applied}} if applied else {}

    def _usage(self) -> Json:
        usage = self._stats.usage
        # Anthropic's `input_tokens` omits cached ones, but only with `cache_control`.
        cached = usage.cached_tokens if self._reports_cache else 0
        return {
            "input_tokens": usage.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _stop(last: Piece) -> Json:
    match last.finish_reason, last.stop_reason:
        case "tool_calls", _:
            reason = "tool_use"
        case "stop", str(sequence):
            return {"stop_reason": "stop_sequence", "stop_sequence": sequence}
        case "stop", _:
            reason = "end_turn"
        case _, "context":
            reason = "model_context_window_exceeded"
        case _:
            reason = "max_tokens"
    return {"stop_reason": reason, "stop_sequence": None}
