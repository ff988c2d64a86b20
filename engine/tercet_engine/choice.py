"""One reply: from its tokens to its pieces, and where it ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tercet_engine.plan import Output, Request, Token
from tercet_engine.repetition import LoopDetector
from tercet_engine.text import StopMatcher
from tercet_engine.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log probability under the model, before penalties, bias and temperature."""

    token_id: int
    token: bytes
    """The token's UTF-8, which may be part of a character."""
    logprob: float
    likeliest: Sequence["Logprob"] = ()


@dataclass(frozen=True, slots=True)
class Piece:
    """The next part of one reply. It holds several tokens if the reader has lagged."""

    index: int
    """Which of the `n` replies this continues."""
    text: str
    """Whole characters, without special tokens or the stop. It may be empty."""
    token_ids: Sequence[int]
    """Every token generated, the one that ended the reply included."""
    logprobs: Sequence[Logprob] = ()
    finish_reason: Literal["stop", "length"] | None = None
    """Set on a reply's last piece."""
    stop_reason: str | int | None = None
    """The stop string or stop token id that was met, or which limit cut the reply short."""


class Choice:
    """One of a request's `n` replies. `length_reason` is its `stop_reason` at `max_tokens`."""

    def __init__(
        self,
        index: int,
        request: Request,
        tokenizer: Tokenizer,
        *,
        continues: bool,
        length_reason: str | None,
    ) -> None:
        sampling = request.sampling
        self.request = request
        self.length = 0
        self.cached_tokens: int | None = None
        self._index = index
        self._tokenizer = tokenizer
        self._detokenizer = tokenizer.detokenizer(continues=continues)
        self._length_reason = length_reason
        self._stops = StopMatcher(sampling.stop_strings)
        # A caller who sets a cap or ignores the end tokens has chosen the length.
        uncapped = sampling.max_tokens is None and not sampling.ignore_eos
        self._loops = LoopDetector() if uncapped else None
        self._text = ""  # since the last piece, as are the tokens
        self._tokens: list[Token] = []

    def add(self, outputs: Sequence[Output]) -> Piece:
        sampling = self.request.sampling
        self.cached_tokens = outputs[0].cached_tokens
        for token in (token for output in outputs for token in output.tokens):
            self._tokens.append(token)
            self.length += 1
            if token.id in self.request.end_tokens:
                return self.finish(
                    "stop", token.id if token.id in sampling.stop_token_ids else None
                )
            text = self._detokenizer.add(token.id)
            may_end = self.length >= sampling.min_tokens
            self._text += self._stops.add(text) if may_end else text
            if self._stops.matched is not None:
                return self._piece("stop", self._stops.matched)
            if self._loops and self._loops.add(token.id) and may_end:
                return self.finish("length", "repetition")
        if outputs[-1].end:
            return self.finish("length", self._length_reason)
        return self._piece(None, None)

    def finish(self, reason: Literal["stop", "length"], stop_reason: str | int | None) -> Piece:
        self._text += self._stops.add(self._detokenizer.flush()) + self._stops.flush()
        if self._stops.matched is not None:
            return self._piece("stop", self._stops.matched)
        return self._piece(reason, stop_reason)

    def _piece(
        self, reason: Literal["stop", "length"] | None, stop_reason: str | int | None
    ) -> Piece:
        text, tokens = self._text, self._tokens
        self._text, self._tokens = "", []
        logprobs = [
            self._logprob(token.id, token.logprob, token.likeliest)
            for token in tokens
            if token.logprob is not None
        ]
        token_ids = [token.id for token in tokens]
        return Piece(self._index, text, token_ids, logprobs, reason, stop_reason)

    def _logprob(
        self, token_id: int, logprob: float, likeliest: Sequence[tuple[int, float]] = ()
    ) -> Logprob:
        others = tuple(self._logprob(*other) for other in likeliest)
        return Logprob(token_id, self._tokenizer.token_bytes(token_id), logprob, others)
