"""Keeps a client's text from becoming a chat template's markup.

A token's text gets a mark that splits it: `Tokenizer.encode_escaped` tokenizes each side by itself,
so the text is unchanged. A tag that is plain text can only be told apart by changing it, and gets a
backslash.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import groupby
from typing import Any

BREAK = "\ufdd2"
"""Unicode keeps this code point out of real text."""
_SPELLED = ascii(BREAK).strip("'")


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
        return map_strings(self._escape_text, value)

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


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    """For a JSON value, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_strings(change, k): map_strings(change, item) for k, item in value.items()}
    return [map_strings(change, x) for x in value] if isinstance(value, list | tuple) else value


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
