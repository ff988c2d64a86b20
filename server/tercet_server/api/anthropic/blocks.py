"""The messages of a Messages request, and what their blocks add to a conversation."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from tercet_server.api.anthropic.tools import ChangedTool, ToolSet
from tercet_server.api.common.content import (
    ContentPart,
    StringOrParts,
    newest_user_message,
    required,
    result_text,
)
from tercet_server.api.common.fields import AnyCase, Many, NullsAsAbsent
from tercet_server.api.common.generation import Format
from tercet_server.api.common.transcript import Transcript, reasoning_in
from tercet_server.http.errors import invalid, unsupported


class _ToolChange(NullsAsAbsent):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool = ChangedTool()


class Block(ContentPart):
    cache_control: Any = None
    thinking: str = ""
    signature: str = ""
    data: Any = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    is_error: bool = False
    status: str | None = None
    tool: ChangedTool = ChangedTool()
    tool_changes: Many[_ToolChange] = []

    @property
    def is_summary(self) -> bool:
        """A compaction that failed has no content, and changes nothing."""
        return self.type == "compaction" and bool(self.content)

    def found_tools(self) -> Iterator[str]:
        """The names that a client's own tool search returns."""
        for part in self.content if isinstance(self.content, list) else ():
            if isinstance(part, dict) and part.get("type") == "tool_reference":
                yield str(part.get("tool_name"))


Blocks = Annotated[Many[Block], StringOrParts]


class OutputConfig(NullsAsAbsent):
    refused = {"task_budget": ("a budget of tokens across requests", ())}

    format: Format | None = None
    effort: Annotated[str, AnyCase] | None = None


class Message(NullsAsAbsent):
    role: Annotated[Literal["user", "assistant", "system"], AnyCase]
    content: Blocks = []
    prefix: bool = False  # other APIs need one of these two to continue a last assistant message
    partial: bool = False
    # These are for a system message.
    output_config: OutputConfig | None = None
    clear_at: Annotated[Literal["never", "next_user_message"], AnyCase] = "never"


class History:
    """What a request's messages come to: a transcript, the tools and the effort."""

    def __init__(self, messages: Sequence[Message], tools: ToolSet) -> None:
        self.transcript, self.tools = Transcript(), tools
        self.effort: str | None = None
        self.newest: Sequence[Block] = ()
        """What a user has just sent."""
        roles = [message.role for message in messages]
        new = newest_user_message(roles)
        last_user = max((i for i, role in enumerate(roles) if role == "user"), default=-1)
        start = _last_summary(messages)
        for i, message in enumerate(messages[start[0] :], start[0]):
            self._configure(message, f"messages[{i}]")
            if i == new:
                self.newest = message.content
            # An agent sends what a tool has read, such as a PDF, beside that tool's result.
            is_new = i == new and all(block.type != "tool_result" for block in message.content)
            is_cleared = message.clear_at == "next_user_message" and i < last_user
            is_setting = message.output_config and not any(b.text != "" for b in message.content)
            for j, block in enumerate(() if is_setting else message.content or [Block(text="")]):
                if (i, j) >= start and not (is_cleared and block.type == "text"):
                    self._add(block, message.role, f"messages[{i}].content[{j}]", is_new=is_new)

    def _configure(self, message: Message, param: str) -> None:
        if config := message.output_config:
            if config.format:
                raise unsupported("a format within a message", f"{param}.output_config.format")
            self.effort = config.effort or self.effort
        elif "content" not in message.model_fields_set:
            raise invalid(f"{param}.content: Field required", f"{param}.content")

    def _add(self, block: Block, role: str, param: str, *, is_new: bool) -> None:
        transcript = self.transcript
        match block.type:
            case "thinking":
                transcript.think(block.thinking or reasoning_in(block.signature))
            case "redacted_thinking":
                transcript.think(reasoning_in(str(block.data)))
            case "tool_use":
                transcript.call(block.id, required(block.name, f"{param}.name"), block.input)
            case "tool_result":
                if block.status == "running":
                    raise unsupported("a call that is still running", f"{param}.status")
                text = result_text(block.content)
                failed = block.is_error or block.status == "failed"
                transcript.result(block.tool_use_id, f"Error: {text}" if failed else text)
                for name in block.found_tools():
                    self.tools.load(name)
            case "tool_addition" | "tool_removal":
                self.tools.change(block.type, block.tool, f"{param}.tool")
            case "compaction" if block.is_summary:
                summary = f"A summary of the conversation so far:\n\n{result_text(block.content)}"
                transcript.say("user", summary, same_turn=False)
                for index, change in enumerate(block.tool_changes):
                    self.tools.change(change.type, change.tool, f"{param}.tool_changes[{index}]")
            case "compaction" | "fallback":
                pass  # these only mark what Anthropic's server did
            case _:
                transcript.say(role, block.as_text(param, is_new=is_new), same_turn=True)


def _last_summary(messages: Sequence[Message]) -> tuple[int, int]:
    """The indexes of its message and of its block. It stands in for all that comes before it."""
    places = (
        (i, j)
        for i, message in enumerate(messages)
        for j, block in enumerate(message.content)
        if block.is_summary
    )
    return max(places, default=(0, 0))
