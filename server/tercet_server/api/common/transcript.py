"""The history of an API that sends a turn as several items, and its reasoning as a signature."""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import Any

from tercet_engine import IMAGE
from tercet_server.api.common.content import joined
from tercet_server.api.common.conversation import call_for_template
from tercet_server.api.common.rendering import Json

_CHECKSUM_BYTES = 9


class Transcript:
    """Builds a template's messages."""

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


def signature_of(reasoning: str) -> str:
    """Carries reasoning to the next turn inside the opaque string that a client sends back.

    That is Anthropic's `signature` and OpenAI's `encrypted_content`. It needs no state or secret on
    the server, so any replica can read it, also after a restart. It is encoded, not encrypted. Nor
    is it compressed, so it never holds more text than its own length.
    """
    data = reasoning.encode(errors="replace")
    return b64encode(_checksum(data) + data).decode()


def reasoning_in(signature: str) -> str:
    """Empty if it is damaged or another server's, which must not end a conversation."""
    try:
        decoded = b64decode(signature)
    except ValueError:
        return ""
    checksum, data = decoded[:_CHECKSUM_BYTES], decoded[_CHECKSUM_BYTES:]
    return data.decode(errors="replace") if checksum == _checksum(data) else ""


def _checksum(data: bytes) -> bytes:
    return blake2b(data, digest_size=_CHECKSUM_BYTES).digest()
