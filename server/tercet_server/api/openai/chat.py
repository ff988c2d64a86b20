"""`POST /v1/chat/completions`: its request, its route and its response."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from quart import Blueprint, Response

from tercet_engine import Logprob, Part, Piece, Reasoning, Text, ToolCall
from tercet_engine.types.sampling import MAX_LOGPROBS
from tercet_server.api.common.conversation import (
    MAX_MESSAGES,
    Content,
    ConversationRequest,
    call_for_template,
    required,
    text_of,
)
from tercet_server.api.common.fields import AnyCase, NullsAsAbsent, unwrapped
from tercet_server.api.common.parsing import parse_request
from tercet_server.api.common.rendering import Json, new_call_id, respond
from tercet_server.api.common.state import request_scope
from tercet_server.api.openai.choices import ChoicesRenderer
from tercet_server.http.errors import invalid, unsupported
from tercet_server.requests.scope import GenerationInput
from tercet_server.requests.stats import RequestStats

blueprint = Blueprint("chat", __name__)


class MessageToolCall(NullsAsAbsent):
    id: str | None = None
    type: str = "function"
    name: str | None = None
    arguments: Any = None

    def for_template(self, param: str) -> Json:
        if self.type != "function":
            raise unsupported(f"a call of the type {self.type!r:.40}", param)
        name = required(self.name, f"{param}.function.name")
        return call_for_template(self.id, name, self.arguments)


class Message(NullsAsAbsent):
    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool", "function"], AnyCase
    ]
    content: Content = []
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Annotated[MessageToolCall, unwrapped("function")]] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    function_call: Any = None

    def for_template(self, param: str) -> Json:
        if self.role == "function" or self.function_call:
            raise unsupported("the older form of tool calling", param)
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise invalid(f"{param}.content: Field required", f"{param}.content")
        calls = [c.for_template(f"{param}.tool_calls[{i}]") for i, c in enumerate(self.tool_calls)]
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
        }
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": text_of(self.content, f"{param}.content"),
            **{name: value for name, value in optional.items() if value},
        }


class ChatRequest(ConversationRequest):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def to_input(self) -> GenerationInput:
        messages = [m.for_template(f"messages[{i}]") for i, m in enumerate(self.messages)]
        logprobs = self.top_logprobs if self.logprobs or self.top_logprobs else None
        return self._chat_input(messages, {}, logprobs=logprobs)


@blueprint.post("/v1/chat/completions")
async def chat_completions() -> Response:
    """OpenAI's chat completions."""
    request, parsed = await parse_request(ChatRequest)
    scope = request_scope()
    scope.generate(parsed)
    return await respond(scope, ChatRenderer(request, scope.stats), stream=request.stream)


class ChatRenderer(ChoicesRenderer):
    id_prefix: ClassVar = "chatcmpl-"
    whole_object: ClassVar = "chat.completion"
    chunk_object: ClassVar = "chat.completion.chunk"

    def __init__(self, request: ChatRequest, stats: RequestStats) -> None:
        super().__init__(request, stats)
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
