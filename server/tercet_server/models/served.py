"""One served model: its engine, from the load to the end."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import structlog
import trio

from tercet_engine import Engine, EngineError, open_engine
from tercet_engine.types.errors import leaves
from tercet_server.http.errors import ApiError
from tercet_server.models.settings import ModelSettings

logger = structlog.get_logger(__name__)

State = Literal["loading", "ready", "stuck", "recovering", "failed"]


class ServedModel:
    def __init__(self, source: str, settings: ModelSettings) -> None:
        self.id = settings.served_name or source
        self.created = int(time.time())
        self._options = settings.engine_options()
        self.adapters = list(self._options["lora"])
        self.settings = settings
        self.engine: Engine | None = None
        self.has_loaded = False
        self.failure: str | None = None
        self.settled = trio.Event()
        """Set once it is ready, or never will be."""
        self._closed = trio.Event()
        self._source = source
        self._users: dict[Callable[[], None], trio.Event] = {}
        self._began = time.monotonic()
        self._scope = trio.CancelScope()

    @property
    def state(self) -> State:
        if self.failure is not None:
            return "failed"
        if self.engine is None:
            return "loading"
        if self.engine.recovering:
            return "recovering"
        # Well before the step timeout, so that a load balancer can stop sending requests.
        return "stuck" if self.engine.step_seconds > self.settings.step_timeout / 4 else "ready"

    def loaded_engine(self) -> Engine:
        if self.failure is not None:
            raise ApiError(503, "model_failed", f"{self.id} has failed: {self.failure}")
        if self.engine is None:
            raise ApiError(503, "model_loading", f"{self.id} is still loading")
        return self.engine

    @contextmanager
    def use(self, on_unload: Callable[[], None]) -> Iterator[Engine]:
        """For a request's work. An unload calls `on_unload`, and waits for the block to exit."""
        self._users[on_unload] = trio.Event()
        try:
            yield self.loaded_engine()
        finally:
            self._users.pop(on_unload).set()

    async def aclose(self) -> None:
        """Returns when its requests have ended, and its engine or its load has stopped."""
        for on_unload in self._users:
            on_unload()
        self._scope.cancel()
        for ended in *self._users.values(), self._closed:
            await ended.wait()

    async def run(self, load_lock: trio.Lock, on_ready: Callable[[], object]) -> None:
        """Load it while holding the lock, and keep it until `aclose` or a failure."""
        try:
            with self._scope:
                async with trio.open_nursery() as nursery, load_lock:
                    await nursery.start(self._hold)
                    on_ready()
        except* Exception as group:
            for error in leaves(group):
                unforeseen = not isinstance(error, EngineError)
                logger.error(str(error), model=self.id, exc_info=unforeseen and error)
            self.failure = "; ".join(map(str, leaves(group)))
        finally:
            self.engine = None
            self.settled.set()
            self._closed.set()

    async def _hold(self, task_status: trio.TaskStatus[None]) -> None:
        async with open_engine(self._source, **self._options) as self.engine:
            logger.info(
                "ready",
                model=self.id,
                backend=self.engine.backend,
                max_context=self.engine.max_context,
                kv_blocks=self.engine.statistics().blocks_total,
                seconds=round(time.monotonic() - self._began, 1),
            )
            self.has_loaded = True
            self.settled.set()
            task_status.started()
            await trio.sleep_forever()
