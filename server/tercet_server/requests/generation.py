"""The one generation behind every API: a `GenerationInput` goes in, and pieces come out."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import trio

from tercet_engine import Chat, Engine, Piece, Sampling, Usage
from tercet_server.http.errors import ApiError, api_error, invalid, unsupported
from tercet_server.models.registry import ModelRegistry
from tercet_server.requests.images import ImageFetcher
from tercet_server.requests.scope import RequestScope
from tercet_server.requests.stats import RequestStats

MAX_COLLECTED_LOGPROBS = 250_000


@dataclass(frozen=True, kw_only=True)
class GenerationInput:
    """What each API parses its request into."""

    model: str | None
    prompts: Sequence[str | Sequence[int] | Chat]
    sampling: Sampling
    deadline_seconds: float | None
    params: Mapping[str, str] = field(default_factory=dict)
    """What this API calls the engine's arguments, for errors."""
    image_urls: Sequence[str] = field(default=(), repr=False)
    """Those of its one chat."""

    async def prompts_for(
        self, engine: Engine, images: ImageFetcher
    ) -> Sequence[str | Sequence[int] | Chat]:
        """With their images, which may have to be fetched."""
        if not self.image_urls:
            return self.prompts
        if not engine.sees:
            raise unsupported("an image for this model", self.params.get("messages", "messages"))
        files = await images.read(self.image_urls)
        return [replace(chat, images=files) for chat in self.prompts if isinstance(chat, Chat)]


class Generation(RequestScope):
    """An async iterator of pieces. By the time that it ends or raises, the KV blocks are free.

    `run` holds the engine's scope, in a task of its own. So the scope ends on time whatever its
    reader is doing, and does not depend on the reader ever starting.

    Raises:
        ApiError: if the job was refused, or failed.
    """

    def __init__(
        self,
        job: GenerationInput,
        models: ModelRegistry,
        images: ImageFetcher,
        record: RequestStats,
        timeout: float | None,
    ) -> None:
        super().__init__(models, record, job.deadline_seconds, timeout)
        self.id = record.id
        self.created = int(time.time())
        self.replies = len(job.prompts) * job.sampling.n
        self._job = job
        self._images = images
        self._decided = trio.Event()
        self._error: ApiError | None = None
        # `_read` is what bounds this channel.
        self._send, self._receive = trio.open_memory_channel[Piece](math.inf)
        self._read = trio.Semaphore(0)

    @property
    def model(self) -> str | None:
        """The served model's id. It is known by the first piece."""
        return self.record.model

    @property
    def usage(self) -> Usage:
        return self.record.stream.usage if self.record.stream else Usage()

    async def wait_for_admission(self) -> bool:
        """False if the job was refused, or stopped, before the engine took it."""
        await self._decided.wait()
        return self.record.stream is not None

    async def run(self) -> None:
        with self._send:
            try:
                with self.working():
                    await self._generate()
                if self.scope.cancelled_caught:
                    await self._end_early()
            except Exception as error:
                self._error = api_error(error, self._job.params)
                self.record.fail(self._error)
        self._decided.set()

    async def _generate(self) -> None:
        job = self._job
        model, adapter = self.resolve(job.model)
        engine = model.loaded_engine()
        prompts = await job.prompts_for(engine, self._images)
        async with engine.generate_batch(prompts, job.sampling, adapter=adapter) as stream:
            self.record.stream = stream
            self._decided.set()
            unfinished = self.replies
            async for piece in stream:
                self._pass_on(piece)
                unfinished -= piece.finish_reason is not None
                # While the reader lags, the engine merges pieces, and then pauses the replies.
                if unfinished:
                    await self._read.acquire()

    async def _end_early(self) -> None:
        if self._stopped_by in ("shutdown", "unloaded"):
            raise self.interruption("the end")
        reason = "cancelled" if self._stopped_by == "operator" else self._stopped_by or "deadline"
        last_pieces = []
        if stream := self.record.stream:
            stream.cut(reason)
            last_pieces = [piece async for piece in stream]
        if self._stopped_by in (None, "operator") and not self.usage.completion_tokens:
            raise self.interruption("the first token")
        for piece in last_pieces:
            self._pass_on(piece)

    def _pass_on(self, piece: Piece) -> None:
        self.record.note(piece)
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
        if self._stopped_by == "too_many_logprobs" and self._job.sampling.echo:
            # An evaluation would take part of a prompt's score for the whole.
            limit = f"at most {MAX_COLLECTED_LOGPROBS} logprobs are sent at once, alternatives too"
            raise invalid(f"{limit}: send fewer prompts, or stream them", "logprobs")
        return [Piece.joined(pieces) for pieces in parts]
