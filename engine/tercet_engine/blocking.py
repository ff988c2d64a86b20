"""`BlockingEngine`: the engine for scripts and notebooks, with no `await`."""

import os
from collections.abc import Awaitable, Callable, Generator, Sequence
from queue import SimpleQueue
from typing import Any, BinaryIO, Self, TypeVar

import trio

from tercet_engine.engine import Engine
from tercet_engine.engine_thread import EngineThread, relay, whole_replies, whole_reply
from tercet_engine.formats.chat import AnyPrompt, Chat, Message
from tercet_engine.tasks.embedding import Embeddings
from tercet_engine.tasks.reranking import Ranking
from tercet_engine.types.pieces import Piece
from tercet_engine.types.sampling import Sampling
from tercet_engine.types.speech import Transcript
from tercet_engine.types.statistics import Statistics

T = TypeVar("T")


class BlockingEngine:
    """Loads a model, with the options of `open_engine`, and keeps it until `close` or exit.

    Trio runs in a thread of its own, so this works beside a notebook's asyncio loop, and any thread
    may call it. Ctrl-C cancels a call, and frees its KV blocks.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._thread = EngineThread(model, options)
        try:
            self._thread.loaded.result()
        except BaseException:
            self.close()
            raise
        self.info = self._thread.engine.info
        """What its checkpoint is."""

    def generate(
        self, prompt: AnyPrompt, sampling: Sampling | None = None, *, adapter: str | None = None
    ) -> Piece:
        """The whole reply, as one piece. For `n` above 1, use `generate_batch`."""
        return self._call(whole_reply, prompt, sampling, adapter)

    def generate_batch(
        self,
        prompts: Sequence[AnyPrompt],
        sampling: Sampling | Sequence[Sampling] | None = None,
        *,
        adapter: str | None = None,
    ) -> list[Piece]:
        """The whole replies, in the order of `Engine.generate_batch`'s indexes."""
        return self._call(whole_replies, prompts, sampling, adapter)

    def stream(
        self, prompt: AnyPrompt, sampling: Sampling | None = None, *, adapter: str | None = None
    ) -> Generator[Piece, None, None]:
        """The reply's pieces as they come. Closing the iterator, or dropping it, cancels it."""
        pieces, room = SimpleQueue[Piece | None](), trio.Semaphore(1)
        call = self._thread.start(relay, pieces.put, room, prompt, sampling, adapter)
        try:
            call.ended.add_done_callback(lambda _: pieces.put(None))
            for piece in iter(pieces.get, None):
                self._thread.call_soon(room.release)
                yield piece
            call.ended.result()
        finally:
            call.cancel()

    def embed(self, inputs: Sequence[str | Sequence[int]], **options: Any) -> Embeddings:
        """See `Engine.embed`."""
        return self._call(Engine.embed, inputs, **options)

    def rerank(self, query: str, documents: Sequence[str], **options: Any) -> Ranking:
        """See `Engine.rerank`."""
        return self._call(Engine.rerank, query, documents, **options)

    def transcribe(
        self, audio: bytes | str | os.PathLike[str] | BinaryIO, **options: Any
    ) -> Transcript:
        """See `Engine.transcribe`. It calls `on_segment` on the engine's own thread."""
        return self._call(Engine.transcribe, audio, **options)

    def tokenize(self, prompt: str | Chat | Sequence[Message], **options: Any) -> list[int]:
        """See `Engine.tokenize`."""
        return self._call(Engine.tokenize, prompt, **options)

    def detokenize(self, token_ids: Sequence[int], **options: Any) -> str:
        """See `Engine.detokenize`."""
        return self._call(Engine.detokenize, token_ids, **options)

    def statistics(self) -> Statistics:
        """See `Engine.statistics`."""
        return self._thread.engine.statistics()

    def close(self) -> None:
        """End every call, and unload the model. It is harmless to do this twice."""
        self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, work: Callable[..., Awaitable[T]], *args: Any, **keywords: Any) -> T:
        call = self._thread.start(work, *args, **keywords)
        try:
            return call.ended.result()
        finally:
            call.cancel()
