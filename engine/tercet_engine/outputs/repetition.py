"""Notices a reply that has become an exact loop."""

# A loop must fill this many tokens, so that identical rows of a table or lines of code pass.
_SHORTEST_LOOP = 496
# The last this many tokens are looked for earlier in the reply, which gives the repeating unit. A
# unit too long to fit in the shortest loop beside them must occur four times.
_PROBE = 256
_LONGEST_UNIT = 2048
_CHECK_EVERY = 8


class LoopDetector:
    """With a unit of up to 240 tokens, a loop is found within 504 tokens of its start."""

    def __init__(self) -> None:
        self._length = 0
        self._tokens = ""  # a character each, since strings have a fast search

    def add(self, token_id: int) -> bool:
        """Whether the reply, with this token, ends in a loop."""
        self._length += 1
        self._tokens += chr(token_id % 0x110000)
        if self._length % _CHECK_EVERY or self._length < _SHORTEST_LOOP:
            return False
        tokens = self._tokens = self._tokens[-4 * _LONGEST_UNIT :]
        earlier = tokens.rfind(tokens[-_PROBE:], -_PROBE - _LONGEST_UNIT, -1)
        if earlier < 0:
            return False
        unit = len(tokens) - _PROBE - earlier
        span = _SHORTEST_LOOP if unit + _PROBE <= _SHORTEST_LOOP else 4 * unit
        return span <= len(tokens) and tokens[-span:-unit] == tokens[unit - span :]
