"""Holds the models: loads and unloads them, and says when the process has to end."""

import gc
from collections.abc import Iterable

import structlog
import trio

from tercet_engine import release_memory
from tercet_server.cli.settings import Settings
from tercet_server.http.errors import ApiError
from tercet_server.models.registry import ModelRegistry
from tercet_server.models.served import ServedModel
from tercet_server.requests.scope import RequestScope

logger = structlog.get_logger(__name__)

_LOADING_THRESHOLD = 200_000  # at the usual one, collections are a fifth of importing torch


class ModelManager:
    def __init__(
        self, settings: Settings, models: ModelRegistry, errands: Iterable[RequestScope]
    ) -> None:
        self.loaded = trio.Event()
        """Set when the first model is ready."""
        self.given_up = trio.Event()
        self._settings = settings
        self._models = models
        self._errands = errands
        self._turn = trio.Lock()  # each load sizes its cache by what the earlier ones have left
        self._freezes = False
        self._thresholds = gc.get_threshold()

    @property
    def is_hopeless(self) -> bool:
        """Whether only a new process can serve again."""
        all_failed = all(model.failure for model in self._models)
        return self.given_up.is_set() or (all_failed and self._settings.admin_key is None)

    async def run(self, *, freeze: bool = False) -> None:
        """`freeze` hides what is loaded from the garbage collector, for the whole process.

        Each full collection would otherwise walk all of torch, and hold up every stream.
        """
        self._freezes = freeze
        if freeze:
            gc.set_threshold(_LOADING_THRESHOLD)
        async with trio.open_nursery() as self._nursery:
            for model in self._models:
                await self._nursery.start(self._hold, model, False)  # in order
            await trio.sleep_forever()

    async def load(self, model: ServedModel) -> None:
        """Returns when it is ready. The load goes on if this is cancelled."""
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
        errands = [errand for errand in self._errands if errand.runs_on(model)]
        for errand in errands:
            errand.stop("unloaded")
        model.close()
        with trio.CancelScope(shield=True):
            for ended in *(errand.ended for errand in errands), model.closed:
                await ended.wait()
            errands.clear()
            await self._release_memory()
        logger.info("unloaded", model=model.id)

    async def _hold(
        self, model: ServedModel, on_request: bool, task_status: trio.TaskStatus[None]
    ) -> None:
        task_status.started()
        await model.run(self._turn, self._on_ready)
        if model.failure is None:
            return
        if on_request and not model.has_loaded:
            self._models.remove(model)
        elif model.has_loaded and not model.settings.has_workers:
            self.given_up.set()  # its thread has hung, or this process has lost the device
        elif all(each.failure for each in self._models):
            if not self.loaded.is_set():
                self.given_up.set()
            elif self.is_hopeless:
                # Long enough for probes and clients to be told, and then for a supervisor to act.
                await trio.sleep(self._settings.drain_timeout)
                self.given_up.set()
        if self.loaded.is_set() and not self.given_up.is_set():
            await self._release_memory()

    def _on_ready(self) -> None:
        if self._freezes and not self.loaded.is_set():
            gc.freeze()
            gc.set_threshold(*self._thresholds)
        self.loaded.set()

    async def _release_memory(self) -> None:
        if self._freezes:
            gc.unfreeze()
        await trio.to_thread.run_sync(release_memory)
        if self._freezes:
            gc.freeze()
