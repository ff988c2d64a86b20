"""Builds a grammar in llguidance's Lark syntax."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tercet_engine.formats.markup import INDEX, NAME, WORD

ANYTHING = "/(?s:.*)/"
# The pattern matches at most once between JSON tokens: enough to indent, but never endless.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,20}"}
_PLACEHOLDERS = {INDEX: "/[0-9]{1,4}/", WORD: "/[A-Za-z0-9_-]{1,32}/", NAME: r"/[\w.:\/@-]{1,128}/"}


class Rules:
    """A method returns a Lark expression, and stores the rules that it uses."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self._special_tokens = special_tokens
        self._lines: list[str] = []
        self._splits: dict[str, list[str]] = {}

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, options: str = "") -> str:
        self._lines.append(f"rule{len(self._lines)}{options}: {body}")
        return f"rule{len(self._lines) - 1}"

    def lexeme(self, body: str) -> str:
        self._lines.append(f"LEXEME{len(self._lines)}: {body}")
        return f"LEXEME{len(self._lines) - 1}"

    def json(self, schema: Mapping[str, Any]) -> str:
        # Overwrite the client's `x-guidance` options, which could turn enforcement off.
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': _JSON_OPTIONS})}")

    def lark(self, grammar: str) -> str:
        return self.rule(f"%lark {{\n{grammar}\n}}")

    def literal(self, text: str) -> str:
        """Exactly this markup. Any special token in it is matched by its id."""
        return " ".join(map(self._segment, self._split(text))) or '""'

    def one_of(self, markups: Iterable[str]) -> str:
        return f"({' | '.join(map(self.literal, markups))})"

    def until(
        self, closing: str, opening: str = "", value: str = ANYTHING, then: str = '""'
    ) -> str:
        """`opening`, then a text that matches the regex `value`, up to the first `closing`.

        The parser also stops at that tag without its whitespace, if `then` follows.
        """
        first, *rest = self._split(closing)
        if first in self._special_tokens:
            text = self.lexeme(f"{value} & ~({ANYTHING} {json.dumps(first)} {ANYTHING})")
            return f"{self.literal(opening)} {text} {self.literal(closing)}"
        if not first.strip() and rest:  # whitespace before a special token
            return self.until("".join(rest), opening, f"({value} {json.dumps(first)})", then)
        early = f"{ANYTHING} {json.dumps(first.strip())} {then} {ANYTHING}"
        lazy = self.rule(f"({value} & ~({early})) {json.dumps(first)}", "[lazy]")
        return f"{self.literal(opening)} {lazy} {self.literal(''.join(rest))}"

    def recursive(self, body: Callable[[str], str]) -> str:
        """`body` is given the rule's own name."""
        name, line = self.rule('""'), len(self._lines) - 1
        self._lines[line] = f"{name}: {body(name)}"
        return name

    def text_without(self, *tags: str, start: str = "") -> str:
        """The parser would see a tag even if ordinary tokens spelled it.

        `start` is an expression for what the text may not begin with.
        """
        banned = [f"~({ANYTHING} {json.dumps(tag)} {ANYTHING})" for tag in tags]
        banned += [rf"~(/\s*/ ({start}) {ANYTHING})"] if start else []
        return self.lexeme(" & ".join(["/(?s:.+)/", *banned]))

    def special_prefixes(self, markup: str) -> list[str]:
        """Those of its prefixes that end in a special token, and so are not text, and all of it."""
        segments = self._split(markup)
        ends = [end for end, text in enumerate(segments, 1) if text in self._special_tokens]
        return [*{"".join(segments[:end]): None for end in ends}, markup] if ends else []

    def _split(self, text: str) -> list[str]:
        if text not in self._splits:
            tags = sorted((tag for tag in self._special_tokens if tag in text), key=len)[::-1]
            pattern = "|".join([*map(re.escape, tags), *_PLACEHOLDERS])
            self._splits[text] = [segment for segment in re.split(f"({pattern})", text) if segment]
        return self._splits[text]

    def _segment(self, text: str) -> str:
        if (token := self._special_tokens.get(text)) is not None:
            return f"<[{token}]>"
        return _PLACEHOLDERS.get(text) or json.dumps(text)
