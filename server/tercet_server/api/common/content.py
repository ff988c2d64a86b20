"""A message's content, from the parts that the APIs send to one string.

Agents send their whole history again and again, so refusing an old part would end a conversation
for good. What the model cannot take becomes a note, unless a user has only just attached it.
"""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from tercet_engine import IMAGE
from tercet_server.api.common.fields import AlsoAccepts, Many, NullsAsAbsent, string_as, validated
from tercet_server.api.common.rendering import Json
from tercet_server.http.errors import ApiError, invalid, unsupported

# While a request is parsed, an image is its URL between two marks, so that content is a string.
_IMAGE_URL = re.compile(f"{IMAGE}([^{IMAGE}]*){IMAGE}")
_IMAGE_TYPES = ("image_url", "input_image", "image")
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text")
# It differs in every request, so it would keep all that follows it out of the prefix cache.
_BILLING_LINE = re.compile(r"^[ \t]*x-anthropic-billing-header:.*\n*", re.IGNORECASE | re.MULTILINE)


def _as_parts(content: Any) -> Any:
    parts = content if isinstance(content, list) else [content]
    if not isinstance(content, str | list | dict):
        raise ValueError("Input should be a string or a list of parts")
    return [{"text": part} if isinstance(part, str) else part for part in parts]


class _ImageSource(NullsAsAbsent):
    url: str | None = None
    data: str | None = None


class ContentPart(NullsAsAbsent):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[_ImageSource | None, string_as(lambda url: {"url": url})] = None
    # The shapes of these depend on the type.
    source: Any = None
    content: Any = None
    title: Any = None
    context: Any = None
    tool_name: Any = None

    @property
    def is_image(self) -> bool:
        return self.type in _IMAGE_TYPES

    def as_text(self, param: str, *, is_new: bool = False) -> str:
        """`is_new` says that it is in a user's message which has not been answered."""
        if self.type in _TEXT_TYPES:
            text = self.refusal if self.text is None else self.text
            is_empty = text is None and not is_new and "type" in self.model_fields_set
            return "" if is_empty else required(text, f"{param}.text").replace(IMAGE, "")
        if self.is_image and (url := self._url(param)):
            return IMAGE + url.replace(IMAGE, "") + IMAGE
        if (document := self._document()) is not None:
            return joined(map(result_text, [self.title, self.context, document]))
        if self.type == "tool_reference":
            return f"Now among your tools: {result_text(self.tool_name)}"
        if not is_new:
            return note(self.type)
        if self.is_image:
            raise unsupported("an image with neither a URL nor data", param)
        raise unsupported(f"content of type {self.type!r:.40}", param)

    def _url(self, param: str) -> str | None:
        source = self.image_url or validated(_ImageSource, self.source or {}, f"{param}.source")
        return f"data:;base64,{source.data}" if source.data else source.url

    def _document(self) -> Any:
        """The content of one of Anthropic's documents, if it is text."""
        source = self.source if isinstance(self.source, dict) else {}
        if self.type == "document" and source.get("type") in ("text", "content"):
            return source.get("data", source.get("content"))
        return self.content if self.type in ("search_result", "mcp_tool_result") else None


StringOrParts = AlsoAccepts(_as_parts)
Content = Annotated[Many[ContentPart], StringOrParts]


class _Result(NullsAsAbsent):
    content: Content = []


def required(value: str | None, param: str) -> str:
    if value is None:
        raise invalid(f"{param}: Field required", param)
    return value


def note(kind: str) -> str:
    return f"[Left out here, as the model cannot take it: {kind.replace(IMAGE, ''):.40}]"


def text_of(parts: Sequence[ContentPart], param: str, *, is_new: bool = False) -> str:
    return joined(part.as_text(f"{param}[{i}]", is_new=is_new) for i, part in enumerate(parts))


def result_text(content: Any) -> str:
    """A tool may return any JSON. What is not text or parts is shown as it is."""
    if isinstance(content, str):
        return content.replace(IMAGE, "")
    try:
        return text_of(validated(_Result, {"content": content}).content, "content")
    except ApiError:
        return json.dumps(content, ensure_ascii=False).replace(IMAGE, "")


def joined(texts: Iterable[str]) -> str:
    """Parts go on lines of their own, unless they bring their own spacing or are images."""
    result: list[str] = []
    for text in filter(None, texts):
        if result and not any(c.isspace() or c == IMAGE for c in (result[-1][-1], text[0])):
            result.append("\n")
        result.append(text)
    return "".join(result)


def newest_user_message(roles: Sequence[str | None]) -> int | None:
    """Its index, unless a tool's result has come since."""
    for index in reversed(range(len(roles))):
        is_start_of_reply = roles[index] == "assistant" and index == len(roles) - 1
        if roles[index] not in ("system", "developer") and not is_start_of_reply:
            return index if roles[index] == "user" else None
    return None


def without_billing_lines(messages: Iterable[Json]) -> list[Json]:
    result = []
    for message in messages:
        if message["role"] != "system" or not _BILLING_LINE.search(message["content"]):
            result.append(message)
        elif rest := _BILLING_LINE.sub("", message["content"]):
            result.append({**message, "content": rest})
    return result


def without_images(messages: list[Json]) -> tuple[list[Json], list[str]]:
    """The messages with one mark for each image, and the images' URLs."""
    urls = [url for message in messages for url in _IMAGE_URL.findall(message["content"])]
    if urls:
        messages = [{**m, "content": _IMAGE_URL.sub(IMAGE, m["content"])} for m in messages]
    return messages, urls


def texts_and_urls(content: str) -> list[str]:
    """They alternate, and the first is a text."""
    return _IMAGE_URL.split(content)


def without_reasoning(messages: Sequence[Json], before: int) -> list[Json]:
    """The messages, of which those before this index have lost their reasoning."""
    cleared = [{k: v for k, v in m.items() if k != "reasoning_content"} for m in messages[:before]]
    return [*cleared, *messages[before:]]
