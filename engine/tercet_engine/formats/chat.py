"""The kinds of prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tercet_engine.formats.tools import Tools
from tercet_engine.types.options import SpecialTokens

IMAGE = "\ufdd1"
"""Marks an image's place in a message's content. Unicode keeps this code point out of real text."""

Message: TypeAlias = Mapping[str, Any]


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
    optional_images: int = 0
    """How many of the first images may give way to a short note, if the model cannot take them."""
    special_tokens: SpecialTokens | None = None
    """None leaves it to the engine's option."""

    @property
    def fewest_characters(self) -> int:
        """A lower bound on its prompt, without rendering it. A template may cut the other roles."""
        kept = (
            m for m in self.messages if isinstance(m, dict) and m.get("role") in ("user", "tool")
        )
        return sum(len(m["content"].strip()) for m in kept if isinstance(m.get("content"), str))

    @property
    def continued_text(self) -> str:
        """The start of the reply, if `continue_final_message` has the model continue it."""
        continued = self.messages and self.template_kwargs.get("continue_final_message")
        return str(self.messages[-1].get("content") or "") if continued else ""


@dataclass(frozen=True, slots=True)
class Infill:
    """A prompt whose reply is the text between these two, for a model trained to fill it in."""

    prefix: str
    suffix: str


Prompt: TypeAlias = str | Sequence[int] | Chat | Infill
AnyPrompt: TypeAlias = Prompt | Sequence[Message]


def as_prompt(prompt: Any) -> Any:
    """A list of messages is a chat."""
    is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
    return Chat(prompt) if is_chat else prompt
