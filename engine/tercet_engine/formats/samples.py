"""Sample conversations, and what a chat template makes of them."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

from tercet_engine.formats import repairs
from tercet_engine.formats.chat import Message
from tercet_engine.formats.history import HistoryRules, Repair
from tercet_engine.formats.tools import Tool
from tercet_engine.types.errors import InvalidRequestError

Render: TypeAlias = Callable[[Sequence[Message], Mapping[str, Any]], str]
"""Runs a chat template on messages, with more variables."""

QUESTION, THOUGHT, ANSWER = "sample_question", "sample_thought", "sample_answer"
NAMES, IDS = ("sample_first", "sample_second"), ("call_sampleidone", "call_sampleidtwo")
# In sorted order, as some templates sort them.
ARGUMENTS = {"key_a": "sample_value", "key_b": 7315, "key_c": True, "key_d": "sample_last"}
_TYPES = {str: "string", int: "integer", bool: "boolean"}
_PROPERTIES = {k: {"type": _TYPES[type(v)], "description": "A key."} for k, v in ARGUMENTS.items()}
TOOLS = [
    Tool(name, "sample_description", {"type": "object", "properties": _PROPERTIES, "required": []})
    for name in NAMES
]


def say(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def calling(*arguments: Mapping[str, Any], text: str = "") -> Message:
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": its}}
        for call_id, name, its in zip(IDS, NAMES, arguments, strict=False)
    ]
    return {"role": "assistant", "content": text, "tool_calls": calls}


def result(index: int = 0) -> Message:
    return {"role": "tool", "content": f"sample_result{index}", "tool_call_id": IDS[index]}


ASKED, ANSWERED = say("user", QUESTION), say("assistant", ANSWER)
SYSTEM, ASKED_AGAIN = say("system", "sample_system"), say("user", "sample_again")
_ASKED_LAST = say("user", "sample_end")

# The variables with which templates turn thinking on, and off.
_THINKING_SWITCHES: Sequence[tuple[dict[str, Any], dict[str, Any]]] = (
    ({"enable_thinking": True}, {"enable_thinking": False}),
    ({"thinking": True}, {"thinking": False}),
    ({"think": True}, {"think": False}),
    ({"skip_thinking": False}, {"skip_thinking": True}),
    ({"disable_reasoning": False}, {"disable_reasoning": True}),
    ({}, {"thinking_budget": 0}),
    ({"reasoning_effort": "high"}, {"reasoning_effort": "no_think"}),
)


class Samples:
    """Finds what a template needs done to a history, by trying it. `rules` has the result."""

    def __init__(self, render: Render) -> None:
        self._render = render
        self.rules = HistoryRules()
        tools = {"tools": [tool.definition() for tool in TOOLS]}
        self.writes_tools = "sample_description" in self._try([ASKED], tools)
        self._with_tools = tools if self.writes_tools else {}
        self.thinking_switch = self._find_thinking_switch()
        self.prompt = self._try([ASKED], self.thinking_switch[True])
        """For the question alone, with the template's own instructions."""
        self.prompt_with_tools = self._try([ASKED], self.thinking_switch[True] | self._with_tools)
        self._find_role_rules()
        self.writes_calls = self._find_call_rules()
        self._find_result_rules()
        self._find_repairs()

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        """It is empty if the template refuses them."""
        return self._try(self.rules.apply(messages), variables)

    def after_question(self, *turns: Message, **variables: Any) -> str:
        """What follows the user's question. It is empty if the template refuses the turns."""
        uses_tools = any("tool_calls" in turn for turn in turns)
        variables |= self.thinking_switch[True] | (self._with_tools if uses_tools else {})
        return self.render([ASKED, *turns], **variables).partition(QUESTION)[2]

    def last_turn(self, turn: Message) -> str:
        return self.after_question(turn, add_generation_prompt=False)

    def _find_thinking_switch(self) -> dict[bool, dict[str, Any]]:
        for on, off in _THINKING_SWITCHES:
            thinking, quiet = self._try([ASKED], on), self._try([ASKED], off)
            # A template that only prints its reasoning effort has no way to turn thinking off.
            is_printed = "reasoning_effort" in off and quiet.replace("no_think", "high") == thinking
            if thinking and quiet and thinking != quiet and not is_printed:
                return {True: on, False: off}
        return {True: {}, False: {}}

    def _find_role_rules(self) -> None:
        self._adopt([ASKED, ANSWERED, ASKED_AGAIN], {}, {"needs_reasoning": True})
        more, late = say("system", "sample_more"), say("system", "sample_late")
        if not self._adopt([SYSTEM, ASKED], {}):
            self.rules = replace(self.rules, system="never")
        elif not self._adopt([SYSTEM, more, ASKED, ANSWERED, late, ASKED_AGAIN], {}):
            is_kept = self._holds([SYSTEM, ASKED, ANSWERED], self.rules)
            self.rules = replace(self.rules, system="first" if is_kept else "with the user's")
        in_a_row = [ASKED, ASKED_AGAIN, ANSWERED, say("assistant", "sample_more"), _ASKED_LAST]
        self._adopt(in_a_row, {}, {"alternating_roles": True})

    def _find_call_rules(self) -> bool:
        """False if no rule makes it write a call."""
        one = [ASKED, calling({"key_a": "sample_value"})]
        ids = ({"call_ids": "nine characters"}, {"call_ids": "name and index"})
        changes: Sequence[Mapping[str, Any]] = {}, *ids, {"arguments_as_text": True}
        if not self._adopt([*one, result()], *changes):
            if not self._adopt(one, *changes):
                return False
            self.rules = replace(self.rules, results_as_text=True)
        two = calling({"key_a": "sample_value"}, {"key_a": "sample_last"})
        if not self._holds([ASKED, two, result(0), result(1)], self.rules):
            self.rules = replace(self.rules, one_call_per_turn=True)
        with_text = [ASKED, calling({}, text="sample_text"), result(), ANSWERED, _ASKED_LAST]
        places = ({"text_beside_calls": place} for place in ("own turn", "in result"))
        self._adopt(with_text, {}, *places)
        return True

    def _find_result_rules(self) -> None:
        turn = calling({}) if self.writes_calls else ANSWERED
        if not self.writes_calls:
            self._adopt([ASKED, turn, result()], {}, {"results_as_text": True})
        self._adopt([ASKED, turn, result(), ASKED_AGAIN], {}, {"user_after_result": False})

    def _find_repairs(self) -> None:
        untidy: list[tuple[Repair, list[Message]]] = [
            (repairs.with_orphans_as_text, [ASKED, ANSWERED, result(), ASKED_AGAIN]),
            (repairs.without_empty_turns, [ASKED, say("assistant", ""), ASKED_AGAIN]),
            (repairs.with_user_first, [ANSWERED, ASKED_AGAIN]),
        ]
        if self.writes_calls:
            untidy.append((repairs.with_every_call_answered, [ASKED, calling({}), ASKED_AGAIN]))
            untidy.append((repairs.with_any_user, [calling(ARGUMENTS), result()]))
        for repair, messages in untidy:
            self._adopt(messages, {}, {"repairs": (*self.rules.repairs, repair)})

    def _adopt(self, messages: Sequence[Message], *changes: Mapping[str, Any]) -> bool:
        """Take the first of these changes with which the whole conversation reaches the prompt."""
        for change in changes:
            if self._holds(messages, rules := replace(self.rules, **change)):
                self.rules = rules
                return True
        return False

    def _holds(self, messages: Sequence[Message], rules: HistoryRules) -> bool:
        """Whether every text comes in order. A checkpoint may have a second template for tools."""
        rewritten = rules.apply(messages)
        shown = [
            [m["content"], [c["function"] for c in m.get("tool_calls", ())]] for m in rewritten
        ]
        in_order = ".*".join(re.findall(r"sample_\w+", json.dumps(shown)))
        uses_tools = any("tool_calls" in m or m["role"] == "tool" for m in messages)
        cases = [self._with_tools] if uses_tools else [{}, self._with_tools]
        return all(re.search(in_order, self._try(rewritten, case), re.DOTALL) for case in cases)

    def _try(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        with suppress(InvalidRequestError):
            return self._render(messages, variables)
        return ""
