"""From the messages of any chat API to those that a template takes, whose content is a string."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import Field

from tercet_engine import IMAGE
from tercet_server.api.common.fields import AlsoAccepts, NullsAsAbsent
from tercet_server.api.common.parsing import validated
from tercet_server.api.common.rendering import Json
from tercet_server.http.errors import invalid, unsupported

# Until the job is made, an image is its URL between two marks, so that all content is a string.
_IMAGE_URL = re.compile(f"{IMAGE}([^{IMAGE}]*){IMAGE}")
_IMAGE_TYPES = ("image_url", "input_image", "image")
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text")


def _as_parts(content: Any) -> Any:
    parts = content if isinstance(content, list) else [content]
    if not isinstance(content, str | list | dict):
        raise ValueError("Input should be a string or a list of parts")
    return [{"text": part} if isinstance(part, str) else part for part in parts]


class _ImageSource(NullsAsAbsent):
    url: str | None = None
    data: str | None = None


def _url_as_source(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


class ContentPart(NullsAsAbsent):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[_ImageSource | None, AlsoAccepts(_url_as_source)] = None
    source: Any = None  # Anthropic's, whose shape depends on the type

    def as_text(self, param: str) -> str:
        if self.type in _IMAGE_TYPES:
            return IMAGE + self._url(param).replace(IMAGE, "") + IMAGE
        if self.type not in _TEXT_TYPES:
            raise unsupported(f"content of type {self.type!r:.40}", param)
        text = required(self.refusal if self.text is None else self.text, f"{param}.text")
        return text.replace(IMAGE, "")

    def _url(self, param: str) -> str:
        source = self.image_url or validated(_ImageSource, self.source or {}, f"{param}.source")
        if source.data:
            return f"data:;base64,{source.data}"
        if not source.url:
            raise unsupported("an image with neither a URL nor data", param)
        return source.url


StringOrParts = AlsoAccepts(_as_parts)
Content = Annotated[list[ContentPart], Field(fail_fast=True), StringOrParts]


def required(value: str | None, param: str) -> str:
    if value is None:
        raise invalid(f"{param}: Field required", param)
    return value


def text_of(parts: Sequence[ContentPart], param: str) -> str:
    return joined(part.as_text(f"{param}[{index}]") for index, part in enumerate(parts))


def joined(texts: Iterable[str]) -> str:
    """Parts go on lines of their own, unless they bring their own spacing or are images."""
    result: list[str] = []
    for text in filter(None, texts):
        if result and not any(c.isspace() or c == IMAGE for c in (result[-1][-1], text[0])):
            result.append("\n")
        result.append(text)
    return "".join(result)


def call_for_template(call_id: str | None, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class Transcript:
    """For the APIs that give a turn as several items. A template wants it as one message."""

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


def without_images(messages: list[Json]) -> tuple[list[Json], list[str]]:
    """The messages with one mark for each image, and the images' URLs."""
    urls = [url for message in messages for url in _IMAGE_URL.findall(message["content"])]
    if urls:
        messages = [{**m, "content": _IMAGE_URL.sub(IMAGE, m["content"])} for m in messages]
    return messages, urls
