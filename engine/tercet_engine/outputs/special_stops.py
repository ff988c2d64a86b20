"""Stop strings that hold a special token's text, which the reply's text may never show."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tercet_engine.outputs.detokenizer import StopMatcher

# While matching, each such token is one lone surrogate, which no tokenizer decodes to.
_FIRST_STAND_IN = 0xD800


class SpecialStops(NamedTuple):
    stand_ins: dict[bytes, str]
    """By the token's UTF-8."""
    stops: dict[str, str]
    """By their text with stand-ins."""


def find_special_stops(stops: Sequence[str], special_texts: Iterable[str]) -> SpecialStops | None:
    every_stop = "\0".join(stops)
    texts = sorted((text for text in special_texts if text in every_stop), key=len, reverse=True)
    if not texts:
        return None
    stand_ins = {text: chr(_FIRST_STAND_IN + index) for index, text in enumerate(texts)}
    pattern = re.compile("|".join(map(re.escape, texts)))
    marked = {pattern.sub(lambda found: stand_ins[found[0]], stop): stop for stop in stops}
    return SpecialStops(
        {text.encode(): stand_in for text, stand_in in stand_ins.items()},
        {key: stop for key, stop in marked.items() if key != stop},
    )


class SpecialStopMatcher:
    """It comes before the parser: unlike a word, such a token is no accident in the reasoning."""

    def __init__(self, special: SpecialStops, include_stop: bool) -> None:
        self.matched: str | None = None
        self._special = special
        self._include_stop = include_stop
        self._matcher = StopMatcher([*special.stops])
        self._texts: dict[int, str] = {}  # what each stand-in is in the reply

    def add(self, token: bytes, text: str) -> str:
        """Pass on a token's text, up to a stop string."""
        if self.matched is not None:
            return ""
        if stand_in := self._special.stand_ins.get(token):
            self._texts[ord(stand_in)], text = text, stand_in
        passed = self._matcher.add(text).translate(self._texts)
        if self._matcher.matched is None:
            return passed
        self.matched = self._special.stops[self._matcher.matched]
        return passed + self.matched * self._include_stop

    def flush(self) -> str:
        return self._matcher.flush().translate(self._texts)
