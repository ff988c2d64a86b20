"""`BlockingEngine`: the engine for scripts and notebooks, with no `await`."""

import atexit
import os
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Self, TypeVar

import trio

from tercet_engine.engine import Engine
from tercet_engine.formats.chat import Prompt
from tercet_engine.opening import open_engine
from tercet_engine.tasks.embedding import Embeddings
from tercet_engine.tasks.reranking import Ranking
from tercet_engine.types.errors import EngineStoppedError, leaves
from tercet_engine.types.pieces import Piece
from tercet_engine.types.sampling import Sampling

T = TypeVar("T")


class BlockingEngine:
    """Loads a model, with the options of `open_engine`, and keeps it until `close` or exit.

    Trio runs in a thread of its own, so this works beside a notebook's asyncio loop, and any thread
    may call it. Ctrl-C cancels a call, and frees its KV blocks.
    """

    _engine: Engine

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._failure = "the engine has closed"
        self._running, self._loaded = threading.Event(), Future[None]()
        main = partial(self._run, model, options)
        self._thread = threading.Thread(target=trio.run, args=[main], name="tercet", daemon=True)
        self._thread.start()
        self._running.wait()
        atexit.register(self.close)
        try:
            self._loaded.result()
        except BaseException:
            self.close()
            raise

    def generate(
        self, prompt: Prompt, sampling: Sampling | None = None, *, adapter: str | None = None
    ) -> Piece:
        """The whole reply, as one piece. For `n` above 1, use `generate_batch`."""
        if sampling and sampling.n > 1:
            raise ValueError("generate gives one reply: for n above 1, use generate_batch")
        return self.generate_batch([prompt], sampling, adapter=adapter)[0]

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling | None = None,
        *,
        adapter: str | None = None,
    ) -> list[Piece]:
        """The whole replies, in the order of `Engine.generate_batch`'s indexes."""

        async def collect() -> list[Piece]:
            replies: dict[int, list[Piece]] = {}
            async with self._engine.generate_batch(prompts, sampling, adapter=adapter) as stream:
                async for piece in stream:
                    replies.setdefault(piece.index, []).append(piece)
            return [Piece.joined(replies[index]) for index in sorted(replies)]

        return self._call(collect)

    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, *, adapter: str | None = None
    ) -> Iterator[Piece]:
        """The reply's pieces as they come. Closing the iterator, or dropping it, cancels it."""
        pieces = SimpleQueue[Piece | None]()

        async def relay() -> None:
            async with self._engine.generate(prompt, sampling, adapter=adapter) as stream:
                async for piece in stream:
                    pieces.put(piece)

        with self._started(relay) as ended:
            ended.add_done_callback(lambda _: pieces.put(None))
            yield from iter(pieces.get, None)
            ended.result()

    def embed(self, inputs: Sequence[str | Sequence[int]], **options: Any) -> Embeddings:
        """See `Engine.embed`."""
        return self._call(partial(self._engine.embed, inputs, **options))

    def rerank(self, query: str, documents: Sequence[str], **options: Any) -> Ranking:
        """See `Engine.rerank`."""
        return self._call(partial(self._engine.rerank, query, documents, **options))

    def close(self) -> None:
        """End every call, and unload the model. It is harmless to do this twice."""
        atexit.unregister(self.close)
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._scope.cancel)
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def _run(self, model: str | os.PathLike[str], options: dict[str, Any]) -> None:
        self._token, self._scope = trio.lowlevel.current_trio_token(), trio.CancelScope()
        self._running.set()
        try:
            with self._scope:
                opening = open_engine(model, **options)
                async with opening as self._engine, trio.open_nursery() as self._calls:
                    self._loaded.set_result(None)
                    await trio.sleep_forever()
        except Exception as error:
            self._failure = str(leaves(error)[0])
            if not self._loaded.done():
                self._loaded.set_exception(error)

    def _call(self, work: Callable[[], Awaitable[T]]) -> T:
        with self._started(work) as ended:
            return ended.result()

    @contextmanager
    def _started(self, work: Callable[[], Awaitable[T]]) -> Iterator[Future[T]]:
        """Run `work` on Trio's thread, until it ends or the block exits."""
        ended, scope = Future[T](), trio.CancelScope()

        async def run() -> None:
            try:
                with scope:
                    ended.set_result(await work())
            except Exception as error:
                ended.set_exception(error)
            finally:
                stop()

        def start() -> None:
            try:
                self._calls.start_soon(run)
            except RuntimeError:  # the nursery has closed
                stop()

        def stop() -> None:
            if not ended.done():
                ended.set_exception(EngineStoppedError(self._failure))

        try:
            self._token.run_sync_soon(start)
        except trio.RunFinishedError:
            stop()
        try:
            yield ended
        finally:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(scope.cancel)
