"""A chat request, over HTTP or WebSocket: from what clients send to what a template takes."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tercet_server.api.common.content import Content, call_for_template, required, text_of
from tercet_server.api.common.conversation import MAX_MESSAGES, ConversationRequest
from tercet_server.api.common.fields import AnyCase, NullsAsAbsent, unwrapped
from tercet_server.api.common.generation import MAX_LOGPROBS
from tercet_server.api.common.rendering import Json
from tercet_server.http.errors import invalid, unsupported
from tercet_server.requests.generation import GenerationInput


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

    def job(self) -> GenerationInput:
        messages = [m.for_template(f"messages[{i}]") for i, m in enumerate(self.messages)]
        logprobs = self.top_logprobs if self.logprobs or self.top_logprobs else None
        return self._chat_job(messages, {}, logprobs=logprobs)
