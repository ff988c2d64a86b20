"""A request in Anthropic's Messages API."""

from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Annotated, Any

from pydantic import Field, PrivateAttr

from tercet_engine import Engine, Tool
from tercet_server.api.anthropic.blocks import Blocks, History, Message, OutputConfig
from tercet_server.api.anthropic.context_edits import ContextManagement
from tercet_server.api.anthropic.tools import MessagesTool, ToolSet
from tercet_server.api.common.content import text_of
from tercet_server.api.common.conversation import (
    MAX_MESSAGES,
    ONE_REPLY,
    ConversationRequest,
    ToolReference,
)
from tercet_server.api.common.fields import Many, OneOrMany
from tercet_server.api.common.generation import Format
from tercet_server.api.common.rendering import Json
from tercet_server.api.common.transcript import Transcript
from tercet_server.http.errors import unsupported
from tercet_server.requests.scope import GenerationInput, RequestScope


class MessagesRequest(ConversationRequest):
    refused = {
        **ONE_REPLY,
        "thread": ("keeping a thread on the server", ()),
        "container": ("running code on the server", ()),
        "mcp_servers": ("calling MCP servers", ()),
        "compaction": ("compaction", ()),
        "resumption": ("resuming a reply", ({"type": "disabled"},)),
    }

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Blocks = []
    tools: Many[MessagesTool] = []  # type: ignore[assignment]
    stop_sequences: Annotated[Many[str], OneOrMany] = []
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None
    context_management: ContextManagement = ContextManagement()
    cache_control: Any = None

    _applied_edits: list[Json] = PrivateAttr([])

    @property
    def asks_for_caching(self) -> bool:
        blocks = chain(self.system, *(message.content for message in self.messages))
        return bool(self.cache_control) or any(block.cache_control for block in blocks)

    @property
    def applied_edits(self) -> list[Json]:
        """What `context_management` has cleared. It is filled before the reply begins."""
        return self._applied_edits

    def formats(self) -> dict[str, Format | None]:
        return super().formats() | {
            "output_config.format": self.output_config.format,
            "output_format": self.output_format,
        }

    def to_input(self) -> GenerationInput:
        transcript = Transcript()
        if system := text_of(self.system, "system"):
            transcript.say("system", system, same_turn=False)
        transcript.entries += self._history.transcript.entries
        messages = transcript.messages()
        parsed = self._input_of(messages)
        if all(edit.keeps_all for edit in self.context_management.edits):
            return parsed
        return replace(parsed, revise=partial(self._edited, messages))

    async def _edited(
        self, messages: list[Json], scope: RequestScope, engine: Engine
    ) -> GenerationInput:
        """Apply each edit whose conditions are met."""
        in_thread = scope.server.parser_threads.run_sync

        async def count(messages: list[Json]) -> int:
            return await scope.count_tokens(await in_thread(self._input_of, messages), engine)

        for edit in self.context_management.edits:
            edited, cleared = await in_thread(edit.apply, messages)
            if cleared and (tokens := await count(messages)) > edit.token_trigger:
                saved = max(tokens - await count(edited), 0)
                if saved >= edit.clear_at_least.value:
                    self._applied_edits.append(edit.report(cleared, saved))
                    messages = edited
        return await in_thread(self._input_of, messages)

    def _input_of(self, messages: list[Json]) -> GenerationInput:
        # Unlike OpenAI's effort, this one does not turn reasoning on, and holds when that is off.
        effort = self._history.effort or self.output_config.effort
        variables: Json = {"reasoning_effort": effort} if effort else {}
        if messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            if messages[-1]["content"].strip():  # it is the start of the reply
                variables["continue_final_message"] = True
            else:
                messages = messages[:-1]
        stop = [*self.stop_sequences, *self.stop]
        return self._chat_input(messages, self._history.newest, variables, stop=stop)

    @cached_property
    def _history(self) -> History:
        tools = ToolSet(self.tools)
        if self.tool_choice.name:
            tools.load(self.tool_choice.name)
        return History(self.messages, tools)

    def _offered(self) -> list[Tool]:
        return [*self._history.tools.offered()]

    def _chosen(self, chosen: ToolReference, param: str) -> str:
        name = super()._chosen(chosen, param)
        for tool in self.tools:
            if tool.name == name and tool.is_hosted:
                raise unsupported(f"the hosted tool {tool.type!r:.40}", "tool_choice")
        return name
