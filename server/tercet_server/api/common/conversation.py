"""The request fields that the chat APIs share: the history, tools and reasoning."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import AliasChoices, Field

from tercet_engine import Chat, Tool, Tools
from tercet_engine.types.chat import SpecialTokens
from tercet_server.api.common.content import (
    ContentPart,
    joined,
    required,
    without_billing_lines,
    without_images,
)
from tercet_server.api.common.fields import (
    AnyCase,
    DropNulls,
    Integer,
    NullsAsAbsent,
    Refusals,
    unwrapped,
)
from tercet_server.api.common.generation import GenerationRequest, Schema
from tercet_server.api.common.rendering import Json
from tercet_server.http.errors import invalid, unsupported
from tercet_server.requests.scope import GenerationInput

MAX_MESSAGES = 10_000

ONE_REPLY: Refusals = {
    "n": ("more than one reply in this API", (1,)),
    "logprobs": ("this way of asking for logprobs", ()),
    "return_token_ids": ("returning token ids in this API", ()),
    "resume_token_ids": ("resuming a reply in this API", ()),
}
"""Fields that are refused by the APIs whose response has no `choices`."""

INPUT = "input"
"""The one argument of a custom tool, which takes free text."""


def call_for_template(call_id: str | None, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class Transcript:
    """Builds a template's messages for an API that sends a turn as several items."""

    def __init__(self, messages: Iterable[Json] = ()) -> None:
        self.messages = list(messages)

    def say(self, role: str, text: str, *, same_turn: bool) -> None:
        turn = self._turn(role, same_turn=same_turn)
        turn["content"] = joined([turn["content"], text])

    def think(self, text: str) -> None:
        if text:
            turn = self._turn("assistant")
            turn["reasoning_content"] = joined([turn.get("reasoning_content", ""), text])

    def call(self, call_id: str | None, name: str, arguments: Any) -> None:
        calls = self._turn("assistant").setdefault("tool_calls", [])
        calls.append(call_for_template(call_id, name, arguments))

    def result(self, call_id: str | None, text: str) -> None:
        self.messages.append({"role": "tool", "content": text, "tool_call_id": call_id})

    def _turn(self, role: str, *, same_turn: bool = True) -> Json:
        if not (same_turn and self.messages and self.messages[-1]["role"] == role):
            self.messages.append({"role": role, "content": ""})
        return self.messages[-1]


class ToolFields(NullsAsAbsent):
    type: Annotated[str, AnyCase] = "function"
    name: str | None = None
    namespace: str | None = Field(None, exclude=True)
    description: str = ""
    parameters: Annotated[Schema, DropNulls] = Field(
        {}, validation_alias=AliasChoices("parameters", "input_schema")
    )
    strict: bool = False


Function = Annotated[ToolFields, unwrapped("function")]


class _ToolChoice(NullsAsAbsent):
    type: Annotated[str, AnyCase] = "auto"
    name: str | None = None
    namespace: str | None = None
    mode: Annotated[str, AnyCase] = "auto"
    tools: list[Function] = []
    disable_parallel_tool_use: bool = False


ToolChoice = Annotated[_ToolChoice, unwrapped("function", "custom", "allowed_tools")]


class _Reasoning(NullsAsAbsent):
    effort: Annotated[str, AnyCase] | None = None
    max_tokens: Integer | None = Field(default=None, ge=0)
    enabled: bool | None = None


class _ThinkingConfig(NullsAsAbsent):
    type: Annotated[Literal["enabled", "adaptive", "between_tools", "disabled"], AnyCase]
    budget_tokens: Integer | None = Field(None, ge=0)
    display: str | None = None


class Thinking(NamedTuple):
    """What a request says of reasoning. None leaves it to the model."""

    enabled: bool | None
    effort: str | None
    budget: int | None


class ConversationRequest(GenerationRequest):
    refused: ClassVar[Refusals] = {**GenerationRequest.refused, "echo": ("echoing a chat", ())}
    function_types: ClassVar[Sequence[str]] = ("function",)

    tools: Annotated[list[Function], Field(fail_fast=True)] = []
    tool_choice: ToolChoice = _ToolChoice()
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = _Reasoning()
    reasoning_effort: Annotated[str, AnyCase] | None = None
    thinking: _ThinkingConfig | None = None
    enable_thinking: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    special_tokens: Annotated[SpecialTokens, AnyCase] | None = None
    chat_template_kwargs: Annotated[dict[str, Any], DropNulls] = {}

    def _chat_input(
        self, messages: list[Json], newest: Sequence[ContentPart], variables: Json, **own: Any
    ) -> GenerationInput:
        """`newest` is what a user has just sent. `variables` are for the template."""
        if len(messages) > MAX_MESSAGES:
            raise invalid(f"a conversation may have at most {MAX_MESSAGES} messages", "messages")
        enabled, effort, budget = self._thinking()
        hints: Json = {} if enabled is None else {"enable_thinking": enabled}
        if enabled is False:
            budget = 0
        elif effort:
            hints["reasoning_effort"] = effort
        switches = self.model_dump(
            include={"add_generation_prompt", "continue_final_message"}, exclude_none=True
        )
        messages, urls = without_images(without_billing_lines(messages))
        variables = hints | variables | switches | self.chat_template_kwargs
        old_images = len(urls) - sum(part.is_image for part in newest)
        chat = Chat(messages, variables, self._tools(), (), old_images, self.special_tokens)
        return replace(self._to_input([chat], max_thinking_tokens=budget, **own), image_urls=urls)

    def _thinking(self) -> Thinking:
        effort = self.reasoning.effort or self.reasoning_effort
        if self.thinking:
            return Thinking(self.thinking.type != "disabled", effort, self.thinking.budget_tokens)
        switches = self.enable_thinking, self.reasoning.enabled, effort and effort != "none"
        enabled = next((switch for switch in switches if isinstance(switch, bool)), None)
        return Thinking(enabled, effort, self.reasoning.max_tokens)

    def _tools(self) -> Tools:
        offered, choice = self._offered(), self.tool_choice
        parallel = self.parallel_tool_calls and not choice.disable_parallel_tool_use
        match choice.type:
            case "none":
                return Tools(offered, only=[])
            case "auto" | "required" | "any":
                return Tools(offered, choice.type != "auto", None, parallel)
            case "function" | "tool" | "custom":
                name = self._chosen(required(choice.name, "tool_choice.name"), choice.namespace)
                return Tools(offered, True, [name], False)
            case "allowed_tools" if choice.mode in ("auto", "required"):
                listed = (tool for tool in choice.tools if tool.type in ("function", "custom"))
                names = [
                    self._chosen(required(t.name, "tool_choice.tools.name"), t.namespace)
                    for t in listed
                ]
                return Tools(offered, choice.mode == "required", names, parallel)
        raise unsupported(f"the choice {choice.type!r:.40}", "tool_choice")

    def _offered(self) -> list[Tool]:
        """Hosted tools are left out: agents offer them unasked, and work without them."""
        offered = []
        for index, tool in enumerate(self.tools):
            if tool.type in self.function_types:
                name = required(tool.name, f"tools[{index}].name")
                offered.append(Tool(name, tool.description, tool.parameters, tool.strict))
            elif not self._is_hosted(tool):
                raise unsupported(f"a tool of the type {tool.type!r:.40}", f"tools[{index}]")
        return offered

    def _is_hosted(self, tool: ToolFields) -> bool:
        return False

    def _chosen(self, name: str, namespace: str | None) -> str:
        """The model's name for the tool that `tool_choice` demands."""
        for tool in self.tools:
            if tool.name == name and self._is_hosted(tool):
                raise unsupported(f"the hosted tool {tool.type!r:.40}", "tool_choice")
        return name
