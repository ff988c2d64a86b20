"""Renders a conversation through the model's chat template."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tercet_engine.types.errors import InvalidRequestError, one_line
from tercet_engine.types.tools import Tools

IMAGE = "\ufdd1"
"""Where a message's content has an image. Unicode keeps this code point out of real text."""

Message: TypeAlias = Mapping[str, Any]
Template: TypeAlias = Callable[[Sequence[Message], Mapping[str, Any]], str]


@dataclass(frozen=True, slots=True)
class Chat:
    """A prompt that is a conversation. The reply is the assistant's next turn."""

    messages: Sequence[Message]
    """Each has a `role`, and a string as its `content`.

    As in OpenAI's API, an assistant's may have `tool_calls` and `reasoning_content`, and one with
    the role `tool` has a `tool_call_id`.
    """
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """More variables for the template, such as `enable_thinking`."""
    tools: Tools = field(default_factory=Tools)
    images: Sequence[bytes] = field(default=(), repr=False)
    """The contents of an image file for each `IMAGE` in the messages, in order."""

    @property
    def continued_text(self) -> str:
        """The start of the reply, if the last message is one that the model is to go on with."""
        continued = self.messages and self.template_kwargs.get("continue_final_message")
        return str(self.messages[-1].get("content") or "") if continued else ""


def render(chat: Chat, template: Template) -> str:
    """The prompt's text. System text always reaches it, whatever the template makes of that role.

    Some templates refuse or skip a system message that is not the first, and some any at all.
    """
    if not chat.messages:
        raise InvalidRequestError("messages must hold at least one message", "messages")
    system = [m.get("content", "") for m in chat.messages if m.get("role") == "system"]
    rest = [m for m in chat.messages if m.get("role") != "system"]
    messages = chat.messages
    if system:
        joined = "\n\n".join(system)
        for attempt in chat.messages, [{"role": "system", "content": joined}, *rest]:
            with suppress(Exception):
                text = template(attempt, chat.template_kwargs)
                if _holds_in_order(text, system):
                    return text
        messages = _as_user_text(joined, rest)
    try:
        return template(messages, chat.template_kwargs)
    except InvalidRequestError:
        raise
    except Exception as error:  # a template is a program, and can raise anything
        raise InvalidRequestError(
            f"the model's chat template refused the messages: {one_line(error)}", "messages"
        ) from error


def _holds_in_order(text: str, contents: Sequence[str]) -> bool:
    at = 0
    return all((at := text.find(content.strip(), at)) >= 0 for content in contents)


def _as_user_text(system: str, rest: Sequence[Message]) -> list[Message]:
    if rest and rest[0].get("role") == "user":
        return [{**rest[0], "content": f"{system}\n\n{rest[0].get('content', '')}"}, *rest[1:]]
    return [{"role": "user", "content": system}, *rest]
