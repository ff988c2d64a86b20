"""One served model: its engine, from the load to the end."""

import time
from collections.abc import Callable
from typing import Literal

import structlog
import trio

from tercet_engine import Engine, EngineError, open_engine
from tercet_server.cli.settings import ModelSettings
from tercet_server.http.errors import ApiError

logger = structlog.get_logger(__name__)

State = Literal["loading", "ready", "stuck", "recovering", "failed"]

_OURS = {
    "served_name",
    "chat_template",
    "lora",
    "quantize",
}  # the rest go to the engine as they are


class ServedModel:
    def __init__(self, source: str, settings: ModelSettings) -> None:
        self.id = settings.served_name or source
        self.created = int(time.time())
        self.adapters = settings.adapters()
        self.settings = settings
        self.engine: Engine | None = None
        self.has_loaded = False
        self.failure: str | None = None
        self.settled = trio.Event()
        """Set once it is ready, or never will be."""
        self.closed = trio.Event()
        self._source = source
        self._chat_template = settings.read_chat_template()
        self._scope = trio.CancelScope()

    @property
    def state(self) -> State:
        if self.failure is not None:
            return "failed"
        if self.engine is None:
            return "loading"
        if self.engine.recovering:
            return "recovering"
        # Well before the step timeout, so that a load balancer turns away while there is hope.
        return "stuck" if self.engine.step_seconds > self.settings.step_timeout / 4 else "ready"

    def loaded_engine(self) -> Engine:
        if self.failure is not None:
            raise ApiError(503, "model_failed", f"{self.id} has failed: {self.failure}")
        if self.engine is None:
            raise ApiError(503, "model_loading", f"{self.id} is still loading")
        return self.engine

    def close(self) -> None:
        self._scope.cancel()

    async def run(self, turn: trio.Lock, on_ready: Callable[[], object]) -> None:
        """Load it while holding `turn`, and keep it until `close` or a `failure`."""
        try:
            with self._scope:
                async with trio.open_nursery() as nursery, turn:
                    await nursery.start(self._hold)
                    on_ready()
        except* Exception as errors:
            error = errors.exceptions[0]
            logger.error(str(error), model=self.id, exc_info=not isinstance(error, EngineError))
            self.failure = str(error)
        finally:
            self.engine = None
            self.settled.set()
            self.closed.set()

    async def _hold(self, task_status: trio.TaskStatus[None]) -> None:
        settings, began = self.settings, trio.current_time()
        async with open_engine(
            self._source,
            chat_template=self._chat_template,
            lora=self.adapters,
            quantize=None if settings.quantize == "none" else settings.quantize,
            **settings.model_dump(include=set(ModelSettings.model_fields) - _OURS),
        ) as self.engine:
            logger.info(
                "ready",
                model=self.id,
                backend=self.engine.backend,
                max_context=self.engine.max_context,
                kv_blocks=self.engine.statistics().blocks_total,
                seconds=round(trio.current_time() - began, 1),
            )
            self.has_loaded = True
            self.settled.set()
            task_status.started()
            await trio.sleep_forever()
