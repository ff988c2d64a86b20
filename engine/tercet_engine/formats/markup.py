"""Markup is the fixed text that a model writes around its reasoning, its answer and its calls."""

import re
from collections.abc import Collection
from functools import lru_cache
from itertools import takewhile

# Placeholders for the parts of markup that vary. They are private-use characters.
INDEX = "\ue000"
"""A number, such as a call's position."""
WORD = "\ue001"
"""An id, or the name of a type."""
NAME = "\ue002"
"""The tool's name, once more."""
KEY = "\ue003"
"""The argument's name, once more."""
PLACEHOLDERS = INDEX + WORD + NAME + KEY

_TAG = rf"<[^<>\s{PLACEHOLDERS}]+>|\[/?[A-Z][A-Z_ ]*\]"


@lru_cache(maxsize=1024)
def words_of(markup: str) -> tuple[str, ...]:
    """Its tags, words and signs, without whitespace, which models are careless with."""
    return tuple(re.findall(rf"{_TAG}|\w+|\S", markup))


class Splitter:
    """Compares texts in whole tags and words. A model's added tokens count as tags."""

    def __init__(self, added_tokens: Collection[str]) -> None:
        # Some vocabularies have thousands, and most of those look like tags anyway.
        others = (
            token for token in added_tokens if token.strip() and not re.fullmatch(_TAG, token)
        )
        added = sorted(others, key=len, reverse=True)
        self._tag = re.compile("|".join([_TAG, *map(re.escape, added)]))
        self._piece = re.compile(rf"{self._tag.pattern}|\w+|.", re.DOTALL)

    def split(self, text: str) -> list[str]:
        return self._piece.findall(text)

    def tags(self, text: str) -> list[str]:
        return [piece for piece in self.split(text) if self._tag.fullmatch(piece)]

    def after_tags(self, text: str) -> str:
        """The last text that is not blank, and has no tag in it."""
        return next((part for part in reversed(self._tag.split(text)) if part.strip()), "")

    def common_prefix(self, first: str, second: str) -> str:
        return "".join(_while_equal(self.split(first), self.split(second)))

    def common_suffix(self, first: str, second: str) -> str:
        return "".join(_while_equal(self.split(first)[::-1], self.split(second)[::-1])[::-1])


def _while_equal(first: list[str], second: list[str]) -> list[str]:
    pairs = zip(first, second, strict=False)
    return [piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
