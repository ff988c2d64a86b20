"""A chat's message, as OpenAI's chat completions and Ollama's API send it."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from tercet_server.api.common.content import (
    Content,
    ContentPart,
    newest_user_message,
    required,
    text_of,
)
from tercet_server.api.common.conversation import INPUT, call_for_template
from tercet_server.api.common.fields import AnyCase, Many, NullsAsAbsent, aliased, unwrapped
from tercet_server.api.common.rendering import Json
from tercet_server.http.errors import invalid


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
    refused = {"tools": ("offering tools in a message", ())}

    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool", "function"], AnyCase
    ]
    content: Content = []
    name: str | None = aliased("name", "tool_name")
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: Any = None  # Ollama's name for it
    tool_calls: Many[Annotated[MessageToolCall, unwrapped("function", "custom")]] = []
    tool_call_id: str | None = None
    function_call: MessageToolCall | None = None  # the older form, whose result has its own role
    prefix: bool = False
    partial: bool = False  # Moonshot's name for it

    def for_template(self, param: str, *, is_new: bool) -> Json:
        role = {"developer": "system", "function": "tool"}.get(self.role, self.role)
        if is_new and "content" not in self.model_fields_set:
            raise invalid(f"{param}.content: Field required", f"{param}.content")
        calls = [c.for_template(f"{param}.tool_calls[{i}]") for i, c in enumerate(self.tool_calls)]
        if self.function_call and not calls:
            calls = [self.function_call.for_template(f"{param}.function_call")]
        thinking = self.thinking if isinstance(self.thinking, str) else None
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning or thinking,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
        }
        return {
            "role": role,
            "content": text_of(self.content, f"{param}.content", is_new=is_new),
            **{name: value for name, value in optional.items() if value},
        }


def for_template(messages: Sequence[Message]) -> tuple[list[Json], Sequence[ContentPart]]:
    """Also gives what a user has just sent."""
    new = newest_user_message([message.role for message in messages])
    converted = [
        message.for_template(f"messages[{index}]", is_new=index == new)
        for index, message in enumerate(messages)
    ]
    return converted, [] if new is None else messages[new].content
