"""The request fields that the chat APIs share: message content, tools and reasoning."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import AliasChoices, Field

from tercet_engine import IMAGE, Chat, Tool, Tools
from tercet_server.api.common.fields import (
    AlsoAccepts,
    AnyCase,
    DropNulls,
    Integer,
    NullsAsAbsent,
    Refusals,
    unwrapped,
)
from tercet_server.api.common.generation import GenerationRequest
from tercet_server.api.common.parsing import validated
from tercet_server.api.common.rendering import Json
from tercet_server.http.errors import invalid, unsupported
from tercet_server.requests.scope import GenerationInput

MAX_MESSAGES = 10_000

ONE_REPLY: Refusals = {
    "n": ("more than one reply in this API", (1,)),
    "logprobs": ("this way of asking for logprobs", ()),
    "return_token_ids": ("returning token ids in this API", ()),
}
"""Fields that are refused by the APIs whose response has no `choices`."""

# While a request is parsed, an image is its URL between two marks, so that content is a string.
_IMAGE_URL = re.compile(f"{IMAGE}([^{IMAGE}]*){IMAGE}")
_IMAGE_TYPES = ("image_url", "input_image", "image")
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text")


def _as_parts(content: Any) -> Any:
    parts = content if isinstance(content, list) else [content]
    if not isinstance(content, str | list | dict):
        raise ValueError("Input should be a string or a list of parts")
    return [{"text": part} if isinstance(part, str) else part for part in parts]


class _ImageSource(NullsAsAbsent):
    url: str | None = None
    data: str | None = None


def _url_as_source(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


class ContentPart(NullsAsAbsent):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[_ImageSource | None, AlsoAccepts(_url_as_source)] = None
    source: Any = None  # Anthropic's, whose shape depends on the type

    def as_text(self, param: str) -> str:
        if self.type in _IMAGE_TYPES:
            return IMAGE + self._url(param).replace(IMAGE, "") + IMAGE
        if self.type not in _TEXT_TYPES:
            raise unsupported(f"content of type {self.type!r:.40}", param)
        text = required(self.refusal if self.text is None else self.text, f"{param}.text")
        return text.replace(IMAGE, "")

    def _url(self, param: str) -> str:
        source = self.image_url or validated(_ImageSource, self.source or {}, f"{param}.source")
        if source.data:
            return f"data:;base64,{source.data}"
        if not source.url:
            raise unsupported("an image with neither a URL nor data", param)
        return source.url


StringOrParts = AlsoAccepts(_as_parts)
Content = Annotated[list[ContentPart], Field(fail_fast=True), StringOrParts]


def required(value: str | None, param: str) -> str:
    if value is None:
        raise invalid(f"{param}: Field required", param)
    return value


def text_of(parts: Sequence[ContentPart], param: str) -> str:
    return joined(part.as_text(f"{param}[{index}]") for index, part in enumerate(parts))


def joined(texts: Iterable[str]) -> str:
    """Parts go on lines of their own, unless they bring their own spacing or are images."""
    result: list[str] = []
    for text in filter(None, texts):
        if result and not any(c.isspace() or c == IMAGE for c in (result[-1][-1], text[0])):
            result.append("\n")
        result.append(text)
    return "".join(result)


def call_for_template(call_id: str | None, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def without_images(messages: list[Json]) -> tuple[list[Json], list[str]]:
    """The messages with one mark for each image, and the images' URLs."""
    urls = [url for message in messages for url in _IMAGE_URL.findall(message["content"])]
    if urls:
        messages = [{**m, "content": _IMAGE_URL.sub(IMAGE, m["content"])} for m in messages]
    return messages, urls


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


class _Function(NullsAsAbsent):
    type: Annotated[str, AnyCase] = "function"
    name: str | None = None
    description: str = ""
    parameters: Annotated[dict[str, Any], DropNulls] = Field(
        {}, validation_alias=AliasChoices("parameters", "input_schema")
    )
    strict: bool = False


Function = Annotated[_Function, unwrapped("function")]


class _ToolChoice(NullsAsAbsent):
    type: Annotated[str, AnyCase] = "auto"
    name: str | None = None
    mode: Annotated[str, AnyCase] = "auto"
    tools: list[Function] = []
    disable_parallel_tool_use: bool = False


ToolChoice = Annotated[_ToolChoice, unwrapped("function", "allowed_tools")]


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
    chat_template_kwargs: Annotated[dict[str, Any], DropNulls] = {}

    def _chat_input(self, messages: list[Json], variables: Json, **own: Any) -> GenerationInput:
        """`variables` are for the template, and `own` is as for `_to_input`."""
        if len(messages) > MAX_MESSAGES:
            raise invalid(f"a conversation may have at most {MAX_MESSAGES} messages", "messages")
        enabled, effort, budget = self._thinking()
        hints: Json = {} if enabled is None else {"enable_thinking": enabled}
        if enabled is False:
            budget = 0  # not every template has `enable_thinking`
        elif effort:
            hints["reasoning_effort"] = effort
        switches = self.model_dump(
            include={"add_generation_prompt", "continue_final_message"}, exclude_none=True
        )
        messages, urls = without_images(messages)
        variables = hints | variables | switches | self.chat_template_kwargs
        chat = Chat(messages, variables, self._tools())
        return replace(self._to_input([chat], max_thinking_tokens=budget, **own), image_urls=urls)

    def _thinking(self) -> Thinking:
        effort = self.reasoning.effort or self.reasoning_effort
        if self.thinking:
            return Thinking(self.thinking.type != "disabled", effort, self.thinking.budget_tokens)
        switches = self.enable_thinking, self.reasoning.enabled, effort and effort != "none"
        enabled = next((switch for switch in switches if isinstance(switch, bool)), None)
        return Thinking(enabled, effort, self.reasoning.max_tokens)

    def _tools(self) -> Tools:
        offered = [self._tool(tool, f"tools[{i}]") for i, tool in enumerate(self.tools)]
        choice = self.tool_choice
        parallel = self.parallel_tool_calls and not choice.disable_parallel_tool_use
        match choice.type:
            case "none":
                return Tools(offered, only=[])
            case "auto" | "required" | "any":
                return Tools(offered, choice.type != "auto", None, parallel)
            case "function" | "tool":
                return Tools(offered, True, [required(choice.name, "tool_choice.name")], False)
            case "allowed_tools" if choice.mode in ("auto", "required"):
                names = [required(tool.name, "tool_choice.tools.name") for tool in choice.tools]
                return Tools(offered, choice.mode == "required", names, parallel)
        raise unsupported(f"the choice {choice.type!r:.40}", "tool_choice")

    def _tool(self, tool: _Function, param: str) -> Tool:
        if tool.type not in self.function_types:
            raise unsupported(f"a tool of the type {tool.type!r:.40}", param)
        name = required(tool.name, f"{param}.name")
        return Tool(name, tool.description, tool.parameters, tool.strict)
