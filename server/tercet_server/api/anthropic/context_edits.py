"""Anthropic's `context_management`: clears old reasoning and tool results from the prompt."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from tercet_server.api.common.content import without_reasoning
from tercet_server.api.common.conversation import call_for_template
from tercet_server.api.common.fields import Integer, NullsAsAbsent, unwrapped
from tercet_server.api.common.rendering import Json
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
        clears = [
            index < len(calls) - keep and call["function"]["name"] not in self.exclude_tools
            for index, call in enumerate(calls)
        ]
        return [*self._cleared(messages, iter(clears))], sum(clears)

    def _cleared(self, messages: list[Json], clears: Iterator[bool]) -> Iterator[Json]:
        """Ids may repeat, so a result belongs to the latest message that has a call with its id."""
        unanswered: dict[str, deque[bool]] = {}
        for message in messages:
            if calls := [(call, next(clears)) for call in message.get("tool_calls", ())]:
                unanswered |= {call["id"]: deque() for call, _ in calls}
                for call, is_cleared in calls:
                    unanswered[call["id"]].append(is_cleared)
                edited = [self._without_input(c) if is_cleared else c for c, is_cleared in calls]
                yield {**message, "tool_calls": edited}
            else:
                waiting = message["role"] == "tool" and unanswered.get(message["tool_call_id"])
                yield {**message, "content": _CLEARED} if waiting and waiting.popleft() else message

    def _without_input(self, call: Json) -> Json:
        name, inputs = call["function"]["name"], self.clear_tool_inputs
        clears = inputs if isinstance(inputs, bool) else name in inputs
        return call_for_template(call["id"], name, {}) if clears else call


class ContextManagement(NullsAsAbsent):
    edits: list[Edit] = Field(default=[], max_length=_MAX_EDITS, fail_fast=True)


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
