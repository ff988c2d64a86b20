"""Rewrites a conversation with tools into one that the model's template can take."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from hashlib import blake2b
from typing import Any

from tercet_engine.chat import Message
from tercet_engine.markup.formats import DESCRIBED, CallFormat
from tercet_engine.tools import Tool

_INSTRUCTIONS = """\
You can call functions to get what you need for the user's question.

You have access to the following tools:
<tools>{tools}</tools>

To call functions, your output MUST have exactly this format, with no other text:
{example}
Once a function's result has come, or if no function is needed, answer in plain text."""
# Not in tags: small models take any second tag for the one that they should write.
_RESULT = "The function {name} returned: {content}"
# Without this, they make the same call again for ever.
_GO_ON = (
    "\n\nDo not repeat that call. "
    "Tell me the answer in plain text, unless you need a different call first."
)
# With nothing to call, a model that has seen the markup would only copy it.
_IN_WORDS = replace(DESCRIBED, first="I called ", middle=" with ", between=", and ", last=".")


def for_template(messages: Sequence[Message], calls: CallFormat | None) -> list[Message]:
    """For a template that knows tools."""
    messages = _tidy(messages)
    if calls and calls.nine_character_ids:
        messages = [_with_short_ids(message) for message in messages]
    return _one_call_a_turn(messages) if calls and calls.between is None else list(messages)


def described(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """For a template that does not: tools, calls and results all become text."""
    result: list[Message] = []
    role_before, go_on = None, _GO_ON if tools else "\n\nNow tell me the answer."
    for message in _tidy(messages):
        content = message.get("content") or ""
        if message.get("role") == "tool":
            content = _RESULT.format(name=message.get("name", "call"), content=content)
            if role_before == "tool":
                content = f"{result.pop()['content'].removesuffix(go_on)}\n{content}"
            result.append({"role": "user", "content": content + go_on})
        elif functions := [call["function"] for call in message.get("tool_calls", ())]:
            calls = [(function["name"], function["arguments"]) for function in functions]
            written = (DESCRIBED if tools else _IN_WORDS).write(calls)
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            result.append({**rest, "content": f"{content}\n{written}".lstrip("\n")})
        else:
            result.append(message)
        role_before = message.get("role")
    if not tools:
        return result
    text = _INSTRUCTIONS.format(
        tools=json.dumps([tool.definition() for tool in tools], ensure_ascii=False),
        example=DESCRIBED.write([("tool_name", {"argument": "value"})]),
    )
    if result and result[0].get("role") == "system":
        text = f"{result.pop(0).get('content', '')}\n\n{text}"
    return [{"role": "system", "content": text}, *result]


def _tidy(messages: Sequence[Message]) -> list[Message]:
    """Templates want arguments as an object, and some want a result to name its tool."""
    result: list[Message] = []
    names: dict[Any, str] = {}
    for message in messages:
        if calls := [_with_object(call) for call in message.get("tool_calls") or ()]:
            names |= {call.get("id"): call["function"]["name"] for call in calls}
            message = {**message, "content": message.get("content") or "", "tool_calls": calls}
        elif "tool_calls" in message:
            message = {key: value for key, value in message.items() if key != "tool_calls"}
        elif message.get("role") == "tool" and (name := names.get(message.get("tool_call_id"))):
            message = {"name": name, **message}
        result.append(message)
    return result


def _with_object(call: Message) -> Message:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments.strip() or "{}", strict=False)
    if not isinstance(arguments, dict):  # another server may have cut the call off
        arguments = {} if arguments is None else {"arguments": arguments}
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {**call, "type": "function", "function": function}


def _with_short_ids(message: Message) -> Message:
    def short(call_id: object) -> str:
        return blake2b(repr(call_id).encode()).hexdigest()[:9]

    if message.get("role") == "tool":
        return {**message, "tool_call_id": short(message.get("tool_call_id"))}
    calls = [{**call, "id": short(call.get("id"))} for call in message.get("tool_calls", ())]
    return {**message, "tool_calls": calls} if calls else message


def _one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Each call goes just before its result, which a client may have sent in any order."""
    result: list[Message] = []
    waiting: list[Message] = []  # a turn for each call whose result has not yet come
    for message in messages:
        if message.get("role") != "tool":
            result += waiting
            calls = message.get("tool_calls", ())
            turns = [message, *[{"role": "assistant", "content": ""}] * len(calls)]
            waiting = [{**t, "tool_calls": [call]} for t, call in zip(turns, calls, strict=False)]
            result += [] if calls else [message]
            continue
        if waiting:
            ids = [turn["tool_calls"][0].get("id") for turn in waiting]
            answered = message.get("tool_call_id")
            result.append(waiting.pop(ids.index(answered) if answered in ids else 0))
        result.append(message)
    return result + waiting
