"""Loads and unloads the models, and says when the process has to end."""

import structlog
import trio

from tercet_engine import release_memory
from tercet_server.http.errors import ApiError
from tercet_server.models.registry import ModelRegistry
from tercet_server.models.served import ServedModel

logger = structlog.get_logger(__name__)


class ModelManager:
    """`can_reload` says whether an operator can load a model again after it has failed."""

    def __init__(self, models: ModelRegistry, drain_timeout: float, *, can_reload: bool) -> None:
        self.loaded = trio.Event()
        """Set when the first model is ready."""
        self.given_up = trio.Event()
        """Set when the process should drain and exit with an error."""
        self.load_lock = trio.Lock()
        """One load at a time, as each sizes its KV cache by the memory that is still free."""
        self._models = models
        self._drain_timeout = drain_timeout
        self._can_reload = can_reload

    @property
    def needs_restart(self) -> bool:
        """Whether only a new process can serve again."""
        all_failed = all(model.failure for model in self._models)
        return self.given_up.is_set() or (all_failed and not self._can_reload)

    async def run(self) -> None:
        """Load the models that the server starts with, in order, and hold all until cancelled."""
        async with trio.open_nursery() as self._nursery:
            for model in self._models:
                await self._nursery.start(self._hold, model, False)
            await trio.sleep_forever()

    async def load(self, model: ServedModel) -> None:
        """Returns when it is ready. The load continues if this is cancelled."""
        self._models.add(model)
        with trio.CancelScope(shield=True):
            await self._nursery.start(self._hold, model, True)
        await model.settled.wait()
        if not model.has_loaded:
            problem = model.failure or "it was unloaded before it was ready"
            raise ApiError(400, "load_failed", problem, "model")

    async def unload(self, model: ServedModel) -> None:
        """Returns when its requests have ended, and its memory is back."""
        self._models.remove(model)
        with trio.CancelScope(shield=True):
            await model.aclose()
            await trio.to_thread.run_sync(release_memory)
        logger.info("unloaded", model=model.id)

    async def _hold(
        self, model: ServedModel, by_admin: bool, task_status: trio.TaskStatus[None]
    ) -> None:
        task_status.started()
        await model.run(self.load_lock, on_ready=self.loaded.set)
        if model.failure is None:
            return
        if by_admin and not model.has_loaded:
            self._models.remove(model)
        elif model.has_loaded and not model.settings.has_workers:
            self.given_up.set()  # its step thread has hung, or this process has lost the device
        elif all(each.failure for each in self._models):
            if not self.loaded.is_set():
                self.given_up.set()
            elif self.needs_restart:
                # Stay up for a while, so that health checks and clients can learn why.
                await trio.sleep(self._drain_timeout)
                self.given_up.set()
        if self.loaded.is_set() and not self.given_up.is_set():
            await trio.to_thread.run_sync(release_memory)
