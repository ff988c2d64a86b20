"""Mends what agents leave in a history when they trim it, or are interrupted."""

from collections.abc import Sequence

from tercet_engine.formats.chat import Message

_NO_RESULT = "[The call was not run.]"
_NO_QUESTION = "[The conversation begins.]"


def with_results_in_order(messages: Sequence[Message]) -> list[Message]:
    """Many templates write no ids, so only its place says which call a result answers."""
    result = list(messages)
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            run = _results_after(messages, index, also="system")
            places = {call.get("id"): place for place, call in reversed([*enumerate(calls)])}
            result[index + 1 : index + 1 + len(run)] = [
                *sorted(
                    (each for each in run if each.get("role") == "tool"),
                    key=lambda each: places.get(each.get("tool_call_id"), len(calls)),
                ),
                *(each for each in run if each.get("role") == "system"),
            ]
    return result


def with_every_call_answered(messages: Sequence[Message]) -> list[Message]:
    missing: dict[int, list[Message]] = {}  # by the index of the message that they go before
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            run = _results_after(messages, index)
            answered = {each.get("tool_call_id") for each in run}
            missing[index + 1 + len(run)] = [
                {
                    "role": "tool",
                    "content": _NO_RESULT,
                    "tool_call_id": call.get("id"),
                    "name": call["function"]["name"],
                }
                for call in calls
                if call.get("id") not in answered and len(run) < len(calls)
            ]
    return [each for i, message in enumerate(messages) for each in (*missing.get(i, ()), message)]


def with_orphans_as_text(messages: Sequence[Message]) -> list[Message]:
    """A result whose call is gone becomes a user's message."""
    result, follows_calls = list[Message](), False
    for message in messages:
        if message.get("role") != "tool":
            follows_calls = "tool_calls" in message
        elif not follows_calls:
            content = message.get("content") or ""
            message = {"role": "user", "content": f"A tool returned: {content}"}
        result.append(message)
    return result


def with_user_first(messages: Sequence[Message]) -> list[Message]:
    first = next((i for i, m in enumerate(messages) if m.get("role") != "system"), None)
    if first is None or messages[first].get("role") == "user":
        return list(messages)
    return [*messages[:first], {"role": "user", "content": _NO_QUESTION}, *messages[first:]]


def with_any_user(messages: Sequence[Message]) -> list[Message]:
    has_user = any(message.get("role") == "user" for message in messages)
    return list(messages) if has_user else with_user_first(messages)


def without_empty_turns(messages: Sequence[Message]) -> list[Message]:
    """Not the last, which a reply may continue."""
    kept = (
        m
        for m in messages[:-1]
        if m.get("role") != "assistant" or m.get("content") or "tool_calls" in m
    )
    return [*kept, *messages[-1:]]


def _results_after(
    messages: Sequence[Message], index: int, also: str = "tool"
) -> Sequence[Message]:
    later = range(index + 1, len(messages))
    end = next((i for i in later if messages[i].get("role") not in ("tool", also)), len(messages))
    return messages[index + 1 : end]
