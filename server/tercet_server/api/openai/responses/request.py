"""A request in the Responses API, with the stored responses that it refers to."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, PrivateAttr

from tercet_engine import IMAGE, MAX_LOGPROBS, Tool
from tercet_server.api.common.content import newest_user_message
from tercet_server.api.common.conversation import ONE_REPLY, ConversationRequest, ToolReference
from tercet_server.api.common.fields import DropNulls, Integer, Many, NullsAsAbsent, validated
from tercet_server.api.common.generation import Format
from tercet_server.api.common.rendering import Json, encode
from tercet_server.api.common.transcript import Transcript
from tercet_server.api.openai.responses.builtin_tools import BUILTIN_TOOLS
from tercet_server.api.openai.responses.items import Item, Items
from tercet_server.api.openai.responses.tools import (
    FlatTools,
    ResponsesTool,
    TextOptions,
    Update,
    name_of,
    tools_in_effect,
)
from tercet_server.http.errors import ApiError, invalid, unsupported
from tercet_server.requests.scope import GenerationInput
from tercet_server.requests.store import Link, ResponseStore, StoredResponse

# A response's last events repeat them all, and are encoded on the event loop.
_MAX_LOGPROBS_PER_RESPONSE = 20_000

_LOGPROBS = "message.output_text.logprobs"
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


class _MultiAgent(NullsAsAbsent):
    refused = {"enabled": ("running `multi_agent` on the server", ())}


class _PromptCacheOptions(NullsAsAbsent):
    refused = {"prewarm": ("filling the cache without a reply", ())}


class ResponsesRequest(ConversationRequest):
    refused = {
        **ONE_REPLY,
        "background": ("running in the background", ()),
        "conversation": ("a conversation object", ()),
        "prompt": ("a stored prompt", ()),
        "context_management": ("compaction", ()),
    }
    choosable = (*ConversationRequest.choosable, "namespace", *BUILTIN_TOOLS)

    input: Items = []
    tools: Many[ResponsesTool] = []  # type: ignore[assignment]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    generate: bool = True
    max_output_tokens: Integer | None = None
    text: TextOptions = TextOptions()
    include: Many[str] = []
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    metadata: Annotated[dict[str, Any], DropNulls] = {}
    multi_agent: _MultiAgent = _MultiAgent()
    prompt_cache_options: _PromptCacheOptions = _PromptCacheOptions()

    _previous: Link | None = PrivateAttr(None)
    _referred: Mapping[str, bytes] = PrivateAttr({})
    _conversation: Link | None = PrivateAttr(None)
    _flat_tools: FlatTools = PrivateAttr()

    @property
    def flat_tools(self) -> FlatTools:
        """After `to_input`."""
        return self._flat_tools

    def to_stored(self, response: Json) -> StoredResponse:
        """After `to_input`. Its instructions are left out, as they do not carry over."""
        reply = Transcript()
        for item in response["output"]:
            Item(**item).add_to(reply, self.flat_tools, "output")
        if self.continue_final_message and reply.entries and "content" in reply.entries[0]:
            reply.entries[0]["continues"] = True
        return StoredResponse(_link(self._conversation, reply, []), encode(response))

    def formats(self) -> dict[str, Format | None]:
        return super().formats() | {"text.format": self.text.format}

    def recall(self, store: ResponseStore, tenant: str, owner: object) -> int:
        """Fetch the stored responses that it refers to, and return their size."""
        if key := self.previous_response_id:
            if not (previous := store.get(tenant, key, owner)):
                raise _not_found("previous_response", key, "previous_response_id")
            self._previous = previous.conversation
        keys = {response_of(item.id or "") for item in self.input if item.kind == "item_reference"}
        self._referred = {
            key: stored.response for key in keys if (stored := store.get(tenant, key, owner))
        }
        chain_size = self._previous.size if self._previous else 0
        return chain_size + sum(map(len, self._referred.values()))

    def to_input(self) -> GenerationInput:
        links = json.loads(b"[%s]" % b",".join(self._previous or ()))
        own_updates = {f"input[{i}]": u for i, item in enumerate(self.input) if (u := item.update)}
        self._configure(
            [Update(**update) for link in links for update in link["updates"]]
            + [validated(Update, update, param) for param, update in own_updates.items()]
        )
        own, new = Transcript(), newest_user_message([item.role for item in self.input])
        for index, item in enumerate(self._items()):
            item.add_to(own, self.flat_tools, f"input[{index}]", is_new=index == new)
        self._conversation = _link(self._previous, own, [*own_updates.values()])
        earlier = (entry for link in links for entry in link["entries"])
        messages = Transcript([*earlier, *own.entries]).messages()
        if self.generate and not messages:
            raise invalid("input must hold at least one item", "input")
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions.replace(IMAGE, "")})
        logprobs = self.top_logprobs if self.top_logprobs or _LOGPROBS in self.include else None
        cap = None
        if logprobs is not None:
            most = _MAX_LOGPROBS_PER_RESPONSE // (1 + logprobs)
            cap = min(self._max_tokens(least=1) or most, most)
        newest = [] if new is None else self.input[new].content
        is_begun = any(i.role == "assistant" and (i.prefix or i.partial) for i in self.input[-1:])
        if is_begun and self.continue_final_message is None:
            self.continue_final_message = True
        parsed = self._chat_input(messages, newest, {}, logprobs=logprobs, max_tokens=cap)
        return replace(parsed, params={**parsed.params, "messages": "input"})

    def settings(self) -> Json:
        """What a response repeats of its request."""
        given_format = self.text.format and self.text.format.model_dump(
            by_alias=True, exclude_none=True
        )
        choice: Any = self.tool_choice.type
        if choice == "allowed_tools" or choice in self.choosable:
            fields = {"type", "mode", "tools"} if choice == "allowed_tools" else {"type", "name"}
            choice = self.tool_choice.model_dump(include=fields, exclude_none=True)
        return {
            **self.model_dump(include=set(_REPEATED)),
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "text": {"format": given_format or {"type": "text"}},
            "tool_choice": choice,
            "tools": [tool.echo() for tool in self.tools],
            "truncation": "disabled",
        }

    def _offered(self) -> list[Tool]:
        return self.flat_tools.offered

    def _chosen(self, chosen: ToolReference, param: str) -> str:
        if chosen.type == "namespace":
            raise unsupported("choosing a whole namespace", param)
        namespace, name = name_of(chosen, param)
        return self.flat_tools.name_for_model(name, namespace)

    def _configure(self, updates: list[Update]) -> None:
        """Updates override the request's own fields, which clients leave as they first were."""
        self._flat_tools = FlatTools(tools_in_effect(self.tools, updates))
        for update in updates:
            if effort := update.reasoning.effort:
                self.reasoning = self.reasoning.model_copy(update={"effort": effort})
            if update.text.format:
                self.text = update.text

    def _items(self) -> Iterator[Item]:
        """The input, with each reference replaced by its item."""
        outputs = {
            item["id"]: item
            for response in self._referred.values()
            for item in json.loads(response)["output"]
        }
        for index, item in enumerate(self.input):
            if item.kind != "item_reference":
                yield item
            elif item.id in outputs:  # each only once, or a small request could make a huge prompt
                yield Item(**outputs.pop(item.id))
            else:
                raise _not_found("item", item.id, f"input[{index}].id")


def _link(earlier: Link | None, transcript: Transcript, updates: list[Json]) -> Link:
    return Link(earlier, encode({"entries": transcript.entries, "updates": updates}))


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It holds its response's id, so the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def response_of(an_item_id: str) -> str:
    return "resp_" + an_item_id.partition("_")[2].partition("_")[0]


def _not_found(kind: str, key: str | None, param: str) -> ApiError:
    message = f"{param}: {key!r:.100} was not found: it has expired, or was never stored"
    return ApiError(400, f"{kind}_not_found", message, param)
