"""A cursor over text that is still arriving, for parsers that are written as generators.

A method yields whenever it needs more text to decide. So a parser reads like one for a whole text,
and its result does not depend on how that was cut up.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

from tercet_engine.formats.markup import PLACEHOLDERS, words_of

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], None]

# One of these follows the last text. They are lone surrogates, which no tokenizer decodes to.
END = "\ud800"
"""The model ended its reply."""
CUT = "\ud801"
"""Something else did, such as a token limit."""

NAME_CHARACTERS = re.compile(r"[\w.:/@-]*")
_SPACE = re.compile(r"\s*")
_PLACEHOLDER = re.compile(r"[\w.@-]*")


class MismatchError(Exception):
    """What began like a tool call is not one."""


class Reader:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0

    @property
    def at_end(self) -> bool:
        return self.text.startswith((END, CUT), self.at)

    def since(self, start: int) -> str:
        return self.text[start : self.at]

    def peek(self, *markups: str) -> Reading[str | None]:
        """The first of these that comes next, whatever its whitespace."""
        for markup in markups:
            if (yield from self._match(words_of(markup))) is not None:
                return markup
        return None

    def take(self, *markups: str) -> Reading[bool]:
        """Move past the first of these that comes next."""
        for markup in markups:
            if (end := (yield from self._match(words_of(markup)))) is not None:
                self.at = end
                return True
        return False

    def expect(self, *markups: str) -> Reading[None]:
        if not (yield from self.take(*markups)):
            raise MismatchError

    def take_exactly(self, text: str) -> Reading[bool]:
        found = yield from self._has(text, self.at)
        self.at += len(text) * found
        return found

    def skip(self, markup: str) -> Reading[None]:
        """Move past as many of the markup's tags as come, and a part of one that ends the text."""
        words = words_of(markup)
        for count in range(len(words), 0, -1):
            is_whole = count == len(words) or not words[count - 1].isalnum()
            if is_whole and (end := (yield from self._match(words[:count]))) is not None:
                self.at, words = end, words[count:]
                break
        self.skip_if_cut_off("".join(words))

    def skip_if_cut_off(self, markup: str) -> None:
        """Move to the end, if the text was cut off within this markup."""
        if self.text.endswith(CUT):
            rest = "".join(self.text[self.at : -1].split())
            self.at = len(self.text) - 1 if "".join(markup.split()).startswith(rest) else self.at

    def read(self, characters: re.Pattern[str]) -> Reading[str]:
        """The longest run of these characters, after any whitespace."""
        start = yield from self._end_of(_SPACE, self.at)
        self.at = yield from self._end_of(characters, start)
        return self.since(start)

    def read_exactly(self, length: int) -> Reading[str]:
        while len(self.text) <= self.at + length and not self.text.endswith((END, CUT)):
            yield
        start, self.at = self.at, min(self.at + length, len(self.text) - 1)
        return self.since(start)

    def read_until(self, sink: Sink, *stops: str) -> Reading[str | None]:
        """Pass on the text before the first stop, which is left unread. None if there is none."""
        candidates = _first_characters(stops)
        while not self.at_end:
            found = candidates.search(self.text, self.at)
            if found and found.start() == self.at:
                for stop in stops:
                    begins_here = stop.startswith(found[0]) or stop.lstrip().startswith(found[0])
                    if begins_here and (yield from self._is_stop(stop)):
                        return stop
            end = max(found.start(), self.at + 1) if found else len(self.text)
            if end > self.at:
                sink(self.text[self.at : end])
                self.at = end
            else:
                yield
        return None

    def _is_stop(self, stop: str) -> Reading[bool]:
        """Whitespace that the stop does not begin with is left to the text before it."""
        space = stop.removesuffix(stop.lstrip())
        if self.text[self.at].isspace():
            if not (yield from self._has(space, self.at)):
                return False
            if not (yield from self._has(stop.lstrip()[0], self.at + len(space))):
                return False
        return (yield from self.peek(stop)) is not None

    def _match(self, words: tuple[str, ...]) -> Reading[int | None]:
        at = self.at
        for word in words:
            at = yield from self._end_of(_SPACE, at)
            if word in PLACEHOLDERS:
                at = yield from self._end_of(_PLACEHOLDER, at)
            elif (yield from self._has(word, at)):
                at += len(word) * (word not in (END, CUT))
            else:
                return None
        return at

    def _has(self, expected: str, at: int) -> Reading[bool]:
        while not self.text.startswith(expected, at):
            if not expected.startswith(self.text[at : at + len(expected)]):
                return False
            yield
        return True

    def _end_of(self, characters: re.Pattern[str], at: int) -> Reading[int]:
        while True:
            run = characters.match(self.text, at)
            assert run is not None
            if (at := run.end()) < len(self.text):
                return at
            yield


@lru_cache(maxsize=1024)
def _first_characters(stops: tuple[str, ...]) -> re.Pattern[str]:
    characters = "".join(stop[0] + stop.lstrip()[0] for stop in stops)
    return re.compile(f"[{re.escape(characters)}{END}{CUT}]")
