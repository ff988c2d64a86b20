"""A model's chat template: a Jinja program, which transformers runs in a sandbox."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from tercet_engine.types.chat import IMAGE, Message
from tercet_engine.types.errors import InvalidRequestError, LoadError

# These are arguments of the renderer. The first would run a client's own template.
_RESERVED = ("chat_template", "conversations", "messages", "return_assistant_tokens_mask")


class ChatTemplate:
    def __init__(self, loaded: Any, own: str | None) -> None:
        """`loaded` is transformers' tokenizer. `own` takes the place of its templates."""
        self.source: str = own or (loaded.get_chat_template() if loaded.chat_template else "")
        self._plain = self.source
        # Some checkpoints have a second template, for chats with tools.
        self._with_tools = own or (self.source and loaded.get_chat_template(None, []))
        self._special_tokens: dict[str, Any] = loaded.special_tokens_map
        self._sees = self._takes_parts = False
        if own is not None:
            self._check()

    def __call__(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        if not self.source:
            raise InvalidRequestError(
                "this model has no chat template: send a text completion, "
                "or give the server one with --chat-template",
                "messages",
            )
        for name in filter(variables.__contains__, _RESERVED):
            problem = f"chat_template_kwargs may not set {name}"
            raise InvalidRequestError(problem, "chat_template_kwargs")
        continues = bool(variables.get("continue_final_message"))
        arguments = {"add_generation_prompt": not continues, **self._special_tokens, **variables}
        conversation = [*map(self._with_images, messages)] if self._sees else [*messages]
        template = self._with_tools if variables.get("tools") else self._plain
        return str(render_jinja_template([conversation], chat_template=template, **arguments)[0][0])

    def describe(self) -> dict[str, Any]:
        """The names of the special tokens, such as `eos_token`, and the template."""
        return {**self._special_tokens, "chat_template": self.source or None}

    def expect_images(self, markers: Sequence[str]) -> None:
        """From now on it writes `IMAGE` for an image, which no marker that is typed can be."""
        pattern = "|".join(map(re.escape, markers))
        self._sees, self._takes_parts = True, bool(re.search(pattern, self.source))
        if self._takes_parts:
            self._plain = self._with_tools = re.sub(pattern, IMAGE, self.source)

    def _with_images(self, message: Message) -> Message:
        content = message.get("content") or ""
        if not self._takes_parts:
            return {**message, "content": content.replace(IMAGE, f"{IMAGE}\n")}
        parts = [
            {"type": "image"} if text == IMAGE else {"type": "text", "text": text}
            for text in [*filter(None, re.split(f"({IMAGE})", content))] or [""]
        ]
        return {**message, "content": parts}

    def _check(self) -> None:
        try:
            self([{"role": "user", "content": "Hi"}], {})
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(
                f"the chat template has an error on line {error.lineno}: {error.message}"
            ) from error
        except Exception:
            pass  # it may need other messages or variables
