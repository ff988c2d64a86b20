"""Incremental detokenization, and stop strings."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence

import tokenizers
from tokenizers.decoders import DecodeStream

# The decoder goes over all that it holds back again at each token, so that must stay short.
_MAX_PENDING, _TAIL = 32, 4


class Detokenizer:
    """Yields whole characters only. Special tokens yield nothing, except those in `kept`."""

    def __init__(
        self,
        tokenizer: tokenizers.Tokenizer,
        prefix_ids: Sequence[int],
        kept: Mapping[int, str],
        added_tokens: Mapping[int, tokenizers.AddedToken],
        token_bytes: Callable[[int], bytes],
    ) -> None:
        """`prefix_ids` is text that comes before, so that a first token keeps its leading space."""
        self.added_tokens = added_tokens
        self.token_bytes = token_bytes
        self._tokenizer = tokenizer
        self._stream = DecodeStream(list(prefix_ids), skip_special_tokens=True)
        self._kept = kept
        self._pending: list[int] = []
        self._sent = 0  # characters of the pending tokens' text

    def add(self, token_id: int) -> str:
        if token_id in self._kept:
            return self._kept[token_id]
        added = self.added_tokens.get(token_id)
        if (added and added.special) or not self.token_bytes(token_id):  # or the ids' padding
            return ""
        return self.add_all([token_id])

    def preview(self, token_ids: Sequence[int]) -> str | None:
        """Roughly the text of these tokens, if they are ordinary ones, in whole characters."""
        if self._pending or not self.added_tokens.keys().isdisjoint(token_ids):
            return None
        spellings = [*map(self.token_bytes, token_ids)]
        text = b"".join(spellings).decode(errors="replace")
        return text if all(spellings) and "\ufffd" not in text else None

    def add_all(self, token_ids: list[int]) -> str:
        """The same as adding them one by one, if they have a `preview`."""
        self._pending += token_ids
        try:
            text = self._stream.step(self._tokenizer, token_ids)
        except Exception:
            # With byte fallback, a stray byte spoils the decoding of bytes that were already sent.
            # The library has no error type for that. Start again from these tokens.
            text = self.flush()
            self._stream = DecodeStream(token_ids, skip_special_tokens=True)
        if text is None:
            return self._shorten_pending() if len(self._pending) > _MAX_PENDING else ""
        self._pending.clear()
        sent, self._sent = self._sent, 0
        return text[sent:]

    def flush(self) -> str:
        """What was held back. Bytes that make no character come out as U+FFFD."""
        pending, self._pending, sent, self._sent = self._pending, [], self._sent, 0
        return self._tokenizer.decode(pending)[sent:] if pending else ""

    def _shorten_pending(self) -> str:
        """In a long run of tokens that each end inside a character, only the last can change."""
        tail = self._pending[-_TAIL:]
        text, tail_text = self.flush(), self._tokenizer.decode(tail)
        self._stream = DecodeStream(tail, skip_special_tokens=True)
        if not tail_text.endswith("\ufffd"):
            return text
        self._pending, self._sent = tail, len(tail_text) - 1
        return text[:-1]


class StopMatcher:
    """Passes text on up to a stop string. It holds back only a tail that could begin one."""

    def __init__(self, stops: Sequence[str], include_stop: bool = False) -> None:
        self.matched: str | None = None
        self._stops = tuple(sorted(stops))
        self._include_stop = include_stop
        self._held = ""

    def add(self, text: str) -> str:
        if not self._stops:
            return text
        seen, text = len(self._held), self._held + text
        # The stop that is complete first wins, so it does not matter how the text was cut up.
        for end in range(seen + 1, len(text) + 1):
            if text.endswith(self._stops, 0, end):
                self.matched = max((s for s in self._stops if text.endswith(s, 0, end)), key=len)
                self._held = ""
                return text[: end if self._include_stop else end - len(self.matched)]
        safe = next(start for start in range(len(text) + 1) if self._begins_a_stop(text[start:]))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, tail: str) -> bool:
        # A binary search, as this runs on the event loop, and a client chooses the stops.
        at = bisect_left(self._stops, tail)
        return at < len(self._stops) and self._stops[at].startswith(tail)
