"""Ollama's responses to a chat and to a prompt. A whole one is like a stream's last line."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Generic, TypeVar

import trio

from tercet_engine import Piece, Text
from tercet_server.api.common.logprobs import logprobs_json
from tercet_server.api.common.rendering import Json, ResponseRenderer, encode, new_call_id
from tercet_server.api.ollama.requests import OllamaChatRequest, OllamaGenerateRequest
from tercet_server.http.errors import ApiError
from tercet_server.requests.stats import RequestStats

Request = TypeVar("Request", OllamaChatRequest, OllamaGenerateRequest)

_NOTHING = Piece(0, "", ())


def error_body(error: ApiError) -> Json:
    return {"error": str(error)}


def nanoseconds(seconds: float) -> int:
    return max(round(seconds * 1e9), 1)  # clients divide by them


class OllamaRenderer(ResponseRenderer, Generic[Request]):
    def __init__(self, request: Request, stats: RequestStats) -> None:
        self._request: Request = request
        self._stats = stats

    @abstractmethod
    def _content(self, piece: Piece) -> Json: ...

    async def whole(self, replies: Sequence[Piece]) -> bytes:
        [reply], counts = replies, self._counts()
        return await trio.to_thread.run_sync(
            lambda: encode(self._line(reply) | self._last(reply) | counts)
        )

    def events(self, piece: Piece) -> Iterator[Json]:
        line = self._line(piece)
        if piece.text or piece.reasoning or piece.tool_calls or line.get("logprobs"):
            yield line
        if piece.finish_reason:  # in a line of its own, as some clients take no text from it
            yield self._line(_NOTHING) | self._last(piece) | self._counts()

    def keep_alive(self) -> Iterator[Json]:
        yield self._line(_NOTHING)

    def without_reply(self, reason: str) -> Json:
        return self._line(_NOTHING) | {"done": True, "done_reason": reason}

    def _line(self, piece: Piece) -> Json:
        tokens = [
            token for part in piece.parts if isinstance(part, Text) for token in part.logprobs
        ]
        return {
            "model": self._request.model or self._stats.model,
            "created_at": datetime.now(UTC).isoformat().replace("+00:00", "Z"),
            **self._content(piece),
            **({"logprobs": logprobs_json(tokens)} if tokens else {}),
            "done": False,
        }

    def _last(self, piece: Piece) -> Json:
        return {
            "done": True,
            "done_reason": "length" if piece.finish_reason == "length" else "stop",
        }

    def _counts(self) -> Json:
        stats = self._stats
        total = trio.current_time() - stats.arrived
        first = stats.first_token_seconds or total
        return {
            "total_duration": nanoseconds(total),
            "load_duration": nanoseconds(stats.load_seconds),
            "prompt_eval_count": stats.usage.prompt_tokens,
            "prompt_eval_duration": nanoseconds(first - stats.load_seconds),
            "eval_count": stats.usage.completion_tokens,
            "eval_duration": nanoseconds(total - first),
        }


class OllamaChatRenderer(OllamaRenderer[OllamaChatRequest]):
    _calls = 0

    def _content(self, piece: Piece) -> Json:
        calls = []
        for call in piece.tool_calls:
            function = {"name": call.name, "arguments": json.loads(call.arguments)}
            calls.append({"id": new_call_id(), "function": {"index": self._calls, **function}})
            self._calls += 1
        optional = {"thinking": piece.reasoning, "tool_calls": calls}
        message = {"role": "assistant", "content": piece.text}
        return {"message": message | {name: value for name, value in optional.items() if value}}


class OllamaGenerateRenderer(OllamaRenderer[OllamaGenerateRequest]):
    _reply = ""

    def _content(self, piece: Piece) -> Json:
        self._reply += piece.text
        return {
            "response": piece.text,
            **({"thinking": piece.reasoning} if piece.reasoning else {}),
        }

    def _last(self, piece: Piece) -> Json:
        return super()._last(piece) | self._request.context_after(self._reply)
