"""Rewrites a conversation into the form that a chat template can write without losing any of it.

Each rewrite changes a message only by what comes before it or just after, so that a conversation
that grows keeps its prefix.
"""

import json
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Literal, TypeAlias

from tercet_engine.formats.chat import Message
from tercet_engine.formats.repairs import with_results_in_order
from tercet_engine.formats.tool_calls import ToolCallFormat

Repair: TypeAlias = Callable[[Sequence[Message]], list[Message]]

# No tags here: a small model confuses any other tag with the one that it should write.
_RESULT = "The function {name} returned: {content}"
_IDS: dict[str, Callable[[str, int], str]] = {  # from a call's tool and its index
    "nine characters": lambda _, index: blake2b(b"%d" % index).hexdigest()[:9],
    "name and index": lambda name, index: f"functions.{name}:{index}",
}


@dataclass(frozen=True, kw_only=True)
class HistoryRules:
    """What a template needs. The defaults leave a conversation as it is."""

    system: Literal["anywhere", "first", "with the user's", "never"] = "anywhere"
    """Where it takes a system message. Any other goes into a user's message at the same place.

    Some write the first one only with the last message, and only if that is the user's.
    """
    alternating_roles: bool = False
    reasoning_key: str = "reasoning_content"
    needs_reasoning: bool = False
    """Whether each of the assistant's messages must have that key."""
    text_beside_calls: Literal["kept", "own turn", "in result"] = "kept"
    one_call_per_turn: bool = False
    call_ids: Literal["any", "nine characters", "name and index"] = "any"
    arguments_as_text: bool = False
    calls_as_text: ToolCallFormat | None = None
    """The format in which calls go into a message's content, if it does not write them."""
    results_as_text: bool = False
    user_after_result: bool = True
    repairs: tuple[Repair, ...] = ()

    def apply(self, messages: Sequence[Message]) -> list[Message]:
        result = _normalized(messages, self.reasoning_key)
        if any("tool_calls" in message for message in result):
            result = with_results_in_order(result)
        for repair in self.repairs:
            result = repair(result)
        if self.alternating_roles:  # first, as it may put text beside calls
            result = _joined(result, "assistant", "assistant")
        if self.system != "anywhere":
            result = _with_system_moved(result, keeps_first=self._keeps_first_system(result))
        if self.text_beside_calls == "own turn":
            result = _with_text_apart(result)
        elif self.text_beside_calls == "in result":
            result = _with_text_in_results(result)
        if self.one_call_per_turn:
            result = _one_call_per_turn(result)
        if self.call_ids != "any":
            result = _with_ids(result, _IDS[self.call_ids])
        if self.calls_as_text:
            result = [_with_calls_as_text(message, self.calls_as_text) for message in result]
        elif self.arguments_as_text:
            result = [*map(_with_arguments_as_text, result)]
        if self.results_as_text:
            result = _with_results_as_text(result)
        if not self.user_after_result:
            result = _joined(result, "tool", "user")
        if self.needs_reasoning:
            empty = {self.reasoning_key: ""}
            result = [{**empty, **m} if m.get("role") == "assistant" else m for m in result]
        if self.alternating_roles:
            result = _joined(_joined(result, "user", "user"), "assistant", "assistant")
        return result

    def _keeps_first_system(self, messages: Sequence[Message]) -> bool:
        last = next((m.get("role") for m in reversed(messages) if m.get("role") != "system"), None)
        return self.system == "first" or (self.system == "with the user's" and last == "user")


def _normalized(messages: Sequence[Message], reasoning_key: str) -> list[Message]:
    """Parse each call's arguments into a dict, and name each result's tool, as templates need."""
    result: list[Message] = []
    names: dict[Any, str] = {}
    for message in messages:
        if reasoning := message.get("reasoning_content"):
            message = {reasoning_key: reasoning, **message}
        if message.get("tool_calls"):
            message = with_parsed_calls(message)
            names |= {call.get("id"): call["function"]["name"] for call in message["tool_calls"]}
        elif "tool_calls" in message:
            message = _without(message, "tool_calls")
        elif message.get("role") == "tool" and (name := names.get(message.get("tool_call_id"))):
            message = {"name": name, **message}
        result.append(message)
    return result


def with_parsed_calls(message: Message) -> Message:
    calls = [*map(_with_parsed_arguments, message.get("tool_calls") or ())]
    parsed = {"content": message.get("content") or "", "tool_calls": calls}
    return {**message, **parsed} if calls else message


def _with_parsed_arguments(call: Message) -> Message:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments.strip() or "{}", strict=False)
    if not isinstance(arguments, dict):  # such as JSON that was truncated by a token limit
        arguments = {} if arguments is None else {"arguments": arguments}
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {**call, "type": "function", "function": function}


def _with_system_moved(messages: Sequence[Message], *, keeps_first: bool) -> list[Message]:
    """A late one is not hoisted to the front, which would change the whole prompt."""
    result: list[Message] = []
    waiting: Message | None = None  # for the next message that is not the assistant's
    for message in _joined(messages, "system", "system"):
        role, previous = message.get("role"), result[-1].get("role") if result else None
        if role == "system" and previous in ("user", "tool"):
            result[-1] = _with_content(result[-1], result[-1], message)
        elif role == "system" and (result or not keeps_first):
            waiting = {"role": "user", "content": message.get("content")}
        elif waiting and role in ("user", "tool"):
            result.append(_with_content(message, waiting, message))
            waiting = None
        else:
            result += [waiting, message] if waiting else [message]
            waiting = None
    return [*result, waiting] if waiting else result


def _with_text_apart(messages: Sequence[Message]) -> list[Message]:
    result: list[Message] = []
    for message in messages:
        if "tool_calls" in message and message["content"]:
            result.append({"role": "assistant", "content": message["content"]})
            message = {**message, "content": ""}
        result.append(message)
    return result


def _with_text_in_results(messages: Sequence[Message]) -> list[Message]:
    result = list(messages)
    for index, message in enumerate(messages[:-1]):
        if "tool_calls" in message and message["content"]:
            said = {"content": f"[Before this call, you wrote: {message['content']}]"}
            result[index] = {**message, "content": ""}
            result[index + 1] = _with_content(messages[index + 1], said, messages[index + 1])
    return result


def _one_call_per_turn(messages: Sequence[Message]) -> list[Message]:
    """Give each call its own turn, just before its result. Results may come in any order."""
    result: list[Message] = []
    waiting = OrderedDict[int, Message]()  # a turn for each call whose result has not yet come
    places = defaultdict[Any, deque[int]](deque)  # of those turns, by their calls' ids
    for message in messages:
        if message.get("role") != "tool":
            result += waiting.values()
            waiting.clear()
            places.clear()
            for place, call in enumerate(message.get("tool_calls", ())):
                turn = {"role": "assistant", "content": ""} if place else message
                waiting[place] = {**turn, "tool_calls": [call]}
                places[call.get("id")].append(place)
            result += [] if waiting else [message]
            continue
        if waiting:
            first = next(iter(waiting.values()))["tool_calls"][0]
            its = places[message.get("tool_call_id")] or places[first.get("id")]
            result.append(waiting.pop(its.popleft()))
        result.append(message)
    return [*result, *waiting.values()]


def _with_ids(messages: Sequence[Message], make: Callable[[str, int], str]) -> list[Message]:
    result, ids, count = list[Message](), dict[Any, str](), 0
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            ids[call.get("id")] = make(call["function"]["name"], count)
            calls.append({**call, "id": ids[call.get("id")]})
            count += 1
        if calls:
            message = {**message, "tool_calls": calls}
        elif message.get("role") == "tool":
            answered = ids.get(message.get("tool_call_id")) or make("unknown", count)
            message = {**message, "tool_call_id": answered}
        result.append(message)
    return result


def _with_calls_as_text(message: Message, call_format: ToolCallFormat) -> Message:
    if "tool_calls" not in message:
        return message
    functions = (call["function"] for call in message["tool_calls"])
    written = call_format.write([(each["name"], each["arguments"]) for each in functions])
    content = f"{message['content']}\n{written}".lstrip("\n")
    return {**_without(message, "tool_calls"), "content": content}


def _with_arguments_as_text(message: Message) -> Message:
    def as_text(call: Message) -> Message:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": arguments}}

    calls = [*map(as_text, message.get("tool_calls", ()))]
    return {**message, "tool_calls": calls} if calls else message


def _with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    """Each run of results becomes one message of the user's."""

    def described(result: Message) -> Message:
        name, content = result.get("name", "call"), result.get("content") or ""
        return {"role": "tool", "content": _RESULT.format(name=name, content=content)}

    each = (described(m) if m.get("role") == "tool" else m for m in messages)
    runs = _joined(each, "tool", "tool")
    return [{**m, "role": "user"} if m.get("role") == "tool" else m for m in runs]


def _joined(messages: Iterable[Message], first: str, second: str) -> list[Message]:
    """Each message of the role `second` joins one of the role `first` just before it."""
    runs: list[list[Message]] = []
    for message in messages:
        follows = runs and runs[-1][0].get("role") == first and "tool_calls" not in runs[-1][-1]
        if follows and message.get("role") == second:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_as_one(run) if len(run) > 1 else run[0] for run in runs]


def _as_one(messages: Sequence[Message]) -> Message:
    """Of a field that several have, the earliest stays."""
    fields = {key: value for message in reversed(messages) for key, value in message.items()}
    return _with_content(fields, *messages)


def _with_content(message: Message, *sources: Message) -> Message:
    return {**message, "content": "\n\n".join(filter(None, (s.get("content") for s in sources)))}


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}
