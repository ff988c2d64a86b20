"""`AsyncioEngine`: the engine for asyncio programs. No other module imports asyncio."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, BinaryIO, Self, TypeVar

import trio

from tercet_engine.engine import Engine
from tercet_engine.engine_thread import Call, EngineThread, relay, whole_replies, whole_reply
from tercet_engine.formats.chat import AnyPrompt, Chat, Message
from tercet_engine.tasks.embedding import Embeddings
from tercet_engine.tasks.reranking import Ranking
from tercet_engine.types.errors import EngineStoppedError
from tercet_engine.types.pieces import Piece
from tercet_engine.types.sampling import Sampling
from tercet_engine.types.speech import Transcript
from tercet_engine.types.statistics import Statistics

T = TypeVar("T")


class AsyncioEngine:
    """Loads a model, with the options of `open_engine`, and keeps it for an `async with` block.

    A task that is cancelled, as by a timeout, ends once its request's KV blocks are free.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._arguments = model, options
        self._opened: EngineThread | None = None

    async def __aenter__(self) -> Self:
        thread = EngineThread(*self._arguments)
        try:
            await asyncio.wrap_future(thread.loaded)
        except BaseException:
            await asyncio.to_thread(thread.close)
            raise
        self._opened = thread
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def generate(
        self, prompt: AnyPrompt, sampling: Sampling | None = None, *, adapter: str | None = None
    ) -> Piece:
        """The whole reply, as one piece. For `n` above 1, use `generate_batch`."""
        return await self._call(whole_reply, prompt, sampling, adapter)

    async def generate_batch(
        self,
        prompts: Sequence[AnyPrompt],
        sampling: Sampling | Sequence[Sampling] | None = None,
        *,
        adapter: str | None = None,
    ) -> list[Piece]:
        """The whole replies, in the order of `Engine.generate_batch`'s indexes."""
        return await self._call(whole_replies, prompts, sampling, adapter)

    async def stream(
        self, prompt: AnyPrompt, sampling: Sampling | None = None, *, adapter: str | None = None
    ) -> AsyncIterator[Piece]:
        """The reply's pieces as they come. Closing the iterator, or dropping it, cancels it.

        One that is kept and no longer read pauses its reply, which then gives way to others.
        """
        pieces, loop = asyncio.Queue[Piece | None](), asyncio.get_running_loop()
        room = trio.Semaphore(1)

        def put(piece: Piece | None) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(pieces.put_nowait, piece)

        # The reader may be cancelled between two pieces, while something else keeps this iterator.
        def cancel_with(reader: "asyncio.Task[Any]") -> None:
            if reader.cancelled():
                call.cancel()

        call = self._thread.start(relay, put, room, prompt, sampling, adapter)
        reader = asyncio.current_task()
        assert reader is not None
        reader.add_done_callback(cancel_with)
        try:
            call.ended.add_done_callback(lambda _: put(None))
            while piece := await pieces.get():
                self._thread.call_soon(room.release)
                yield piece
            call.ended.result()
        finally:
            reader.remove_done_callback(cancel_with)
            await _end(call)

    async def embed(self, inputs: Sequence[str | Sequence[int]], **options: Any) -> Embeddings:
        """See `Engine.embed`."""
        return await self._call(Engine.embed, inputs, **options)

    async def rerank(self, query: str, documents: Sequence[str], **options: Any) -> Ranking:
        """See `Engine.rerank`."""
        return await self._call(Engine.rerank, query, documents, **options)

    async def transcribe(
        self, audio: bytes | str | os.PathLike[str] | BinaryIO, **options: Any
    ) -> Transcript:
        """See `Engine.transcribe`. It calls `on_segment` on the engine's own thread."""
        return await self._call(Engine.transcribe, audio, **options)

    async def tokenize(self, prompt: str | Chat | Sequence[Message], **options: Any) -> list[int]:
        """See `Engine.tokenize`."""
        return await self._call(Engine.tokenize, prompt, **options)

    async def detokenize(self, token_ids: Sequence[int], **options: Any) -> str:
        """See `Engine.detokenize`."""
        return await self._call(Engine.detokenize, token_ids, **options)

    async def statistics(self) -> Statistics:
        """See `Engine.statistics`."""
        return self._thread.engine.statistics()

    async def close(self) -> None:
        """End every call, and unload the model. It is harmless to do this twice."""
        if self._opened:
            await asyncio.to_thread(self._opened.close)

    @property
    def _thread(self) -> EngineThread:
        if self._opened is None:
            raise EngineStoppedError("the model is not loaded: use `async with AsyncioEngine(...)`")
        return self._opened

    async def _call(self, work: Callable[..., Awaitable[T]], *args: Any, **keywords: Any) -> T:
        call = self._thread.start(work, *args, **keywords)
        try:
            return await asyncio.wrap_future(call.ended)
        finally:
            await _end(call)


async def _end(call: Call[Any]) -> None:
    if not call.ended.done():
        call.cancel()
        with suppress(Exception):  # nobody is left to hear how it ended
            await asyncio.wrap_future(call.ended)
