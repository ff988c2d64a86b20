"""Prompt lookup: what followed the longest earlier match of a reply's last tokens.

Tokens are kept as the characters of a string, for its fast search.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tercet_engine.speculation.calibration import Calibration

_MAX_SEARCHED = 24  # tokens; a match that is followed grows past this
_MAX_FOLLOWED = 64  # more tokens than a step adds
_EVEN_LENGTH = 3  # a match of this length goes on half of the time
_SURE_LENGTH = 64  # a longer one is no likelier to
_LONG_MATCH = 8
_EDIT_TOKENS = 8  # how far from the end of a long match a copy is expected to go on
_RESUMED_LENGTH = 4  # what a match there counts as


def as_text(token_ids: Iterable[int]) -> str:
    return "".join(map(chr, token_ids))


class Match(NamedTuple):
    end: int = 0
    """Where the next draft is copied from."""
    length: int = 0
    lost_at: int = 0
    """Where the last long match failed."""
    grace: int = 0
    """For how many more tokens that place is searched first."""


class Lookup:
    """One reply's. It also tries the matches that are not drafted, which calibrates it for free."""

    def __init__(self, earlier: str, prompt: Sequence[int]) -> None:
        self.match = Match()
        self._text = earlier + as_text(prompt)
        self._reply_start = len(self._text)
        self._calibration = Calibration()
        self._guessed: dict[int, bool] = {}  # by position, whether a match foretold the token

    def follow(self, output: Sequence[int]) -> None:
        new = output[len(self._text) - self._reply_start :]
        self._calibration.age(len(new))
        if len(new) > _MAX_FOLLOWED:  # it was not called while the batch was full
            self._text += as_text(new[:-1])
            self.match, new = Match(), new[-1:]
        for token_id in new:
            if guess := self.guess(self.match, ()):
                hit = self._guessed[len(self._text)] = guess[0] == token_id
                self._calibration.record(self._prior(self.match), hit=hit)
            self.match = self.advance(self.match, [token_id])
            self._text += chr(token_id)

    def guess(self, match: Match, drafts: Sequence[int]) -> tuple[int, float] | None:
        """The token after these drafts, which `match` has been advanced over, and its chance."""
        if not match.length:
            return None
        beyond = match.end - len(self._text)  # a repetition runs on into its own drafts
        token_id = drafts[beyond] if beyond >= 0 else ord(self._text[match.end])
        return token_id, self._calibration.chance(self._prior(match))

    def advance(self, match: Match, drafts: Sequence[int]) -> Match:
        """From the match before the last of these drafts, to the one after it."""
        end, length, lost_at, grace = match
        if (guess := self.guess(match, drafts)) and guess[0] == drafts[-1]:
            return Match(end + 1, length + 1, lost_at, grace - 1)
        suffix = (self._text[-_MAX_SEARCHED:] + as_text(drafts))[-_MAX_SEARCHED:]
        found = self._longest(suffix)
        if length >= _LONG_MATCH:
            lost_at, grace = end, _EDIT_TOKENS
        # After a changed word, a copy goes on nearby, before its match is long enough to tell.
        resumed = self._text.find(suffix[-1], lost_at, lost_at + _EDIT_TOKENS) if grace > 0 else -1
        if resumed >= 0 and found[1] <= _RESUMED_LENGTH:
            found = resumed + 1, _RESUMED_LENGTH
        return Match(*found, lost_at, grace - 1)

    def _prior(self, match: Match) -> float:
        """The chance that it goes on for one more token, fitted to prose, code and JSON."""
        odds: float = (min(match.length, _SURE_LENGTH) / _EVEN_LENGTH) ** 1.5
        # What always follows, such as an indent, was foretold before. A field's value was not.
        if guessed := self._guessed.get(match.end):
            odds *= 3
        elif guessed is False and match.length <= _EVEN_LENGTH:
            odds /= 4
        return odds / (1 + odds)

    def _longest(self, suffix: str) -> tuple[int, int]:
        """The end and length of the last of its longest matches. It passes over the text once."""
        end = len(self._text)
        for length in range(len(suffix)):
            if (start := self._text.rfind(suffix[-length - 1 :], 0, end)) < 0:
                return end, length
            end = start + length + 1
        return end, len(suffix)
