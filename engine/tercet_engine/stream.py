"""The async iterator that a caller reads its replies from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NoReturn, Self

import trio

from tercet_engine.outputs.processor import OutputProcessor
from tercet_engine.runtime.lease import Lease
from tercet_engine.types.errors import GenerationError, blaming_prompt
from tercet_engine.types.pieces import Piece
from tercet_engine.types.plan import Failure, ReplyOutput


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int = 0
    """With any `resume_token_ids`."""
    cached_tokens: int = 0
    """Prompt tokens that came from the prefix cache."""
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    """The part of `completion_tokens` that was reasoning."""


def _by_prompt(processors: Sequence[OutputProcessor]) -> Iterator[Sequence[OutputProcessor]]:
    first = 0
    while first < len(processors):
        yield processors[first : (first := first + processors[first].request.sampling.n)]


def usage_of(processors: Sequence[OutputProcessor]) -> Usage:
    prompt_tokens = cached_tokens = 0
    for siblings in _by_prompt(processors):
        cached = [each.cached_tokens for each in siblings if each.cached_tokens is not None]
        prompt_tokens += siblings[0].prompt_tokens
        cached_tokens += min(cached, default=0)
    completion_tokens = sum(each.completion_tokens for each in processors)
    reasoning_tokens = sum(each.reasoning_tokens for each in processors)
    return Usage(prompt_tokens, cached_tokens, completion_tokens, reasoning_tokens)


class Stream:
    """An async iterator of `Piece`s, from `Engine.generate`. It ends when every reply has.

    Raises:
        GenerationError: if the model failed on this request.
        OverloadedError: before the first piece, if its room in a full queue went to another client.
        EngineStoppedError: if the engine closed or failed.
    """

    def __init__(self, lease: Lease, processors: Sequence[OutputProcessor]) -> None:
        self._lease = lease
        self._processors = processors
        self._unfinished = {each.request.id: each for each in processors if not each.has_ended}
        self._ending: Piece | None = None  # of a resumed reply whose caller lacks only that
        if (had := self.resumed) and had.finish_reason:
            self._ending = Piece(
                0, "", (), (), had.finish_reason, had.stop_reason, unenforced=had.unenforced
            )
        self._unread: dict[int, list[ReplyOutput]] = {}  # by request, in order of arrival
        self._failure: tuple[Failure, OutputProcessor] | None = None
        self._cut_reason: str | None = None

    @property
    def usage(self) -> Usage:
        """The tokens so far. A prompt counts once, whatever `n` is."""
        return usage_of(self._processors)

    @property
    def seed(self) -> int | None:
        """The request's own, or the one chosen for it. None if several prompts had none."""
        return self._processors[0].request.sampling.seed

    @property
    def resumed(self) -> Piece | None:
        """With `resume_token_ids`: the part that the stream leaves out. Its logprobs are NaN."""
        return self._processors[0].resumed

    @property
    def unenforced(self) -> Sequence[str]:
        """The keywords that were left out of schemas that are not strict, each with its place."""
        firsts = [first for first, *_ in _by_prompt(self._processors)]
        return [*dict.fromkeys(keyword for first in firsts for keyword in first.unenforced)]

    def prompt_token_ids(self, index: int) -> Sequence[int]:
        """The tokens of that reply's prompt, without any `resume_token_ids`."""
        return self._processors[index].prompt

    @property
    def queue_seconds(self) -> float | None:
        """How long the request waited for its first step, or None while it still does."""
        return self._lease.queue_seconds

    @property
    def blocks_held(self) -> int | None:
        """The KV blocks of its running replies, shared ones too. None if none is running."""
        return self._lease.blocks

    def cut(self, stop_reason: str) -> None:
        """End every reply where it stands. Further reading gives the unread pieces, then the last.

        Call it after a timeout, inside the block or after it, so that no text is lost. If the
        reply may be resumed, generate it with `Sampling(resumable=True)`.
        """
        self._enqueue(self._lease.take_arrived())
        self._lease.release_nowait(self._unfinished)
        self._cut_reason = stop_reason

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        if self._unread:
            await trio.lowlevel.checkpoint()  # or many replies at once would block the event loop
        while not self._unread:
            if self._failure is not None:
                self._raise(*self._failure)
            if ending := self._ending:
                self._ending = None
                return ending
            if not self._unfinished:
                raise StopAsyncIteration
            if self._cut_reason is not None:
                processor = self._unfinished.pop(next(iter(self._unfinished)))
                return processor.cut(self._cut_reason)
            self._lease.grant_credit(outputs := await self._lease.receive())
            self._enqueue(outputs)
        return self._read_one()

    def _enqueue(self, outputs: Sequence[ReplyOutput]) -> None:
        for output in outputs:
            if output.request_id not in self._unfinished:
                continue  # it ran past a stop string before the step thread got its release
            if isinstance(output.end, Failure):
                self._failure = output.end, self._unfinished[output.request_id]
                self._lease.release_nowait(self._unfinished)
            else:
                self._unread.setdefault(output.request_id, []).append(output)

    def _raise(self, failure: Failure, reply: OutputProcessor) -> NoReturn:
        has_it = [reply in siblings for siblings in _by_prompt(self._processors)]
        with blaming_prompt(has_it.index(True), len(has_it)):
            raise GenerationError(failure.message)

    def _read_one(self) -> Piece:
        request_id = next(iter(self._unread))
        piece = self._unfinished[request_id].add(self._unread.pop(request_id))
        if piece.finish_reason:
            del self._unfinished[request_id]
            self._lease.release_nowait([request_id])
        return piece
