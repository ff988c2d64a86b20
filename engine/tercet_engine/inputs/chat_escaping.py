"""Escapes each part of a chat, by who wrote it, so that only the template opens and ends turns."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from tercet_engine.formats.chat import Chat, Message
from tercet_engine.formats.delimiters import Delimiters
from tercet_engine.formats.history import with_parsed_calls
from tercet_engine.formats.tools import Tool
from tercet_engine.inputs.escaping import BREAK, TokenEscaper, map_strings
from tercet_engine.types.errors import InvalidRequestError

_Change: TypeAlias = Callable[[Any], Any]

_OWN_WORDS = ("content", "reasoning_content")  # the rest of a message is names, ids and arguments


class ChatEscaper:
    """`special` are the special tokens, and `added` the other tokens that the template uses."""

    def __init__(
        self, delimiters: Delimiters, special: Collection[str], added: Collection[str]
    ) -> None:
        tokens = {*special, *added}
        control = {*special, *delimiters.turns.intersection(added)}
        plain, labels = delimiters.plain_turns, delimiters.labels
        self._all = TokenEscaper(tokens, plain, labels)
        self._result = TokenEscaper(tokens, plain | (delimiters.result_ends - tokens), labels)
        self._system = TokenEscaper(control - delimiters.of_system, plain, labels)
        self._assistant = TokenEscaper(control - delimiters.of_assistant, plain, labels)
        self._signs = {tag[0] for tag in (*control, *plain) if tag[0] in "<["} | {"|"}

    def render(self, chat: Chat, render: Callable[[Chat], str], *, keeps_own_tags: bool) -> str:
        """With `keeps_own_tags`, system and assistant messages may use tags such as `<think>`."""
        change = partial(self._escape_message, keeps_own_tags=keeps_own_tags)
        escaped = _changed(chat, change, self._all.escape)
        text = render(escaped)
        # A template can put a tag together: it joins texts, cuts words out of them, and writes a
        # key between `<` and `>`. Then it writes fewer tags if every sign in the chat is split off.
        split = partial(map_strings, self._split_signs)
        if (apart := _changed(escaped, split, split)) != escaped:
            with suppress(InvalidRequestError):
                if self._system.count(safe := render(apart)) < self._system.count(text):
                    text = re.sub(rf"{BREAK}+(?=\s)", "", safe)
        return self._all.restore(text)

    def _escape_message(self, message: Message, *, keeps_own_tags: bool) -> Message:
        role = message.get("role")
        rest = words = self._result if role == "tool" else self._all
        if keeps_own_tags and role in ("system", "assistant"):
            words = self._system if role == "system" else self._assistant
        return {k: (words if k in _OWN_WORDS else rest).escape(v) for k, v in message.items()}

    def _split_signs(self, text: str) -> str:
        for sign in self._signs:
            text = text.replace(sign, sign + BREAK)
        return text


def _changed(chat: Chat, change_message: _Change, change: _Change) -> Chat:
    """Arguments are parsed first, as JSON can spell `<` in another way."""

    def changed_tool(tool: Tool) -> Tool:
        description, parameters = change(tool.description), change(tool.parameters)
        is_same = (description, parameters) == (tool.description, tool.parameters)
        return tool if is_same else replace(tool, description=description, parameters=parameters)

    return replace(
        chat,
        messages=[change_message(with_parsed_calls(message)) for message in chat.messages],
        template_kwargs=change(chat.template_kwargs),
        tools=replace(chat.tools, offered=[*map(changed_tool, chat.tools.offered)]),
    )
