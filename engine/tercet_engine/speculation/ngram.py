"""Prompt lookup: drafts what followed the last few tokens where they occurred before."""

from collections.abc import Sequence

from tercet_engine.types.plan import Request

_NGRAM_SIZES = (4, 2)  # tried in this order
_MIN_THRESHOLD, _MAX_THRESHOLD = 2, 16
_MAX_FOLLOWED = 64  # more tokens than a step adds
_WORTHWHILE = 4  # accepted drafts that make up for the rejected ones at the end of a match


class NgramDrafter:
    """It drafts once a match is longer than a threshold, which rises when matches mislead.

    It also tracks matches that are too short to draft from, so the threshold adapts at no cost.
    """

    def __init__(self, request: Request) -> None:
        self._tokens = "".join(map(chr, request.prompt))  # as a string, for its fast search
        self._prompt_length = len(self._tokens)
        self._source = 0  # where the next draft token is copied from
        self._matched = 0  # how many tokens before that equal the last ones
        self._threshold = _MIN_THRESHOLD

    def propose(self, output: Sequence[int], limit: int) -> list[int]:
        """One draft token for each token by which the match exceeds the threshold."""
        new = output[len(self._tokens) - self._prompt_length :]
        if len(new) > _MAX_FOLLOWED:  # it was not called while the batch was full: catch up
            self._tokens += "".join(map(chr, new[:-1]))
            self._matched, new = 0, new[-1:]
        for token_id in new:
            self._follow(token_id)
        count = max(0, min(limit, self._matched - self._threshold))
        return list(map(ord, self._tokens[self._source : self._source + count]))

    def _follow(self, token_id: int) -> None:
        self._tokens += chr(token_id)
        if self._matched and self._tokens[self._source] == self._tokens[-1]:
            self._source += 1
            self._matched += 1
            return
        if self._matched > self._threshold + _WORTHWHILE:
            self._threshold = max(self._threshold // 2, _MIN_THRESHOLD)
        elif self._matched > self._threshold:
            self._threshold = min(self._threshold + 1, _MAX_THRESHOLD)
        self._matched = 0
        for size in _NGRAM_SIZES:
            if (found := self._tokens.rfind(self._tokens[-size:], 0, -1)) >= 0:
                self._source, self._matched = found + size, size
                return
