"""Finds the tokens that spell a reply's answer, among those of its reasoning, markup and calls."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from tercet_engine.types.pieces import Logprob


@dataclass(slots=True)
class _Token:
    logprob: Logprob
    length: int
    """In bytes, as are all offsets here. A token that is skipped has none."""
    start: int = 0
    in_answer: bytes = b""


class TextLogprobs:
    """Text is first `decoded`, then `parsed` as answer or not, and then `sent`, or cut by a stop.

    A token that is only partly in the answer is trimmed to that part.
    """

    def __init__(self) -> None:
        self._text = bytearray()
        self._undecoded: list[_Token] = []
        self._tokens: deque[_Token] = deque()
        self._parsed = 0
        self._in_answer = True
        self._unsent: deque[range] = deque()

    @property
    def pending(self) -> int:
        """How many of the last tokens may still turn out to be in the answer."""
        return len(self._tokens) + len(self._undecoded)

    def add(self, logprob: Logprob, *, skipped: bool) -> None:
        self._undecoded.append(_Token(logprob, 0 if skipped else len(logprob.token)))

    def rescore(self, logprobs: Sequence[Logprob]) -> None:
        """Replace the logprobs of all pending tokens, which a resumed reply did not know."""
        for token, logprob in zip([*self._tokens, *self._undecoded], logprobs, strict=True):
            token.logprob = logprob

    def decoded(self, text: str) -> None:
        """The text of the tokens that were added since the last."""
        if not text:
            return
        start = len(self._text)
        self._text += text.encode()
        # From the end: the first may have lost a leading space, or have become a longer U+FFFD.
        end, spelling = len(self._text), [token for token in self._undecoded if token.length]
        for token in reversed(self._undecoded):
            is_first = bool(spelling) and token is spelling[0]
            token.start = start if is_first else max(start, end - token.length)
            token.length, end = end - token.start, token.start
        self._tokens += self._undecoded
        self._undecoded = []

    def parsed(self, text: str, *, is_answer: bool) -> None:
        """The parser's next text. It follows on from the last, or else from markup just read."""
        spelled = text.encode()
        follows_on = is_answer == self._in_answer and self._text.startswith(spelled, self._parsed)
        start = self._parsed if follows_on else self._text.rfind(spelled, self._parsed)
        if start < 0:  # no token spells it, as with a stop string that includes a skipped token
            start = -len(spelled)
        self._parsed, self._in_answer = max(self._parsed, start + len(spelled)), is_answer
        if is_answer:
            self._unsent.append(range(start, start + len(spelled)))
        else:
            self._take_settled()

    def sent(self, text: str) -> list[Logprob]:
        """The tokens that are complete with this text, which is the next of the answer."""
        left = len(text.encode())
        while left:
            span, rest = self._unsent[0][:left], self._unsent.popleft()[left:]
            if rest:
                self._unsent.appendleft(rest)
            left -= len(span)
            self._mark(span)
        return self._take_settled()

    def interrupt(self) -> list[Logprob]:
        """The answer breaks off here. Gives the token that was sent only in part, if any was."""
        self._in_answer = False
        return _trimmed([self._tokens[0]]) if self._tokens else []

    def _mark(self, span: range) -> None:
        for token in takewhile(lambda token: token.start < span.stop, self._tokens):
            start, end = max(token.start, span.start), min(token.start + token.length, span.stop)
            token.in_answer += self._text[start:end]

    def _take_settled(self) -> list[Logprob]:
        end, settled = self._unsent[0].start if self._unsent else self._parsed, []
        while self._tokens and self._tokens[0].start + self._tokens[0].length <= end:
            settled.append(self._tokens.popleft())
        return _trimmed(settled)


def _trimmed(tokens: Sequence[_Token]) -> list[Logprob]:
    """Take the parts of these tokens that are in the answer."""
    logprobs = [replace(t.logprob, token=t.in_answer) for t in tokens if t.in_answer]
    for token in tokens:
        token.in_answer = b""
    return logprobs
