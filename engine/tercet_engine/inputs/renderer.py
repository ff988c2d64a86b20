"""Turns a chat into the text of its prompt, in the model's own format."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tercet_engine.formats.history import with_parsed_calls
from tercet_engine.formats.selection import choose_chat_format
from tercet_engine.inputs.escaping import TokenEscaper
from tercet_engine.inputs.template import ChatTemplate
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.types.chat import Chat, SpecialTokens
from tercet_engine.types.errors import InvalidRequestError, one_line


class PromptRenderer:
    """`override` and `image_markers` are as for `ChatTemplate`. The rest are the flags' values."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        override: str | None = None,
        image_markers: Sequence[str] = (),
        *,
        chat_format: str = "auto",
        special_tokens: SpecialTokens = "parse",
    ) -> None:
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
        markup = sources + self.format.calls.markup + str(self.format.reasoning)
        tags = (tag for tag in tokenizer.added_tokens if tag in markup)
        self.escape = TokenEscaper({*tokenizer.special_texts, *tags}).escape
        self._special_tokens = special_tokens

    def render(self, chat: Chat, *, constrained: bool = False) -> str:
        """For `Tokenizer.encode_escaped`. `constrained` says that the reply has a grammar."""
        if not chat.messages:
            raise InvalidRequestError("messages must hold at least one message", "messages")
        if chat.images and not self.template.takes_images:
            raise InvalidRequestError(
                "messages has an image, but this model takes none", "messages"
            )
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
        try:
            if (chat.special_tokens or self._special_tokens) == "text":
                chat = self._escaped(chat)
            prepared = self.format.prepare(
                chat, constrained=constrained, describes_tools=describes_tools
            )
        except (AttributeError, KeyError, TypeError) as error:
            raise InvalidRequestError(
                f"a message or a tool call is malformed: {one_line(error)}", "messages"
            ) from error
        return self.template.render(*prepared)

    def _escaped(self, chat: Chat) -> Chat:
        """Arguments are parsed first, as JSON can spell `<` in another way."""
        escape = self.escape
        tools = [
            replace(tool, description=escape(tool.description), parameters=escape(tool.parameters))
            for tool in chat.tools.offered
        ]
        messages = escape([*map(with_parsed_calls, chat.messages)])
        return replace(chat, messages=messages, tools=replace(chat.tools, offered=tools))
