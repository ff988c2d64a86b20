"""Rewrites a conversation's tool calls and results into the form that a chat template expects."""

import json
from collections.abc import Sequence
from contextlib import suppress
from hashlib import blake2b
from typing import Any

from tercet_engine.formats.tool_calls import ToolCallFormat
from tercet_engine.types.chat import Message


def for_template(messages: Sequence[Message], calls: ToolCallFormat | None) -> list[Message]:
    messages = normalize_tool_messages(messages)
    if calls and calls.mistral_rules:
        messages = [_with_short_ids(message) for message in _merge_user_into_result(messages)]
    return _one_call_per_turn(messages) if calls and calls.between is None else list(messages)


def normalize_tool_messages(messages: Sequence[Message]) -> list[Message]:
    """Parse each call's arguments into a dict, and name each result's tool, as templates need."""
    result: list[Message] = []
    names: dict[Any, str] = {}
    for message in messages:
        if calls := [_with_parsed_arguments(call) for call in message.get("tool_calls") or ()]:
            names |= {call.get("id"): call["function"]["name"] for call in calls}
            message = {**message, "content": message.get("content") or "", "tool_calls": calls}
        elif "tool_calls" in message:
            message = {key: value for key, value in message.items() if key != "tool_calls"}
        elif message.get("role") == "tool" and (name := names.get(message.get("tool_call_id"))):
            message = {"name": name, **message}
        result.append(message)
    return result


def _with_parsed_arguments(call: Message) -> Message:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments.strip() or "{}", strict=False)
    if not isinstance(arguments, dict):  # such as JSON that was truncated by a token limit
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


def _merge_user_into_result(messages: Sequence[Message]) -> list[Message]:
    result: list[Message] = []
    for message in messages:
        if message.get("role") == "user" and result and result[-1].get("role") == "tool":
            content = f"{result[-1]['content']}\n\n{message['content']}"
            result[-1] = {**result[-1], "content": content}
        else:
            result.append(message)
    return result


def _one_call_per_turn(messages: Sequence[Message]) -> list[Message]:
    """Give each call its own turn, just before its result. Results may come in any order."""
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
