"""The models that are served, and the state of each."""

import time
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import structlog
import trio

from tercet_engine import Engine, open_engine
from tercet_server.errors import ApiError
from tercet_server.settings import Settings

logger = structlog.get_logger(__name__)


class Model:
    def __init__(self, settings: Settings) -> None:
        self.id = settings.model_id
        self.created = int(time.time())
        self.adapters = settings.adapters()
        self.engine: Engine | None = None
        self._settings = settings
        self._chat_template = settings.read_chat_template()
        self._stopped = False

    @property
    def state(self) -> Literal["loading", "ready", "stuck", "failed"]:
        if self._stopped:
            return "failed"
        if self.engine is None:
            return "loading"
        # Well before the step timeout, so that a load balancer turns away while there is hope.
        return "stuck" if self.engine.step_seconds > self._settings.step_timeout / 4 else "ready"

    def loaded_engine(self) -> Engine:
        if self.engine is None:
            raise ApiError(503, "model_loading", f"{self.id} is still loading")
        return self.engine

    async def run(self, on_ready: Callable[[], object]) -> None:
        """Load the model, and hold it until cancelled.

        Raises:
            EngineError: if it cannot be loaded, or fails.
        """
        settings, began = self._settings, trio.current_time()
        try:
            async with open_engine(
                settings.model,
                backend=settings.backend,
                device=settings.device,
                dtype=settings.dtype,
                quantize=None if settings.quantize == "none" else settings.quantize,
                speculate=settings.speculate,
                threads=settings.threads,
                max_context=settings.max_context,
                kv_cache_tokens=settings.kv_cache_tokens,
                max_running=settings.max_running,
                max_waiting=settings.max_waiting,
                step_tokens=settings.step_tokens,
                step_timeout=settings.step_timeout,
                default_max_tokens=settings.default_max_tokens,
                chat_template=self._chat_template,
                overlap=settings.overlap,
                random_weights=settings.random_weights,
                lora=self.adapters,
            ) as self.engine:
                on_ready()
                logger.info(
                    "ready",
                    model=self.id,
                    backend=self.engine.backend,
                    max_context=self.engine.max_context,
                    kv_blocks=self.engine.statistics().blocks_total,
                    seconds=round(trio.current_time() - began, 1),
                )
                await trio.sleep_forever()
        finally:
            self._stopped = True


class Served(NamedTuple):
    """What a client can name as its model."""

    model: Model
    adapter: str | None

    @property
    def id(self) -> str:
        return self.adapter or self.model.id


class Registry:
    def __init__(self, settings: Settings) -> None:
        self._models = [Model(settings)]

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models)

    def served(self) -> list[Served]:
        return [Served(model, name) for model in self._models for name in (None, *model.adapters)]

    def find(self, name: str | None) -> Model:
        return self.resolve(name).model

    def resolve(self, name: str | None) -> Served:
        """What is served under this id. With no id, the only model."""
        for served in self.served():
            # A folder's slashes do not survive being typed, or being put in a URL.
            if not name or _segments(name) == _segments(served.id):
                return served
        ids = ", ".join(served.id for served in self.served())
        raise ApiError(
            404, "model_not_found", f"there is no model {name!r:.200}; served: {ids}", "model"
        )


def _segments(name: str) -> list[str]:
    return [part for part in name.strip().split("/") if part not in ("", ".")]
