"""Runs an engine on a Trio thread of its own, for `BlockingEngine` and `AsyncioEngine`."""

import atexit
import os
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import trio

from tercet_engine.engine import Engine
from tercet_engine.formats.chat import AnyPrompt
from tercet_engine.opening import open_engine
from tercet_engine.types.errors import EngineStoppedError, leaves
from tercet_engine.types.pieces import Piece
from tercet_engine.types.sampling import Sampling

T = TypeVar("T")


class Call(NamedTuple, Generic[T]):
    ended: Future[T]
    """It is done only when the call's KV blocks are free."""
    cancel: Callable[[], None]


class EngineThread:
    """Any thread may use it, and none of its methods waits but `close`."""

    engine: Engine
    """Once it has `loaded`. Its coroutines must go through `start`."""

    def __init__(self, model: str | os.PathLike[str], options: dict[str, Any]) -> None:
        self.loaded: Future[None] = _running_future()
        self._failure, self._running = "the engine has closed", threading.Event()
        main = partial(self._run, model, options)
        self._thread = threading.Thread(target=trio.run, args=[main], name="tercet", daemon=True)
        self._thread.start()
        self._running.wait()
        atexit.register(self.close)

    def start(self, work: Callable[..., Awaitable[T]], *args: Any, **keywords: Any) -> Call[T]:
        """Run `work(engine, ...)` on Trio's thread."""
        ended: Future[T] = _running_future()
        scope = trio.CancelScope()

        async def run() -> None:
            try:
                with scope:
                    ended.set_result(await work(self.engine, *args, **keywords))
            except Exception as error:
                ended.set_exception(error)
            finally:
                self._give_up(ended)

        def spawn() -> None:
            try:
                self._calls.start_soon(run)
            except RuntimeError:  # the nursery has closed
                self._give_up(ended)

        try:
            self._token.run_sync_soon(spawn)
        except trio.RunFinishedError:
            self._give_up(ended)
        return Call(ended, partial(self.call_soon, scope.cancel))

    def call_soon(self, callback: Callable[[], object]) -> None:
        """On Trio's thread, if that still runs."""
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(callback)

    def close(self) -> None:
        atexit.unregister(self.close)
        self.call_soon(self._scope.cancel)
        self._thread.join()

    async def _run(self, model: str | os.PathLike[str], options: dict[str, Any]) -> None:
        self._token, self._scope = trio.lowlevel.current_trio_token(), trio.CancelScope()
        self._running.set()
        try:
            with self._scope:
                opening = open_engine(model, **options)
                async with opening as self.engine, trio.open_nursery() as self._calls:
                    self.loaded.set_result(None)
                    await trio.sleep_forever()
        except Exception as error:
            self._failure = str(leaves(error)[0])
            if not self.loaded.done():
                self.loaded.set_exception(error)
        self._give_up(self.loaded)

    def _give_up(self, future: Future[Any]) -> None:
        if not future.done():
            future.set_exception(EngineStoppedError(self._failure))


def _running_future() -> Future[Any]:
    """Only Trio's thread can end it, as a running one cannot be cancelled."""
    future = Future[Any]()
    future.set_running_or_notify_cancel()
    return future


async def whole_reply(
    engine: Engine, prompt: AnyPrompt, sampling: Sampling | None, adapter: str | None
) -> Piece:
    if sampling and sampling.n > 1:
        raise ValueError("generate gives one reply: for n above 1, use generate_batch")
    return (await whole_replies(engine, [prompt], sampling, adapter))[0]


async def whole_replies(
    engine: Engine,
    prompts: Sequence[AnyPrompt],
    sampling: Sampling | Sequence[Sampling] | None,
    adapter: str | None,
) -> list[Piece]:
    replies: dict[int, list[Piece]] = {}
    async with engine.generate_batch(prompts, sampling, adapter=adapter) as stream:
        async for piece in stream:
            replies.setdefault(piece.index, []).append(piece)
    return [Piece.joined(replies[index]) for index in sorted(replies)]


async def relay(
    engine: Engine,
    put: Callable[[Piece], object],
    room: trio.Semaphore,
    prompt: AnyPrompt,
    sampling: Sampling | None,
    adapter: str | None,
) -> None:
    """The reader releases `room` for each piece that it takes, which is the backpressure."""
    async with engine.generate(prompt, sampling, adapter=adapter) as stream:
        async for piece in stream:
            put(piece)
            if not piece.finish_reason:
                await room.acquire()
