"""The items of a Responses request, and what each adds to a conversation."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tercet_server.api.common.content import Content, joined, note, required, result_text, text_of
from tercet_server.api.common.conversation import INPUT, MAX_MESSAGES
from tercet_server.api.common.fields import AnyCase, NullsAsAbsent, string_as
from tercet_server.api.common.rendering import Json
from tercet_server.api.common.transcript import Transcript, reasoning_in
from tercet_server.api.openai.responses.builtin_tools import BUILTIN_TOOLS, shell_output_text
from tercet_server.api.openai.responses.tools import BUILTIN, FlatTools
from tercet_server.http.errors import unsupported


class Item(NullsAsAbsent):
    type: str | None = None
    id: str | None = None
    role: Annotated[Literal["system", "developer", "user", "assistant"], AnyCase] | None = None
    content: Content = []
    prefix: bool = False
    partial: bool = False
    summary: Content = []
    encrypted_content: str = ""
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    execution: str | None = None
    author: str | None = None
    current_time: str | None = None
    # The shapes of these depend on the type.
    arguments: Any = None
    input: Any = None
    action: Any = None
    operation: Any = None
    output: Any = None
    status: Any = None
    tools: Any = None
    reasoning: Any = None
    text: Any = None

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and not self.role else "message")

    @property
    def update(self) -> Json | None:
        """What it changes for the rest of the conversation, as a `configuration_update` says it."""
        if self.kind == "configuration_update":
            return {"tools": self.tools, "reasoning": self.reasoning, "text": self.text}
        if self.kind in ("additional_tools", "tool_search_output"):
            return {"tools": self.tools}
        return None

    def add_to(
        self, transcript: Transcript, tools: FlatTools, param: str, *, is_new: bool = False
    ) -> None:
        match self.kind:
            case "message":
                role = required(self.role, f"{param}.role").replace("developer", "system")
                text = text_of(self.content, f"{param}.content", is_new=is_new)
                transcript.say(role, text, same_turn=role == "assistant")
            case "reasoning":
                text = text_of(self.content, f"{param}.content")
                text = text or reasoning_in(self.encrypted_content)
                transcript.think(text or text_of(self.summary, f"{param}.summary"))
            case "function_call" | "custom_tool_call":
                name = tools.name_for_model(required(self.name, f"{param}.name"), self.namespace)
                is_custom = self.kind == "custom_tool_call"
                arguments = {INPUT: self.input or ""} if is_custom else self.arguments
                transcript.call(self.call_id, name, arguments)
            case "tool_search_call" | "tool_search_output" if self.execution == "server":
                self._leave_note(transcript)
            case "shell_call" | "local_shell_call" | "apply_patch_call" | "tool_search_call":
                builtin = BUILTIN_TOOLS[name := self.kind.removesuffix("_call")]
                given = getattr(self, builtin.field)
                arguments = builtin.to_arguments(given) if isinstance(given, dict) else given
                transcript.call(self.call_id, tools.name_for_model(name, BUILTIN), arguments)
            case "function_call_output" | "custom_tool_call_output":
                transcript.result(self.call_id, result_text(self.output))
            case "shell_call_output":
                transcript.result(self.call_id, shell_output_text(self.output))
            case "local_shell_call_output":  # it has its call's id under another name
                transcript.result(self.call_id or self.id, result_text(self.output))
            case "apply_patch_call_output":
                outcome = "Failed." if self.status == "failed" else "Applied."
                transcript.result(self.call_id, joined([outcome, result_text(self.output)]))
            case "tool_search_output":
                names = result_text(", ".join(str(tool.get("name")) for tool in self._found()))
                transcript.result(self.call_id, f"Now among your tools: {names or 'nothing new'}")
            case "additional_tools" | "configuration_update":
                pass  # see `update`
            case "agent_message":
                text = text_of(self.content, f"{param}.content")
                transcript.say("user", f"From {result_text(self.author)}:\n{text}", same_turn=False)
            case "current_time_reminder":
                now = result_text(self.current_time)
                transcript.say("system", f"The time is {now}.", same_turn=False)
            case kind if "compaction" in kind:
                # Only OpenAI can read its summary, and a note would lose all that it stands for.
                raise unsupported("compaction", param)
            case _:
                self._leave_note(transcript)

    def _found(self) -> list[Json]:
        tools = self.tools if isinstance(self.tools, list) else ()
        return [tool for tool in tools if isinstance(tool, dict) and "name" in tool]

    def _leave_note(self, transcript: Transcript) -> None:
        """For what a hosted tool did on another server."""
        role = "assistant" if self.kind.endswith("_call") else "user"
        transcript.say(role, note(self.kind), same_turn=True)


_OrOneMessage = string_as(lambda text: [{"role": "user", "content": text}])
Items = Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True), _OrOneMessage]
