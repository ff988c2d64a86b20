"""Renders a chat through the model's chat template: Jinja, which transformers runs in a sandbox."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import jinja2

from tercet_engine.formats.chat_format import detect_chat_format
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.models import transformers_internals
from tercet_engine.types.chat import IMAGE, Chat, Message
from tercet_engine.types.errors import InvalidRequestError, LoadError, one_line

# These are arguments of transformers' function. The first would run a client's own template.
_RESERVED = ("chat_template", "conversations", "messages", "return_assistant_tokens_mask")


class PromptRenderer:
    """`override` replaces the checkpoint's templates.

    `image_markers` are what a vision model's template may write for an image. They become `IMAGE`,
    so that a marker which someone types stays text.
    """

    def __init__(
        self, tokenizer: Tokenizer, override: str | None = None, image_markers: Sequence[str] = ()
    ) -> None:
        self.source = self._template = override or tokenizer.chat_template(with_tools=False)
        self._tool_template = override or tokenizer.chat_template(with_tools=True)
        self._tokenizer = tokenizer
        self._render_jinja = transformers_internals.find("render_jinja_template")
        self._takes_images = bool(image_markers)
        markers = "|".join(map(re.escape, image_markers))
        self._takes_parts = bool(markers and re.search(markers, self.source))
        if self._takes_parts:
            self._template = self._tool_template = re.sub(markers, IMAGE, self.source)
        # Some vision models' templates read only contents that are lists of parts.
        self._needs_parts = False
        self._needs_parts = not self._renders(str) and self._renders(_as_parts)
        if override is not None:
            self._check_syntax()
        self.format = detect_chat_format(
            self._apply,
            lambda tag: tag in tokenizer.added_tokens or tag in self.source,
            None if override else tokenizer.response_template,  # it describes the original
        )

    def render(self, chat: Chat, *, constrained: bool = False) -> str:
        """The prompt, with its special tokens. `constrained` says that the reply has a grammar."""
        if not chat.messages:
            raise InvalidRequestError("messages must hold at least one message", "messages")
        if chat.images and not self._takes_images:
            raise InvalidRequestError(
                "messages has an image, but this model takes none", "messages"
            )
        try:
            chat = self.format.adapt_tools(chat, constrained=constrained)
        except (AttributeError, KeyError, TypeError) as error:
            raise InvalidRequestError(
                f"a message or a tool call is malformed: {one_line(error)}", "messages"
            ) from error
        return self._apply(chat)

    def end_of_turn(self) -> int | None:
        """The added token that the template writes after an assistant's message, if any.

        A fine-tune learns to stop with it even when its configs name another token.
        """
        tokenizer = self._tokenizer
        turns = [("user", "Hi"), ("assistant", "Marker7"), ("user", "Hi")]
        try:
            text = self._apply(Chat([{"role": role, "content": words} for role, words in turns]))
        except InvalidRequestError:
            return None
        after = tokenizer.encode(text.partition("Marker7")[2].lstrip(), add_special_tokens=False)
        first = next((token for token in after if tokenizer.token_bytes(token).strip()), None)
        return first if first in tokenizer.added_tokens.values() else None

    def _apply(self, chat: Chat) -> str:
        """System messages always reach the prompt.

        Some templates refuse or skip one that is not the first, so then they are merged. Some have
        no system role at all, so then the text goes into the first user message.
        """
        system = [m.get("content", "") for m in chat.messages if m.get("role") == "system"]
        rest = [m for m in chat.messages if m.get("role") != "system"]
        messages = chat.messages
        if system:
            joined = "\n\n".join(system)
            for attempt in chat.messages, [{"role": "system", "content": joined}, *rest]:
                with suppress(Exception):
                    text = self._run_template(attempt, chat.template_kwargs)
                    if _holds_in_order(text, system):
                        return text
            messages = _as_user_text(joined, rest)
        try:
            return self._run_template(messages, chat.template_kwargs)
        except InvalidRequestError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidRequestError(
                f"the model's chat template refused the messages: {one_line(error)}", "messages"
            ) from error

    def _run_template(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        if not self.source:
            raise InvalidRequestError(
                "this model has no chat template: send a text completion, "
                "or give the server one with --chat-template",
                "messages",
            )
        if reserved := [name for name in _RESERVED if name in variables]:
            problem = f"chat_template_kwargs may not set {reserved[0]}"
            raise InvalidRequestError(problem, "chat_template_kwargs")
        new_turn = {"add_generation_prompt": not variables.get("continue_final_message")}
        arguments = {**new_turn, **self._tokenizer.special_tokens, **variables}
        conversation = [*messages]
        if self._takes_images or self._needs_parts:
            conversation = [*map(self._with_images, messages)]
        template = self._tool_template if variables.get("tools") else self._template
        return str(self._render_jinja([conversation], chat_template=template, **arguments)[0][0])

    def _with_images(self, message: Message) -> Message:
        content = message.get("content") or ""
        if not isinstance(content, str):
            return message
        # Not always parts, as Gemma 4's template would print a system message's list as it is.
        if self._needs_parts or (self._takes_parts and IMAGE in content):
            return {**message, "content": _as_parts(content)}
        return {**message, "content": content.replace(IMAGE, f"{IMAGE}\n")}

    def _renders(self, as_content: Callable[[str], Any]) -> bool:
        """Whether the text of each message reaches the prompt, when it is given in this form."""
        texts = {"Marker1": "user", "Marker2": "assistant", "Marker3": "user"}
        messages = [{"role": role, "content": as_content(text)} for text, role in texts.items()]
        with suppress(Exception):
            return _holds_in_order(self._run_template(messages, {}), [*texts])
        return False

    def _check_syntax(self) -> None:
        try:
            self._run_template([{"role": "user", "content": "Hi"}], {})
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(
                f"the chat template has an error on line {error.lineno}: {error.message}"
            ) from error
        except Exception:
            pass  # it may need other messages or variables


def _as_parts(content: str) -> list[dict[str, str]]:
    return [
        {"type": "image"} if text == IMAGE else {"type": "text", "text": text}
        for text in [*filter(None, re.split(f"({IMAGE})", content))] or [""]
    ]


def _holds_in_order(text: str, contents: Sequence[str]) -> bool:
    at = 0
    return all((at := text.find(content.strip(), at)) >= 0 for content in contents)


def _as_user_text(system: str, rest: Sequence[Message]) -> list[Message]:
    if rest and rest[0].get("role") == "user":
        return [{**rest[0], "content": f"{system}\n\n{rest[0].get('content', '')}"}, *rest[1:]]
    return [{"role": "user", "content": system}, *rest]
