"""Guesses a reply's next tokens, by finding its last few earlier in the prompt or the reply.

The guesses are computed beside the last known token, and each is kept only if it is the very token
that was sampled at its place. So they change how many steps a reply takes, and nothing else.
"""

from collections.abc import Iterable

_LOOKUPS = (4, 2)  # lengths of the suffix to look for, in turn
_LEAST_DOUBT, _MOST_DOUBT = 2, 16
_MOST_FOLLOWED = 64  # more tokens than a step adds
_WORTHWHILE = 4  # right guesses that make up for the wrong ones at the end of a match


class Drafter:
    """It also follows the matches that it does not trust, so it learns without spending rows."""

    def __init__(self, prompt: Iterable[int]) -> None:
        self._tokens = "".join(map(chr, prompt))  # a character each, as strings have a fast search
        self._unread: list[int] = []  # a full batch never asks for guesses, and so never searches
        self._source = 0  # where the next guess comes from
        self._matched = 0  # how many tokens before that agree with the last ones
        self._doubt = _LEAST_DOUBT  # how long a match must be before it is trusted

    @property
    def confident(self) -> bool:
        self._catch_up()
        return self._matched > self._doubt

    def guess(self, most: int) -> list[int]:
        """The longer a match has held, the more of what follows it."""
        count = max(0, min(most, self._matched - self._doubt)) if self.confident else 0
        return list(map(ord, self._tokens[self._source : self._source + count]))

    def append(self, token_id: int) -> None:
        self._unread.append(token_id)

    def _catch_up(self) -> None:
        unread, self._unread = self._unread, []
        if len(unread) > _MOST_FOLLOWED:
            self._tokens += "".join(map(chr, unread[:-1]))
            self._matched, unread = 0, unread[-1:]
        for token_id in unread:
            self._follow(token_id)

    def _follow(self, token_id: int) -> None:
        self._tokens += chr(token_id)
        if self._matched and self._tokens[self._source] == self._tokens[-1]:
            self._source += 1
            self._matched += 1
            return
        if self._matched > self._doubt + _WORTHWHILE:
            self._doubt = max(self._doubt // 2, _LEAST_DOUBT)
        elif self._matched > self._doubt:
            self._doubt = min(self._doubt + 1, _MOST_DOUBT)
        self._matched = 0
        for length in _LOOKUPS:
            if (found := self._tokens.rfind(self._tokens[-length:], 0, -1)) >= 0:
                self._source, self._matched = found + length, length
                return
