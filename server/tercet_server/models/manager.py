"""The served models: finds them by name, loads and unloads them, and notices when none is left."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import structlog
import trio

from tercet_engine import Engine, Statistics, release_memory
from tercet_server.http.errors import ApiError, invalid
from tercet_server.models.served import ServedModel
from tercet_server.models.settings import ModelSettings, SettingsError

logger = structlog.get_logger(__name__)

Task = Literal["generate", "embed", "rerank"]


class NameTakenError(SettingsError):
    pass


class ServedName(NamedTuple):
    """What a client can name as its model: a model, or one of its LoRA adapters."""

    model: ServedModel
    adapter: str | None

    @property
    def id(self) -> str:
        return self.adapter or self.model.id


class ModelManager:
    """`can_reload` says whether an operator can load a model again after it has failed."""

    def __init__(
        self,
        sources: Iterable[str],
        settings: ModelSettings,
        drain_timeout: float,
        can_reload: bool,
    ) -> None:
        self.settings = settings
        """The server's own, which a model that is loaded later starts from."""
        self.loaded = trio.Event()
        """Set when the first model is ready."""
        self.given_up = trio.Event()
        """Set when the process should drain and exit with an error."""
        self.load_lock = trio.Lock()
        """One load at a time, as each sizes its KV cache by the memory that is still free."""
        self._drain_timeout = drain_timeout
        self._can_reload = can_reload
        self._models: list[ServedModel] = []
        for source in sources:
            self._add(ServedModel(source, settings.for_later_model() if self._models else settings))

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    def served(self) -> list[ServedName]:
        return [ServedName(m, adapter) for m in self._models for adapter in (None, *m.adapters)]

    def statistics(self) -> dict[str, Statistics]:
        return {model.id: model.engine.statistics() for model in self._models if model.engine}

    def resolve(self, name: str | None, *, task: Task = "generate") -> ServedName:
        """What is served under this id. With no id, the only model, or the only one of its kind."""
        if not name and self._models:
            fitting = [m for m in self._models if m.engine and _main_task(m.engine) == task]
            if task == "rerank" and not fitting:
                fitting = [m for m in self._models if m.engine and m.engine.reranks]
            not_loaded = [m for m in self._models if not m.engine]
            candidates = fitting or not_loaded[:1] or self._models[:1]
            if len(candidates) > 1:
                ids = ", ".join(model.id for model in candidates)
                raise invalid(f"model is needed, as there are several: {ids}", "model")
            return ServedName(candidates[0], None)
        for served in self.served():
            if name and _is_same(name, served.id):
                return served
        ids = ", ".join(served.id for served in self.served()) or "none"
        missing = f"there is no model {name!r:.200}" if name else "there is no model"
        raise ApiError(404, "model_not_found", f"{missing}; served: {ids}", "model")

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
        self._add(model)
        with trio.CancelScope(shield=True):
            await self._nursery.start(self._hold, model, True)
        await model.settled.wait()
        if not model.has_loaded:
            problem = model.failure or "it was unloaded before it was ready"
            raise ApiError(400, "load_failed", problem, "model")

    async def unload(self, model: ServedModel) -> None:
        """Returns when its requests have ended, and its memory is back."""
        self._remove(model)
        with trio.CancelScope(shield=True):
            await model.aclose()
            await trio.to_thread.run_sync(release_memory)
        logger.info("unloaded", model=model.id)

    async def flush(self) -> None:
        """Finish saving prefixes to disk, as the process exits without closing its engines."""
        async with trio.open_nursery() as nursery:
            for model in self._models:
                if model.engine:
                    nursery.start_soon(model.engine.flush)

    def _add(self, model: ServedModel) -> None:
        """It replaces a failed model with the same id."""
        staying = [m for m in self._models if not (m.failure and _is_same(m.id, model.id))]
        names = [name for each in (*staying, model) for name in (each.id, *each.adapters)]
        for index, name in enumerate(names):
            if any(_is_same(name, earlier) for earlier in names[:index]):
                raise NameTakenError(f"the name {name} is taken: each model and adapter needs one")
        self._models = [*staying, model]

    def _remove(self, model: ServedModel) -> None:
        self._models = [each for each in self._models if each is not model]

    async def _hold(
        self, model: ServedModel, by_admin: bool, task_status: trio.TaskStatus[None]
    ) -> None:
        task_status.started()
        await model.run(self.load_lock, on_ready=self.loaded.set)
        if model.failure is None:
            return
        if by_admin and not model.has_loaded:
            self._remove(model)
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


def _main_task(engine: Engine) -> Task:
    return "generate" if engine.generates else "embed" if engine.embeds else "rerank"


def _is_same(name: str, other: str) -> bool:
    """A model's id may be a path, whose slashes change when it is typed or put in a URL."""
    return _segments(name) == _segments(other)


def _segments(name: str) -> list[str]:
    return [part for part in name.strip().split("/") if part not in ("", ".")]
