"""`POST /v1/chat/completions`."""

import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import ClassVar

from quart import Blueprint, Response

from tercet_engine import Logprob, Part, Piece, Reasoning, Text, ToolCall
from tercet_server.api.common.parsing import parse_request
from tercet_server.api.common.rendering import Json, respond
from tercet_server.api.common.state import current_call
from tercet_server.api.openai.chat_request import ChatRequest
from tercet_server.api.openai.choices import ChoicesRenderer
from tercet_server.requests.generation import Generation

blueprint = Blueprint("chat", __name__)


@blueprint.post("/v1/chat/completions")
async def chat_completions() -> Response:
    """OpenAI's chat completions."""
    request, job = await parse_request(ChatRequest)
    generation = current_call().generate(job)
    return await respond(generation, ChatRenderer(request, generation), stream=request.stream)


class ChatRenderer(ChoicesRenderer):
    id_prefix: ClassVar = "chatcmpl-"
    whole_object: ClassVar = "chat.completion"
    chunk_object: ClassVar = "chat.completion.chunk"

    def __init__(self, request: ChatRequest, generation: Generation) -> None:
        super().__init__(request, generation)
        self._begun: set[int] = set()
        self._calls: Counter[int] = Counter()  # of each reply so far

    def choice(self, reply: Piece) -> Json:
        message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
        if reasoning := reply.reasoning:
            message |= _reasoning(reasoning)
        if calls := reply.tool_calls:
            message |= {"content": reply.text or None, "tool_calls": [_call(c) for c in calls]}
        return {
            "index": reply.index,
            "message": message,
            **self._tokens(reply),
            "finish_reason": reply.finish_reason,
            "stop_reason": reply.stop_reason,
        }

    def chunks(self, piece: Piece) -> Iterator[Json]:
        choice = {"index": piece.index, "delta": {}, "logprobs": None, "finish_reason": None}
        if piece.index not in self._begun:
            self._begun.add(piece.index)
            yield {**choice, "delta": {"role": "assistant", "content": ""}}
        deltas = [self._delta(piece.index, part) for part in piece.parts]
        if deltas or piece.logprobs or (self._token_ids and piece.token_ids):
            first, *rest = deltas or [{"content": ""}]
            yield {**choice, "delta": first, **self._tokens(piece)}
            yield from ({**choice, "delta": delta} for delta in rest)
        # In a chunk of its own, as some clients stop reading when they see it.
        if piece.finish_reason:
            yield {**choice, "finish_reason": piece.finish_reason, "stop_reason": piece.stop_reason}

    def _delta(self, index: int, part: Part) -> Json:
        match part:
            case Text(text):
                return {"content": text}
            case Reasoning(text):
                return _reasoning(text)
        self._calls[index] += 1
        return {"tool_calls": [{"index": self._calls[index] - 1, **_call(part)}]}

    def _tokens(self, piece: Piece) -> Json:
        content = logprobs_json(piece.logprobs)
        return {
            "logprobs": {"content": content, "refusal": None} if content else None,
            **({"token_ids": piece.token_ids} if self._token_ids else {}),
        }


def _reasoning(text: str) -> Json:
    return {"reasoning_content": text, "reasoning": text}  # clients know one name or the other


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": new_call_id(), "type": "function", "function": function}


def new_call_id(prefix: str = "call") -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def logprobs_json(tokens: Sequence[Logprob]) -> list[Json]:
    return [
        {**_entry(token), "top_logprobs": [_entry(other) for other in token.likeliest]}
        for token in tokens
    ]


def _entry(token: Logprob) -> Json:
    return {
        "token": token.token.decode(errors="replace"),
        "logprob": token.logprob,
        "bytes": list(token.token),
    }
