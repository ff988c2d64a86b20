"""Prompt lookup: drafts what followed the last few tokens where they occurred before."""

from collections.abc import Collection, Sequence

from tercet_engine.types.plan import Decode

_NGRAM_SIZES = (4, 2)  # tried in this order
_MIN_THRESHOLD, _MAX_THRESHOLD = 2, 16
_MAX_FOLLOWED = 64  # more tokens than a step adds
_WORTHWHILE = 4  # accepted drafts that make up for the rejected ones at the end of a match


class NgramDrafter:
    """A `Drafter` that needs no model."""

    def __init__(self) -> None:
        self._lookups: dict[int, _Lookup] = {}

    def can_draft(self, decode: Decode) -> bool:
        request, output, _ = decode
        if (lookup := self._lookups.get(request.id)) is None:
            lookup = self._lookups[request.id] = _Lookup(request.prompt)
        lookup.follow(output)
        return bool(lookup.drafts(1))

    def propose(self, decodes: Sequence[Decode]) -> dict[int, list[int]]:
        return {d.request.id: self._lookups[d.request.id].drafts(d.max_drafts) for d in decodes}

    def forget(self, request_ids: Collection[int]) -> None:
        for request_id in request_ids:
            self._lookups.pop(request_id, None)


class _Lookup:
    """One reply's. It drafts once a match exceeds a threshold, which rises when matches mislead.

    It also tracks matches that are too short to draft from, so the threshold adapts at no cost.
    """

    def __init__(self, prompt: Sequence[int]) -> None:
        self._tokens = "".join(map(chr, prompt))  # as a string, for its fast search
        self._prompt_length = len(self._tokens)
        self._source = 0  # where the next draft token is copied from
        self._matched = 0  # how many tokens before that equal the last ones
        self._threshold = _MIN_THRESHOLD

    def follow(self, output: Sequence[int]) -> None:
        new = output[len(self._tokens) - self._prompt_length :]
        if len(new) > _MAX_FOLLOWED:  # it was not called while the batch was full: catch up
            self._tokens += "".join(map(chr, new[:-1]))
            self._matched, new = 0, new[-1:]
        for token_id in new:
            self._append(token_id)

    def drafts(self, limit: int) -> list[int]:
        """One for each token by which the match exceeds the threshold."""
        count = max(0, min(limit, self._matched - self._threshold))
        return list(map(ord, self._tokens[self._source : self._source + count]))

    def _append(self, token_id: int) -> None:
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
