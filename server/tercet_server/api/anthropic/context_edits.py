"""Anthropic's `context_management`: clears old reasoning and tool results from the prompt."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from tercet_server.api.common.content import without_reasoning
from tercet_server.api.common.conversation import call_for_template
from tercet_server.api.common.fields import Integer, NullsAsAbsent, unwrapped
from tercet_server.api.common.rendering import Json
from tercet_server.api.common.state import server_state
from tercet_server.http.errors import unsupported

_MAX_EDITS = 8  # each may have the prompt tokenized twice
_CLEARED = "[This result was cleared to save space.]"


class _Amount(NullsAsAbsent):
    type: Literal["input_tokens", "tool_uses", "thinking_turns", "all"]
    value: Integer = Field(default=0, ge=0)


Amount = Annotated[_Amount, unwrapped()]


def _supported(kind: str) -> str:
    if not kind.startswith(("clear_thinking", "clear_tool_uses")):
        raise unsupported(f"the edit {kind!r:.40}", "context_management")
    return kind


class Edit(NullsAsAbsent):
    """Its defaults are Anthropic's."""

    type: Annotated[str, AfterValidator(_supported)]
    keep: Amount | None = None
    trigger: Amount = _Amount(type="input_tokens", value=100_000)
    clear_at_least: Amount = _Amount(type="input_tokens")
    clear_tool_inputs: bool | set[str] = False
    exclude_tools: set[str] = set()

    @property
    def clears_thinking(self) -> bool:
        return self.type.startswith("clear_thinking")

    @property
    def token_trigger(self) -> int:
        """It applies only to a prompt of more tokens than this."""
        counts_tokens = not self.clears_thinking and self.trigger.type == "input_tokens"
        return self.trigger.value if counts_tokens else 0

    @property
    def keeps_all(self) -> bool:
        return self.keep is not None and self.keep.type == "all"

    def apply(self, messages: list[Json]) -> tuple[list[Json], int]:
        """The edited messages, and how many turns or tool uses it has cleared."""
        if self.keeps_all:
            return messages, 0
        if self.clears_thinking:
            return _without_old_thinking(messages, self.keep.value if self.keep else 1)
        return self._without_old_results(messages, self.keep.value if self.keep else 3)

    def report(self, cleared: int, tokens: int) -> Json:
        what = "cleared_thinking_turns" if self.clears_thinking else "cleared_tool_uses"
        return {"type": self.type, what: cleared, "cleared_input_tokens": tokens}

    def _without_old_results(self, messages: list[Json], keep: int) -> tuple[list[Json], int]:
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        if self.trigger.type == "tool_uses" and len(calls) <= self.trigger.value:
            return messages, 0
        old = calls[: max(len(calls) - keep, 0)]
        ids = {call["id"] for call in old if call["function"]["name"] not in self.exclude_tools}
        return [self._cleared(message, ids) for message in messages], len(ids)

    def _cleared(self, message: Json, ids: set[str]) -> Json:
        if message["role"] == "tool" and message["tool_call_id"] in ids:
            return {**message, "content": _CLEARED}
        if "tool_calls" not in message:
            return message
        calls, inputs = [], self.clear_tool_inputs
        for call in message["tool_calls"]:
            name = call["function"]["name"]
            clears = call["id"] in ids and (inputs if isinstance(inputs, bool) else name in inputs)
            calls.append(call_for_template(call["id"], name, {}) if clears else call)
        return {**message, "tool_calls": calls}


class ContextManagement(NullsAsAbsent):
    edits: list[Edit] = Field(default=[], max_length=_MAX_EDITS, fail_fast=True)

    @property
    def may_clear(self) -> bool:
        return not all(edit.keeps_all for edit in self.edits)

    async def apply(
        self, messages: list[Json], count_tokens: Callable[[list[Json]], Awaitable[int]]
    ) -> tuple[list[Json], list[Json]]:
        """The edited messages, and a report of each edit whose conditions were met."""
        applied = []
        for edit in self.edits:
            edited, cleared = await server_state().parser_threads.run_sync(edit.apply, messages)
            if cleared and (tokens := await count_tokens(messages)) > edit.token_trigger:
                saved = max(tokens - await count_tokens(edited), 0)
                if saved >= edit.clear_at_least.value:
                    applied.append(edit.report(cleared, saved))
                    messages = edited
        return messages, applied


def _without_old_thinking(messages: Sequence[Json], keep: int) -> tuple[list[Json], int]:
    """A turn is all that follows a user's message, through any number of tool calls."""
    starts: dict[int, None] = {}  # of the turns that have reasoning
    start = 0
    for index, message in enumerate(messages):
        if message["role"] == "user" and messages[index - 1]["role"] != "tool":
            start = index
        elif "reasoning_content" in message:
            starts[start] = None
    cleared = max(len(starts) - keep, 0)
    return without_reasoning(messages, [*starts, len(messages)][cleared]), cleared
