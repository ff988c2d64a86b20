"""Builds a grammar in llguidance's Lark syntax."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tercet_engine.formats.markup import INDEX, NAME, WORD

ANYTHING = "/(?s:.*)/"
# The pattern matches at most once between JSON tokens: enough to indent, but never endless.
JSON_SPACE = r" |\n[ \t]{0,20}"
_PLACEHOLDERS = {INDEX: "/[0-9]{1,4}/", WORD: "/[A-Za-z0-9_-]{1,32}/", NAME: r"/[\w.:\/@-]{1,128}/"}


class TooLargeError(Exception):
    pass


class Rules:
    """A method returns a Lark expression, and stores the rules that it uses.

    Raises:
        TooLargeError: as soon as the rules have more than `max_characters`.
    """

    def __init__(self, special_tokens: Mapping[str, int], max_characters: int) -> None:
        self._special_tokens = special_tokens
        self._max_characters = max_characters
        self._characters = 0
        self._lines: dict[str, str] = {}  # by name
        self._names: dict[tuple[str, str], str] = {}  # so that equal rules are written once
        self._splits: dict[str, list[str]] = {}

    def grammar(self, start: str) -> str:
        self.define("start", start)
        return "\n".join(filter(None, self._lines.values()))

    def declare(self, prefix: str = "r") -> str:
        """The name of a rule that may be used before `define` gives its body."""
        self._lines[name := f"{prefix}{len(self._lines)}"] = ""
        return name

    def define(self, name: str, body: str, options: str = "") -> None:
        self._lines[name] = f"{name}{options}: {body}"
        self._count(len(self._lines[name]) + 1)

    def rule(self, body: str, options: str = "", prefix: str = "r") -> str:
        if (key := (prefix + options, body)) not in self._names:
            self._names[key] = self.declare(prefix)
            self.define(self._names[key], body, options)
        self._count(len(body) // 32)  # a repeat takes no room, but it took time to write
        return self._names[key]

    def lexeme(self, body: str) -> str:
        return self.rule(body, prefix="L")

    def json(self, schema: Mapping[str, Any], *, whitespace: bool) -> str:
        options = (
            {"whitespace_pattern": JSON_SPACE} if whitespace else {"whitespace_flexible": False}
        )
        whole = {**schema, "x-guidance": options}
        return self.rule(f"%json {json.dumps(whole, separators=(',', ':'))}")

    def recursive(self, body: Callable[[str], str]) -> str:
        """`body` is given the rule's own name."""
        if (key := ("recursive", body("itself"))) not in self._names:
            name = self._names[key] = self.declare()
            self.define(name, body(name))
        return self._names[key]

    def lark(self, grammar: str) -> str:
        return self.rule(f"%lark {{\n{grammar}\n}}")

    def literal(self, text: str) -> str:
        """Exactly this markup. Any special token in it is matched by its id."""
        return " ".join(map(self._segment, self._split(text))) or '""'

    def one_of(self, markups: Iterable[str]) -> str:
        return f"({' | '.join(map(self.literal, dict.fromkeys(markups)))})"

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

    def text_without(self, tag: str | None, start: str) -> str:
        """The parser would see a tag even if ordinary tokens spelled it.

        `start` is an expression for what the text may not begin with.
        """
        banned = [f"~({ANYTHING} {json.dumps(tag)} {ANYTHING})"] if tag else []
        banned += [rf"~(/\s*/ ({start}) {ANYTHING})"] if start else []
        return self.lexeme(" & ".join(["/(?s:.+)/", *banned]))

    def special_tokens_in(self, markup: str) -> list[str]:
        return [text for text in dict.fromkeys(self._split(markup)) if text in self._special_tokens]

    def special_prefixes(self, markup: str) -> list[str]:
        """Those of its prefixes that end in a special token, and so are not text, and all of it."""
        segments = self._split(markup)
        ends = [end for end, text in enumerate(segments, 1) if text in self._special_tokens]
        return [*("".join(segments[:end]) for end in ends), markup] if ends else []

    def _count(self, characters: int) -> None:
        self._characters += characters
        if self._characters > self._max_characters:
            raise TooLargeError(f"its grammar has over {self._max_characters} characters")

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
