"""Notices a reply that has become an exact loop."""

from collections.abc import Sequence

# A loop must fill this many tokens, so that identical rows of a table or lines of code pass.
_SHORTEST_LOOP = 496
# The last this many tokens are looked for earlier in the reply, which gives the repeating unit. A
# unit too long to fit in the shortest loop beside them must occur four times.
_PROBE = 256
_LONGEST_UNIT = 2048
_CHECK_EVERY = 8
_CHARACTERS = 0x110000


class LoopDetector:
    """With a unit of up to 240 tokens, a loop is found within 504 tokens of its start."""

    def __init__(self) -> None:
        self._length = 0
        self._tokens = ""  # a character each, since strings have a fast search

    def add(self, token_id: int) -> bool:
        """Whether the reply, with this token, ends in a loop."""
        self._length += 1
        self._tokens += chr(token_id % _CHARACTERS)
        if self._length % _CHECK_EVERY:
            return False
        self._tokens = self._tokens[-4 * _LONGEST_UNIT :]
        return _ends_in_loop(self._tokens, len(self._tokens))

    def add_unless_loop(self, token_ids: Sequence[int]) -> bool:
        """Add all of them, or none if `add` would find a loop at any. Returns whether it did."""
        tokens = self._tokens + "".join([chr(each % _CHARACTERS) for each in token_ids])
        first = len(self._tokens) + _CHECK_EVERY - self._length % _CHECK_EVERY
        if any(_ends_in_loop(tokens, end) for end in range(first, len(tokens) + 1, _CHECK_EVERY)):
            return False
        self._length += len(token_ids)
        self._tokens = tokens[-4 * _LONGEST_UNIT :]
        return True


def _ends_in_loop(tokens: str, end: int) -> bool:
    if end < _SHORTEST_LOOP:
        return False
    probe = end - _PROBE
    if (earlier := tokens.rfind(tokens[probe:end], max(probe - _LONGEST_UNIT, 0), end - 1)) < 0:
        return False
    unit = probe - earlier
    span = _SHORTEST_LOOP if unit + _PROBE <= _SHORTEST_LOOP else 4 * unit
    return span <= end and tokens[end - span : end - unit] == tokens[end - span + unit : end]
