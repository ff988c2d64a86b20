"""Builds a template's messages from an API that sends a turn as several items."""

from collections.abc import Iterable
from typing import Any

from tercet_server.api.common.conversation import call_for_template, joined
from tercet_server.api.common.rendering import Json


class Transcript:
    def __init__(self, messages: Iterable[Json] = ()) -> None:
        self.messages = list(messages)

    def say(self, role: str, text: str, *, same_turn: bool) -> None:
        turn = self._turn(role, same_turn=same_turn)
        turn["content"] = joined([turn["content"], text])

    def think(self, text: str) -> None:
        if text:
            turn = self._turn("assistant")
            turn["reasoning_content"] = joined([turn.get("reasoning_content", ""), text])

    def call(self, call_id: str | None, name: str, arguments: Any) -> None:
        calls = self._turn("assistant").setdefault("tool_calls", [])
        calls.append(call_for_template(call_id, name, arguments))

    def result(self, call_id: str | None, text: str) -> None:
        self.messages.append({"role": "tool", "content": text, "tool_call_id": call_id})

    def _turn(self, role: str, *, same_turn: bool = True) -> Json:
        if not (same_turn and self.messages and self.messages[-1]["role"] == role):
            self.messages.append({"role": role, "content": ""})
        return self.messages[-1]
