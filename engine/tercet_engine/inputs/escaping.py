"""Keeps a client's text from becoming a chat template's markup.

A token's text gets a mark that splits it: `Tokenizer.encode_escaped` tokenizes each side by itself,
so the text is unchanged. A tag that is plain text can only be told apart by changing it, and gets a
backslash.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, TypeAlias

from tercet_engine.formats.chat import Chat, Message
from tercet_engine.formats.delimiters import Delimiters
from tercet_engine.formats.history import with_parsed_calls
from tercet_engine.formats.tools import Tool
from tercet_engine.types.errors import InvalidRequestError

_Change: TypeAlias = Callable[[Any], Any]

BREAK = "\ufdd2"
"""Unicode keeps this code point out of real text."""
_SPELLED = ascii(BREAK).strip("'")
_OWN_WORDS = ("content", "reasoning_content")  # the rest of a message is names, ids and arguments


class TokenEscaper:
    """`plain_tags` are not tokens. `labels` are patterns, for markup that is not even a tag."""

    def __init__(
        self, tokens: Iterable[str], plain_tags: Collection[str] = (), labels: Collection[str] = ()
    ) -> None:
        # The mark goes after the leading signs, where most tokenizers would split the text anyway.
        halves = [_halves(token) for token in tokens if len(token.strip()) > 1]
        self._tokens = re.compile(_heads(halves))
        self._spelled_marks = re.compile(_heads(halves, then=re.escape(_SPELLED)))
        plain = [_heads((tag[0], tag[1:]) for tag in plain_tags)] if plain_tags else []
        plain += (f"(?={label})" for label in labels)
        self._plain = re.compile("|".join(plain), re.MULTILINE) if plain else None

    def escape(self, value: Any) -> Any:
        """Every string in a JSON value."""
        return _map_strings(self._escape_text, value)

    def count(self, text: str) -> int:
        """How many of the tokens and plain tags it spells."""
        return sum(len(each.findall(text)) for each in (self._tokens, self._plain) if each)

    def restore(self, rendered: str) -> str:
        """A template that prints a dict, or JSON in ASCII, spells the marks out."""
        if _SPELLED not in rendered:
            return rendered
        return self._spelled_marks.sub(lambda found: found[0].replace(_SPELLED, BREAK), rendered)

    def _escape_text(self, text: str) -> str:
        text = text.replace(BREAK, "")  # or a client's own would hide a plain tag
        if self._plain:
            text = self._plain.sub(r"\g<0>\\", text)
        return self._tokens.sub(rf"\g<0>{BREAK}", text)


class ChatEscaper:
    """Escapes each part of a chat by who wrote it, so that only the template opens and ends turns.

    `special` are the special tokens, and `added` the other tokens that the template uses.
    """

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
        split = partial(_map_strings, self._split_signs)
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


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    """For a JSON value, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(change, k): _map_strings(change, item) for k, item in value.items()}
    return [_map_strings(change, x) for x in value] if isinstance(value, list | tuple) else value


def _halves(token: str) -> tuple[str, str]:
    word = re.search(r"[^\W_]", token)
    cut = max(word.start() if word else 0, 1)
    return token[:cut], token[cut:]


def _heads(halves: Iterable[tuple[str, str]], then: str = "") -> str:
    """A pattern for the first half of any of these tags, where the second follows."""
    patterns = (
        f"{re.escape(head)}{then}(?={_any_of([tail for _, tail in its])})"
        for head, its in groupby(sorted(halves), key=lambda pair: pair[0])
    )
    return "|".join(patterns) or "(?!)"


def _any_of(texts: list[str]) -> str:
    """A trie of sorted texts. `re` would try a vocabulary's thousand special tokens one by one."""
    if len(texts) == 1 or not texts[0]:
        return re.escape(texts[0])
    branches = (
        re.escape(first) + _any_of([text[1:] for text in its])
        for first, its in groupby(texts, key=lambda text: text[0])
    )
    return f"(?:{'|'.join(branches)})"
