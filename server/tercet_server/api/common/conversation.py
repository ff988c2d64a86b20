"""The request fields that the chat APIs share: the history, tools and reasoning."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tercet_engine import Chat, SpecialTokens, Tool, Tools
from tercet_server.api.common.content import (
    ContentPart,
    required,
    without_billing_lines,
    without_images,
    without_reasoning,
)
from tercet_server.api.common.fields import (
    AnyCase,
    DropNulls,
    Integer,
    Many,
    NullsAsAbsent,
    Refusals,
    aliased,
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


class ToolReference(NullsAsAbsent):
    type: Annotated[str, AnyCase] = "function"
    name: str | None = None
    namespace: str | None = Field(default=None, exclude=True)


class ToolFields(ToolReference):
    description: str = ""
    parameters: Annotated[Schema, DropNulls] = aliased("parameters", "input_schema", default={})
    strict: bool = False
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None

    def check_callers(self, param: str) -> None:
        if self.allowed_callers and "direct" not in self.allowed_callers:
            raise unsupported("calling a tool only from code", f"{param}.allowed_callers")


Function = Annotated[ToolFields, unwrapped("function")]


class _ToolChoice(ToolReference):
    type: Annotated[str, AnyCase] = "auto"
    mode: Annotated[str, AnyCase] = "auto"
    tools: list[Function] = []
    disable_parallel_tool_use: bool = False


ToolChoice = Annotated[_ToolChoice, unwrapped("function", "custom", "allowed_tools")]


class ReasoningOptions(NullsAsAbsent):
    refused = {
        "mode": ("a mode other than standard", ("standard",)),
        "experimental": ("experimental reasoning", ()),
    }

    effort: Annotated[str, AnyCase] | None = None
    max_tokens: Integer | None = Field(default=None, ge=0)
    enabled: bool | None = None
    exclude: bool = False
    context: Annotated[str, AnyCase] = "auto"


class _ThinkingConfig(NullsAsAbsent):
    type: Annotated[Literal["enabled", "adaptive", "between_tools", "disabled"], AnyCase]
    budget_tokens: Integer | None = Field(None, ge=0)
    display: str | None = None


class ConversationRequest(GenerationRequest):
    choosable: ClassVar[Sequence[str]] = ("function", "custom", "tool")
    """The types with which `tool_choice` can refer to one tool."""

    tools: Many[Function] = []
    tool_choice: ToolChoice = _ToolChoice()
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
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
        if self.reasoning.context == "current_turn":
            asked = max((i for i, m in enumerate(messages) if m["role"] == "user"), default=0)
            messages = without_reasoning(messages, before=asked)
        messages, urls = without_images(without_billing_lines(messages))
        variables = hints | variables | switches | self.chat_template_kwargs
        old_images = len(urls) - sum(part.is_image for part in newest)
        chat = Chat(messages, variables, self._tools(), (), old_images, self.special_tokens)
        if self.reasoning.exclude:
            own["include_reasoning"] = False
        return replace(self._to_input([chat], max_thinking_tokens=budget, **own), image_urls=urls)

    def _thinking(self) -> tuple[bool | None, str | None, int | None]:
        """Whether to reason, the effort and the budget. None leaves it to the model."""
        effort = self.reasoning.effort or self.reasoning_effort
        if self.thinking:
            return self.thinking.type != "disabled", effort, self.thinking.budget_tokens
        switches = self.enable_thinking, self.reasoning.enabled, effort and effort != "none"
        enabled = next((switch for switch in switches if isinstance(switch, bool)), None)
        return enabled, effort, self.reasoning.max_tokens

    def _tools(self) -> Tools:
        offered, choice = self._offered(), self.tool_choice
        parallel = self.parallel_tool_calls and not choice.disable_parallel_tool_use
        match choice.type:
            case "none":
                return Tools(offered, only=[])
            case "auto" | "required" | "any":
                return Tools(offered, choice.type != "auto", None, parallel)
            case kind if kind in self.choosable:
                return Tools(offered, True, [self._chosen(choice, "tool_choice")], False)
            case "allowed_tools" if choice.mode in ("auto", "required"):
                listed = (tool for tool in choice.tools if tool.type in self.choosable)
                names = [self._chosen(tool, "tool_choice.tools") for tool in listed]
                return Tools(offered, choice.mode == "required", names, parallel)
        raise unsupported(f"the choice {choice.type!r:.40}", "tool_choice")

    def _offered(self) -> list[Tool]:
        offered = []
        for index, tool in enumerate(self.tools):
            if tool.type != "function":
                raise unsupported(f"a tool of the type {tool.type!r:.40}", f"tools[{index}]")
            tool.check_callers(f"tools[{index}]")
            name = required(tool.name, f"tools[{index}].name")
            offered.append(Tool(name, tool.description, tool.parameters, tool.strict))
        return offered

    def _chosen(self, chosen: ToolReference, param: str) -> str:
        """The model's name for a tool that `tool_choice` refers to."""
        return required(chosen.name, f"{param}.name")
