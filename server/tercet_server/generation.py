"""The one generation behind every API: a `Job` goes in, and pieces come out."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import trio

from tercet_engine import Chat, Piece, Sampling, Usage
from tercet_server.errors import ApiError, api_error
from tercet_server.record import Record
from tercet_server.registry import Registry

MAX_COLLECTED_LOGPROBS = 250_000

Stop = Literal["cancelled", "shutdown", "too_many_logprobs"]


@dataclass(frozen=True, kw_only=True)
class Job:
    """What each API parses its request into."""

    model: str | None
    prompts: Sequence[str | Sequence[int] | Chat]
    sampling: Sampling
    deadline_seconds: float | None


class Generation:
    """An async iterator of pieces. By the time that it ends or raises, the KV blocks are free.

    `run` holds the engine's scope, in a task of its own. So the scope ends on time whatever its
    reader is doing, and does not depend on the reader ever starting.

    Raises:
        ApiError: if the job was refused, or failed.
    """

    def __init__(self, job: Job, models: Registry, record: Record, timeout: float | None) -> None:
        self.id = record.id
        self.created = int(time.time())
        self.replies = len(job.prompts) * job.sampling.n
        self._job = job
        self._models = models
        self._record = record
        self._seconds = min(job.deadline_seconds or math.inf, timeout or math.inf)
        self._scope = trio.move_on_at(record.arrived + self._seconds)
        self._stopped_by: Stop | None = None
        self._error: ApiError | None = None
        # `_read` is what bounds this channel.
        self._send, self._receive = trio.open_memory_channel[Piece](math.inf)
        self._read = trio.Semaphore(0)

    @property
    def model(self) -> str | None:
        """The served model's id. It is known by the first piece."""
        return self._record.model

    @property
    def usage(self) -> Usage:
        return self._record.stream.usage if self._record.stream else Usage()

    def stop(self, reason: Stop) -> None:
        """End the replies where they stand. This is harmless once they have ended."""
        if not self._scope.cancel_called:
            self._stopped_by = reason
            self._scope.cancel()

    async def run(self) -> None:
        with self._send:
            try:
                with self._scope:
                    await self._generate()
                await self._conclude()
            except Exception as error:
                self._error = api_error(error)
                self._record.fail(self._error)

    async def _generate(self) -> None:
        model = self._models.find(self._job.model)
        self._record.model = model.id
        engine = model.loaded_engine()
        async with engine.generate_batch(self._job.prompts, self._job.sampling) as stream:
            self._record.stream = stream
            unfinished = self.replies
            async for piece in stream:
                self._pass_on(piece)
                unfinished -= piece.finish_reason is not None
                # While the reader lags, the engine merges pieces, and then pauses the replies.
                if unfinished:
                    await self._read.acquire()

    async def _conclude(self) -> None:
        if not self._scope.cancelled_caught:
            self._record.outcome = "completed"
            return
        if self._stopped_by == "shutdown":
            raise ApiError(503, "shutting_down", "the server is shutting down")
        reason = self._stopped_by or "deadline"
        self._record.outcome = "completed" if reason == "too_many_logprobs" else reason
        last_pieces = []
        if stream := self._record.stream:
            stream.cut(reason)
            last_pieces = [piece async for piece in stream]
        if reason == "deadline" and not self.usage.completion_tokens:
            raise ApiError(
                504,
                "deadline_exceeded",
                f"the deadline of {self._seconds:g} s passed before the first token",
            )
        for piece in last_pieces:
            self._pass_on(piece)

    def _pass_on(self, piece: Piece) -> None:
        self._record.note(piece)
        self._send.send_nowait(piece)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        try:
            piece = await self._receive.receive()
        except trio.EndOfChannel:
            raise self._error or StopAsyncIteration from None
        self._read.release()
        return piece

    async def collect(self) -> list[Piece]:
        """Each reply as one piece, in order."""
        parts: list[list[Piece]] = [[] for _ in range(self.replies)]
        logprobs = 0
        async for piece in self:
            parts[piece.index].append(piece)
            # Nothing else in a reply is large enough to threaten the server's memory.
            logprobs += sum(1 + len(token.likeliest) for token in piece.logprobs)
            if logprobs > MAX_COLLECTED_LOGPROBS:
                self.stop("too_many_logprobs")
        return [
            Piece(
                index,
                "".join(piece.text for piece in pieces),
                [token_id for piece in pieces for token_id in piece.token_ids],
                [logprob for piece in pieces for logprob in piece.logprobs],
                pieces[-1].finish_reason,
                pieces[-1].stop_reason,
            )
            for index, pieces in enumerate(parts)
        ]
