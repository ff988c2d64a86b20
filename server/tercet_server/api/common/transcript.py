"""Builds a template's messages for an API that sends a turn as several items."""

from collections.abc import Iterable, Sequence
from typing import Any

from tercet_engine import IMAGE
from tercet_server.api.common.content import joined
from tercet_server.api.common.conversation import call_for_template
from tercet_server.api.common.rendering import Json


class Transcript:
    def __init__(self, entries: Iterable[Json] = ()) -> None:
        self.entries = list(entries)
        """Each is a part of a message. They are JSON, so that they can be stored."""

    def say(self, role: str, text: str, *, same_turn: bool) -> None:
        self.entries.append({"role": role, "content": text, "begins_turn": not same_turn})

    def think(self, text: str) -> None:
        if text := text.replace(IMAGE, ""):
            self.entries.append({"role": "assistant", "reasoning": text})

    def call(self, call_id: str | None, name: str, arguments: Any) -> None:
        call = call_for_template(call_id, name, arguments)
        self.entries.append({"role": "assistant", "call": call})

    def result(self, call_id: str | None, text: str) -> None:
        self.entries.append({"role": "tool", "content": text, "id": call_id, "begins_turn": True})

    def messages(self) -> list[Json]:
        turns: list[list[Json]] = []
        for entry in self.entries:
            if entry.get("begins_turn") or not turns or turns[-1][0]["role"] != entry["role"]:
                turns.append([])
            if entry.get("continues") and turns[-1]:  # the rest of a prefix, even within a word
                text = turns[-1][-1].get("content", "") + entry["content"]
                turns[-1][-1] = {**turns[-1][-1], "content": text}
            else:
                turns[-1].append(entry)
        return [*map(_message, turns)]


def _message(turn: Sequence[Json]) -> Json:
    role = turn[0]["role"]
    message = {"role": role, "content": joined([entry.get("content", "") for entry in turn])}
    if role == "tool":
        message["tool_call_id"] = turn[0]["id"]
    elif role == "assistant":
        if reasoning := [entry["reasoning"] for entry in turn if "reasoning" in entry]:
            message["reasoning_content"] = joined(reasoning)
        if calls := [entry["call"] for entry in turn if "call" in entry]:
            message["tool_calls"] = calls
    return message
