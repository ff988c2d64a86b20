"""A request in the Responses API, with the stored responses that it refers to."""

import json
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field, PrivateAttr

from tercet_engine import IMAGE, Tool
from tercet_engine.types.sampling import MAX_LOGPROBS
from tercet_server.api.common.content import (
    Content,
    newest_user_message,
    note,
    required,
    result_text,
    text_of,
)
from tercet_server.api.common.conversation import (
    INPUT,
    MAX_MESSAGES,
    ONE_REPLY,
    ConversationRequest,
    Transcript,
)
from tercet_server.api.common.fields import AlsoAccepts, AnyCase, DropNulls, Integer, NullsAsAbsent
from tercet_server.api.common.generation import Format
from tercet_server.api.common.rendering import Json, encode
from tercet_server.api.openai.responses.tools import FlatTools, ResponsesTool
from tercet_server.http.errors import ApiError, invalid
from tercet_server.requests.scope import GenerationInput
from tercet_server.requests.store import ResponseStore, StoredResponse

# Logprobs in one response. Its last events repeat them all, and are encoded on the event loop.
_LOGPROBS_LIMIT = 20_000

_LOGPROBS = "message.output_text.logprobs"
_ITEMS_WITH_TOOLS = ("additional_tools", "tool_search_output")
_REPEATED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "store",
    "temperature",
    "top_p",
)


class Item(NullsAsAbsent):
    type: str | None = None
    id: str | None = None
    role: Annotated[Literal["system", "developer", "user", "assistant"], AnyCase] | None = None
    content: Content = []
    summary: Content = []
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: Any = None
    tools: Annotated[list[ResponsesTool], Field(fail_fast=True)] = []
    output: Any = None  # its shape depends on the type

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and not self.role else "message")

    def add_to(
        self, transcript: Transcript, tools: FlatTools, param: str, *, is_new: bool = False
    ) -> None:
        match self.kind:
            case "message":
                role = required(self.role, f"{param}.role").replace("developer", "system")
                text = text_of(self.content, f"{param}.content", is_new=is_new)
                transcript.say(role, text, same_turn=role == "assistant")
            case "reasoning":
                transcript.think(text_of(self.content or self.summary, f"{param}.content"))
            case "function_call" | "custom_tool_call":
                name = tools.name_for_model(required(self.name, f"{param}.name"), self.namespace)
                is_custom = self.kind == "custom_tool_call"
                arguments = {INPUT: self.input or ""} if is_custom else self.arguments
                transcript.call(self.call_id, name, arguments)
            case "function_call_output" | "custom_tool_call_output":
                transcript.result(self.call_id, result_text(self.output))
            case "additional_tools":
                pass  # they are offered with the request's own
            case kind:  # such as a hosted tool's call, from another server
                transcript.say(
                    "assistant" if kind.endswith("_call") else "user", note(kind), same_turn=True
                )


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


Items = Annotated[
    list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True), AlsoAccepts(_as_items)
]


class TextOptions(NullsAsAbsent):
    format: Format | None = None


class ResponsesRequest(ConversationRequest):
    refused = {
        **ConversationRequest.refused,
        **ONE_REPLY,
        "background": ("running in the background", ()),
        "conversation": ("a conversation object", ()),
        "prompt": ("a stored prompt", ()),
        "context_management": ("compaction", ()),
    }

    input: Items = []
    tools: Annotated[list[ResponsesTool], Field(fail_fast=True)] = []  # type: ignore[assignment]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    generate: bool = True
    max_output_tokens: Integer | None = None
    text: TextOptions = TextOptions()
    include: list[str] = Field([], fail_fast=True)
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    metadata: Annotated[dict[str, Any], DropNulls] = {}

    _stored: Mapping[str, StoredResponse] = PrivateAttr({})
    _conversation: bytes = PrivateAttr(b"[]")

    @cached_property
    def flat_tools(self) -> FlatTools:
        added = (item for item in self.input if item.kind in _ITEMS_WITH_TOOLS)
        return FlatTools(self.tools, [tool for item in added for tool in item.tools])

    def to_stored(self, response: Json) -> StoredResponse:
        """After `to_input`. Its instructions are left out, as they do not carry over."""
        return StoredResponse(self._conversation, encode(response))

    def formats(self) -> dict[str, Format]:
        return super().formats() | ({"text.format": self.text.format} if self.text.format else {})

    def recall(self, store: ResponseStore, tenant: str, owner: object) -> int:
        """Fetch the stored responses that it refers to, and return their size."""
        keys = {response_of(item.id or "") for item in self.input if item.kind == "item_reference"}
        keys.add(self.previous_response_id or "")
        self._stored = {key: stored for key in keys if (stored := store.get(tenant, key, owner))}
        return sum(stored.size for stored in self._stored.values())

    def to_input(self) -> GenerationInput:
        transcript = self._history()
        outputs = {
            item["id"]: item
            for stored in self._stored.values()
            for item in json.loads(stored.response)["output"]
        }
        tools, new = self.flat_tools, newest_user_message([item.role for item in self.input])
        for index, item in enumerate(self.input):
            if item.kind != "item_reference":
                item.add_to(transcript, tools, f"input[{index}]", is_new=index == new)
            elif item.id in outputs:  # each only once, or a small request could make a huge prompt
                Item(**outputs.pop(item.id)).add_to(transcript, tools, f"input[{index}]")
            else:
                raise _not_found("item", item.id, f"input[{index}].id")
        if self.generate and not transcript.messages:
            raise invalid("input must hold at least one item", "input")
        self._conversation = encode(transcript.messages)
        messages = transcript.messages
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions.replace(IMAGE, "")})
        logprobs = self.top_logprobs if self.top_logprobs or _LOGPROBS in self.include else None
        cap = None
        if logprobs is not None:
            cap = min(self._max_tokens(least=1) or sys.maxsize, _LOGPROBS_LIMIT // (1 + logprobs))
        newest = [] if new is None else self.input[new].content
        parsed = self._chat_input(messages, newest, {}, logprobs=logprobs, max_tokens=cap)
        return replace(parsed, params={**parsed.params, "messages": "input"})

    def settings(self) -> Json:
        """What a response repeats of its request."""
        given_format = self.text.format and self.text.format.model_dump(
            by_alias=True, exclude_none=True
        )
        choice = self.tool_choice
        named = {"type", "name"} if choice.type in ("function", "custom") else None
        fields = {"type", "mode", "tools"} if choice.type == "allowed_tools" else named
        return {
            **self.model_dump(include=set(_REPEATED)),
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "text": {"format": given_format or {"type": "text"}},
            "tool_choice": choice.model_dump(include=fields) if fields else choice.type,
            "tools": [tool.echo() for tool in self.tools],
            "truncation": "disabled",
        }

    def _offered(self) -> list[Tool]:
        return self.flat_tools.offered

    def _chosen(self, name: str, namespace: str | None) -> str:
        return self.flat_tools.name_for_model(name, namespace)

    def _history(self) -> Transcript:
        if not self.previous_response_id:
            return Transcript()
        if (previous := self._stored.get(self.previous_response_id)) is None:
            raise _not_found("previous_response", self.previous_response_id, "previous_response_id")
        transcript = Transcript(json.loads(previous.conversation))
        for item in json.loads(previous.response)["output"]:
            Item(**item).add_to(transcript, self.flat_tools, "previous_response_id")
        return transcript


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It holds its response's id, so the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def response_of(an_item_id: str) -> str:
    return "resp_" + an_item_id.partition("_")[2].partition("_")[0]


def _not_found(kind: str, key: str | None, param: str) -> ApiError:
    message = f"{param}: {key!r:.100} was not found: it has expired, or was never stored"
    return ApiError(400, f"{kind}_not_found", message, param)
