"""Turns a chat into the text of its prompt, in the model's own format."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tercet_engine.formats.chat import Chat, Message
from tercet_engine.formats.selection import choose_chat_format
from tercet_engine.inputs.escaping import ChatEscaper, TokenEscaper
from tercet_engine.inputs.template import ChatTemplate
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.types.errors import InvalidRequestError, one_line
from tercet_engine.types.options import SpecialTokens


class PromptRenderer:
    """`override` and `image_markers` are as for `ChatTemplate`.

    `first_messages` are the model's own, which begin each chat. The rest are the flags' values.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        override: str | None = None,
        image_markers: Sequence[str] = (),
        *,
        chat_format: str = "auto",
        special_tokens: SpecialTokens = "auto",
        first_messages: Sequence[Message] = (),
        template_kwargs: Mapping[str, Any] = {},
    ) -> None:
        self._first_messages, self._template_kwargs = first_messages, template_kwargs
        self.template = template = ChatTemplate(tokenizer, override, image_markers)
        sources = template.source + template.tool_source
        self.format = choose_chat_format(
            template.render,
            sources,
            tokenizer.added_tokens,
            None if override else tokenizer.response_template,  # it describes the original
            chat_format,
        )
        # Tags such as `<tool_response>` are often added tokens that are not marked as special.
        delimiters, special = self.format.delimiters, tokenizer.special_texts
        markup = sources + self.format.calls.markup + str(self.format.reasoning)
        used = (tag for tag in tokenizer.added_tokens if tag in markup or tag in delimiters.turns)
        tags = [tag for tag in used if not tag.strip().isalnum()]  # some have added whole words
        self.escape = TokenEscaper({*special, *tags}).escape
        self._escaper = ChatEscaper(delimiters, special, tags)
        self._special_tokens = special_tokens

    def with_defaults(self, chat: Chat) -> Chat:
        """If a chat says whether to think, in any words, that replaces all the defaults' words."""
        if not (defaults := self._template_kwargs):
            return chat
        switches = {"enable_thinking", *self.format.thinking_switch[True]}
        if not switches.isdisjoint(chat.template_kwargs):
            defaults = {name: value for name, value in defaults.items() if name not in switches}
        return replace(chat, template_kwargs={**defaults, **chat.template_kwargs})

    def render(self, chat: Chat, *, constrained: bool = False) -> str:
        """For `Tokenizer.encode_escaped`. `constrained` says that the reply has a grammar."""
        if not chat.messages:
            raise InvalidRequestError("messages must hold at least one message", "messages")
        if chat.images and not self.template.takes_images:
            raise InvalidRequestError(
                "messages has an image, but this model takes none", "messages"
            )
        if self._first_messages:
            chat = replace(chat, messages=_joined(self._first_messages, chat.messages))
        try:
            return self._render(chat, constrained=constrained, describes_tools=False)
        except InvalidRequestError:
            # Some templates fail on their own tags in a message, or on a schema that is valid.
            with suppress(InvalidRequestError):
                as_text = replace(chat, special_tokens="text")
                return self._render(as_text, constrained=constrained, describes_tools=False)
            if not chat.tools.offered:
                raise
        return self._render(chat, constrained=constrained, describes_tools=True)

    def _render(self, chat: Chat, *, constrained: bool, describes_tools: bool) -> str:
        def render(chat: Chat) -> str:
            return self.template.render(
                *self.format.prepare(chat, constrained=constrained, describes_tools=describes_tools)
            )

        try:
            if (mode := chat.special_tokens or self._special_tokens) == "parse":
                return render(chat)
            return self._escaper.render(chat, render, keeps_own_tags=mode == "auto")
        except (AttributeError, KeyError, TypeError, RecursionError) as error:
            raise InvalidRequestError(
                f"a message or a tool call is malformed: {one_line(error)}", "messages"
            ) from error


def _joined(first: Sequence[Message], messages: Sequence[Message]) -> list[Message]:
    """A chat's own system prompt replaces the model's."""
    if isinstance(messages[0], Mapping) and messages[0].get("role") in ("system", "developer"):
        return [messages[0], *(each for each in first if each["role"] != "system"), *messages[1:]]
    return [*first, *messages]
