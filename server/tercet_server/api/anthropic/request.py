"""A request in Anthropic's Messages API."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from tercet_server.api.common.content import (
    ContentPart,
    StringOrParts,
    newest_user_message,
    required,
    result_text,
    text_of,
)
from tercet_server.api.common.conversation import (
    MAX_MESSAGES,
    ONE_REPLY,
    ConversationRequest,
    Thinking,
    ToolFields,
    Transcript,
)
from tercet_server.api.common.fields import AnyCase, NullsAsAbsent, OneOrMany
from tercet_server.api.common.generation import Format
from tercet_server.http.errors import unsupported
from tercet_server.requests.scope import GenerationInput


class Block(ContentPart):
    cache_control: Any = None
    thinking: str = ""
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    is_error: bool = False

    def add_to(self, transcript: Transcript, role: str, param: str, *, is_new: bool) -> None:
        match self.type:
            case "thinking" | "redacted_thinking":
                transcript.think(self.thinking)
            case "tool_use":
                transcript.call(self.id, required(self.name, f"{param}.name"), self.input)
            case "tool_result":
                text = result_text(self.content)
                transcript.result(self.tool_use_id, f"Error: {text}" if self.is_error else text)
            case _:
                transcript.say(role, self.as_text(param, is_new=is_new), same_turn=True)


Blocks = Annotated[list[Block], Field(fail_fast=True), StringOrParts]


class Message(NullsAsAbsent):
    role: Annotated[Literal["user", "assistant", "system"], AnyCase]
    content: Blocks


class OutputConfig(NullsAsAbsent):
    format: Format | None = None
    effort: Annotated[str, AnyCase] | None = None


class Edit(NullsAsAbsent):
    type: str


class ContextManagement(NullsAsAbsent):
    edits: list[Edit] = []


class MessagesRequest(ConversationRequest):
    refused = {
        **ConversationRequest.refused,
        **ONE_REPLY,
        "thread": ("keeping a thread on the server", ()),
        "container": ("running code on the server", ()),
        "mcp_servers": ("calling MCP servers", ()),
        "compaction": ("compaction", ()),
        "resumption": ("resuming a reply", ()),
    }
    function_types = ("custom", "function")

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Blocks = []
    stop_sequences: Annotated[list[str], Field(fail_fast=True), OneOrMany] = []
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None
    context_management: ContextManagement = ContextManagement()
    cache_control: Any = None

    @property
    def asks_for_caching(self) -> bool:
        return bool(self.cache_control) or any(block.cache_control for block in self._blocks())

    def formats(self) -> dict[str, Format]:
        own = {
            "output_config.format": self.output_config.format,
            "output_format": self.output_format,
        }
        return super().formats() | {param: given for param, given in own.items() if given}

    def to_input(self) -> GenerationInput:
        for edit in self.context_management.edits:
            # Clearing old blocks only saves context, so it can be ignored: an overflow is a 400.
            if not edit.type.startswith("clear_"):
                raise unsupported(f"the edit {edit.type!r:.40}", "context_management")
        transcript = Transcript()
        if system := text_of(self.system, "system"):
            transcript.say("system", system, same_turn=False)
        new = newest_user_message([message.role for message in self.messages])
        for i, message in enumerate(self.messages):
            # An agent sends what a tool has read, such as a PDF, beside that tool's result.
            is_new = i == new and all(block.type != "tool_result" for block in message.content)
            for j, block in enumerate(message.content or [Block(text="")]):
                block.add_to(transcript, message.role, f"messages[{i}].content[{j}]", is_new=is_new)
        messages, variables = transcript.messages, {}
        if messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            if messages[-1]["content"].strip():  # it is the start of the reply
                variables["continue_final_message"] = True
            else:
                messages.pop()
        newest = [] if new is None else self.messages[new].content
        stop = [*self.stop_sequences, *self.stop]
        return self._chat_input(messages, newest, variables, stop=stop)

    def _is_hosted(self, tool: ToolFields) -> bool:
        # The client runs these, but does not describe them, so it would be left without its tool.
        undescribed = ("bash_", "text_editor_", "computer_", "memory_")
        return tool.type not in self.function_types and not tool.type.startswith(undescribed)

    def _thinking(self) -> Thinking:
        return super()._thinking()._replace(effort=self.output_config.effort)

    def _blocks(self) -> Iterator[Block]:
        yield from self.system
        for message in self.messages:
            yield from message.content
