"""What a caller reads: the pieces of its replies."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from tercet_engine.bridge import Lease
from tercet_engine.errors import GenerationError
from tercet_engine.plan import Failure, Output, Request, Token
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


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Prompt tokens that came from the prefix cache."""
    completion_tokens: int = 0


class Choice:
    """One of a request's `n` replies: turns its tokens into pieces, and decides its end."""

    def __init__(self, index: int, request: Request, tokenizer: Tokenizer, *, continues: bool):
        self.request = request
        self.token_ids: list[int] = []
        self.cached_tokens: int | None = None
        self.finished = False
        self._index = index
        self._tokenizer = tokenizer
        self._detokenizer = tokenizer.detokenizer(continues=continues)
        self._stops = StopMatcher(request.sampling.stop_strings)
        self._text = ""  # since the last piece, as are the tokens
        self._tokens: list[Token] = []

    def add(self, outputs: Sequence[Output], length_reason: str | None) -> Piece:
        sampling = self.request.sampling
        self.cached_tokens = outputs[0].cached_tokens
        for token in (token for output in outputs for token in output.tokens):
            self._tokens.append(token)
            self.token_ids.append(token.id)
            if token.id in self.request.end_tokens:
                return self.finish(
                    "stop", token.id if token.id in sampling.stop_token_ids else None
                )
            text = self._detokenizer.add(token.id)
            self._text += (
                text if len(self.token_ids) < sampling.min_tokens else self._stops.add(text)
            )
            if self._stops.matched is not None:
                return self._piece("stop", self._stops.matched)
        return self.finish("length", length_reason) if outputs[-1].end else self._piece(None, None)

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
        self.finished = reason is not None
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
        others = [self._logprob(*other) for other in likeliest]
        return Logprob(token_id, self._tokenizer.token_bytes(token_id), logprob, others)


class Stream:
    """An async iterator of `Piece`s, from `Engine.generate`. It ends when every reply has.

    Raises:
        GenerationError: if the model failed on this request.
        EngineStoppedError: if the engine closed or failed.
    """

    def __init__(self, lease: Lease, choices: Sequence[Choice], length_reason: str | None) -> None:
        self._lease = lease
        self._choices = choices
        self._unfinished = {choice.request.id: choice for choice in choices}
        self._length_reason = length_reason
        self._ready: deque[Piece] = deque()
        self._failure: Failure | None = None

    @property
    def usage(self) -> Usage:
        """The tokens so far. The prompt counts once, whatever `n` is."""
        cached = [c.cached_tokens for c in self._choices if c.cached_tokens is not None]
        return Usage(
            prompt_tokens=len(self._choices[0].request.prompt),
            cached_tokens=min(cached, default=0),
            completion_tokens=sum(len(choice.token_ids) for choice in self._choices),
        )

    @property
    def queue_seconds(self) -> float | None:
        """How long the request waited for its first step, or None while it still does."""
        return self._lease.queue_seconds

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        while not self._ready:
            if self._failure is not None:
                raise GenerationError(self._failure.message)
            if not self._unfinished:
                raise StopAsyncIteration
            self._digest(await self._lease.receive())
        return self._ready.popleft()

    def _digest(self, outputs: Sequence[Output]) -> None:
        by_request: dict[int, list[Output]] = {}
        for output in outputs:
            if output.request_id not in self._unfinished:
                continue  # it ran on past a stop string, before the thread heard of that
            if isinstance(output.end, Failure):
                self._failure = output.end
                self._lease.release_nowait(self._unfinished)
            else:
                by_request.setdefault(output.request_id, []).append(output)
        for request_id, its_outputs in by_request.items():
            choice = self._unfinished[request_id]
            self._ready.append(choice.add(its_outputs, self._length_reason))
            if choice.finished:
                del self._unfinished[request_id]
                self._lease.release_nowait([request_id])
