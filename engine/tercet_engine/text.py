"""From a reply's tokens to its text, a little at a time."""

from collections.abc import Sequence

import tokenizers
from tokenizers.decoders import DecodeStream


class Detokenizer:
    """Yields whole characters only. Special tokens yield nothing."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, context: Sequence[int] = ()) -> None:
        """`context` is text that comes before, so that a first token keeps its leading space."""
        self._tokenizer = tokenizer
        self._stream = DecodeStream(list(context), skip_special_tokens=True)
        self._pending: list[int] = []

    def add(self, token_id: int) -> str:
        self._pending.append(token_id)
        try:
            text = self._stream.step(self._tokenizer, token_id)
        except Exception:
            # With byte fallback, a stray byte spoils the decoding of bytes that were already sent.
            # The library has no error type for that. Go on from this token.
            text = self.flush()
            self._stream = DecodeStream([token_id], skip_special_tokens=True)
        if text is None:
            return ""
        self._pending.clear()
        return text

    def flush(self) -> str:
        """What was held back. Bytes that make no character come out as U+FFFD."""
        pending, self._pending = self._pending, []
        return self._tokenizer.decode(pending, skip_special_tokens=True) if pending else ""


class StopMatcher:
    """Passes text on up to a stop string. It holds back only a tail that could begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._held = ""

    def add(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        # The stop that is complete first wins, so it does not matter how the text was cut up.
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            _, at, self.matched = min(found)
            self._held = ""
            return text[:at]
        safe = min(_start_of_partial(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest tail of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
