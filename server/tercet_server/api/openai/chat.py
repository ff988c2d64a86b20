"""`POST /v1/chat/completions`: its request, its route and its response."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from quart import Blueprint, Response

from tercet_engine import Logprob, Piece, Reasoning, Text, ToolCall, ToolCallDelta
from tercet_engine.types.sampling import MAX_LOGPROBS
from tercet_server.api.common.content import Content, newest_user_message, required, text_of
from tercet_server.api.common.conversation import (
    INPUT,
    MAX_MESSAGES,
    ConversationRequest,
    call_for_template,
)
from tercet_server.api.common.fields import AnyCase, NullsAsAbsent, unwrapped
from tercet_server.api.common.parsing import parse_request
from tercet_server.api.common.rendering import Json, new_call_id, respond
from tercet_server.api.common.state import request_scope
from tercet_server.api.openai.choices import ChoicesRenderer
from tercet_server.http.errors import invalid
from tercet_server.requests.scope import GenerationInput
from tercet_server.requests.stats import RequestStats

blueprint = Blueprint("chat", __name__)


class MessageToolCall(NullsAsAbsent):
    id: str | None = None
    type: str = "function"
    name: str | None = None
    arguments: Any = None
    input: Any = None

    def for_template(self, param: str) -> Json:
        if self.type == "function":
            name = required(self.name, f"{param}.function.name")
            return call_for_template(self.id, name, self.arguments)
        arguments = self.arguments if self.input is None else {INPUT: self.input}
        return call_for_template(self.id, self.name or self.type, arguments)


class Message(NullsAsAbsent):
    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool", "function"], AnyCase
    ]
    content: Content = []
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Annotated[MessageToolCall, unwrapped("function", "custom")]] = Field(
        [], fail_fast=True
    )
    tool_call_id: str | None = None
    function_call: MessageToolCall | None = None  # the older form, whose result has its own role

    def for_template(self, param: str, *, is_new: bool) -> Json:
        role = {"developer": "system", "function": "tool"}.get(self.role, self.role)
        if is_new and "content" not in self.model_fields_set:
            raise invalid(f"{param}.content: Field required", f"{param}.content")
        calls = [c.for_template(f"{param}.tool_calls[{i}]") for i, c in enumerate(self.tool_calls)]
        if self.function_call and not calls:
            calls = [self.function_call.for_template(f"{param}.function_call")]
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
        }
        return {
            "role": role,
            "content": text_of(self.content, f"{param}.content", is_new=is_new),
            **{name: value for name, value in optional.items() if value},
        }


class ChatRequest(ConversationRequest):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def to_input(self) -> GenerationInput:
        new = newest_user_message([message.role for message in self.messages])
        messages = [
            message.for_template(f"messages[{index}]", is_new=index == new)
            for index, message in enumerate(self.messages)
        ]
        newest = [] if new is None else self.messages[new].content
        logprobs = self.top_logprobs if self.logprobs or self.top_logprobs else None
        return self._chat_input(messages, newest, {}, logprobs=logprobs)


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
        self._whole_calls: Counter[int] = Counter()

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
        if resumed := self._take_resumed():
            self._deltas(resumed)  # for the numbers of its calls
        deltas = self._deltas(piece)
        if self._token_ids and len(deltas) > 1:
            deltas = [_as_one(deltas)]  # so that a client never has a token without all its text
        if deltas or piece.logprobs or (self._token_ids and piece.token_ids):
            first, *rest = deltas or [{"content": ""}]
            yield {**choice, "delta": first, **self._tokens(piece)}
            yield from ({**choice, "delta": delta} for delta in rest)
        # In a chunk of its own, as some clients stop reading when they see it.
        if piece.finish_reason:
            yield {**choice, **self.ending_of(piece)}

    def ending_of(self, last: Piece) -> Json:
        """A chunk has no status, so only `length` can tell a client that a call broke off."""
        broke_off = self._calls[last.index] > self._whole_calls[last.index]
        reason = "length" if broke_off else last.finish_reason
        return {"finish_reason": reason, "stop_reason": last.stop_reason}

    def _deltas(self, piece: Piece) -> list[Json]:
        deltas: list[Json] = []
        function: Json | None = None  # of a call that begins in this piece
        for delta in piece.deltas:
            match delta:
                case Text(text):
                    deltas.append({"content": text})
                case Reasoning(text):
                    deltas.append(_reasoning(text))
                case ToolCall():
                    self._whole_calls[piece.index] += 1
                case ToolCallDelta(None, arguments) if function:  # so a short call is one chunk
                    function["arguments"] += arguments
                case ToolCallDelta(name, arguments):
                    call: Json = {"function": {"arguments": arguments}}
                    if name:
                        self._calls[piece.index] += 1
                        function = (call := _call(ToolCall(name, arguments)))["function"]
                    deltas.append({"tool_calls": [{"index": self._calls[piece.index] - 1, **call}]})
        return deltas

    def _tokens(self, piece: Piece) -> Json:
        content = logprobs_json(piece.logprobs)
        return {
            "logprobs": {"content": content, "refusal": None} if content else None,
            **({"token_ids": piece.token_ids} if self._token_ids else {}),
        }


def _as_one(deltas: Sequence[Json]) -> Json:
    whole: Json = {}
    for name, value in (field for delta in deltas for field in delta.items()):
        whole[name] = whole[name] + value if name in whole else value
    return whole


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
