"""The served models: finds them by name, loads and unloads them, and notices when none is left."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

import structlog
import trio

from tercet_engine import Claim, ModelInfo, NotEnoughMemoryError, Statistics
from tercet_server.http.access import Key
from tercet_server.http.errors import ApiError, invalid
from tercet_server.models.served import ServedModel, return_memory
from tercet_server.models.settings import ModelSettings, SettingsError

logger = structlog.get_logger(__name__)


_LATEST = ":latest"  # Ollama's clients add it to a name that has no tag
_HUB_HOST = re.compile(r"^(hf|huggingface)\.co/")


class NameTakenError(SettingsError):
    pass


class ServedName(NamedTuple):
    """What a client can name as its model: a model, or one of its LoRA adapters."""

    model: ServedModel
    adapter: str | None

    @property
    def id(self) -> str:
        return self.adapter or self.model.id

    @property
    def aliases(self) -> list[str]:
        return [] if self.adapter else self.model.settings.aliases


@dataclass(kw_only=True, eq=False)
class ModelManager:
    settings: ModelSettings
    """The server's own, which a model that is loaded later starts from."""
    drain_timeout: float
    can_reload: bool
    """Whether an operator can load a model again after its engine has failed."""
    request_bytes: int
    """The memory that requests may hold, which default KV caches leave free."""
    given_up: trio.Event = field(default_factory=trio.Event)
    """Set when the process should drain and exit with an error."""
    load_lock: trio.Lock = field(default_factory=trio.Lock)
    """One load at a time, in order, so that the room made for one is not taken by another."""
    _models: list[ServedModel] = field(default_factory=list)

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    def served(self, key: Key | None = None) -> list[ServedName]:
        """Whatever their state. With a key, only those that it may use."""
        names = (ServedName(m, adapter) for m in self._models for adapter in (None, *m.adapters))
        return [name for name in names if self._is_open(name, key)]

    def listed(self, key: Key) -> list[ServedName]:
        """Those that take requests. If none does, all, so that a model's card raises its error."""
        served = self.served(key)
        return [each for each in served if each.model.takes_requests] or served

    def shows_base(self, served: ServedName, key: Key) -> bool:
        """A key may be for an adapter alone."""
        return not served.adapter or self._is_open(ServedName(served.model, None), key)

    def statistics(self) -> dict[str, Statistics]:
        return {model.id: model.engine.statistics() for model in self._models if model.engine}

    def resolve(
        self, name: str | None, *, task: str = "chat", key: Key | None = None
    ) -> ServedName:
        """What is served under this name. With none, the only model of its kind.

        The answer depends only on the models that the key may use, so it reveals no other.
        """
        served = self.served(key)
        if found := _named(name.strip(), served) if name else _default(task, served):
            return found
        ids = ", ".join(each.id for each in served if not each.model.failure) or "none"
        if name and key and "*" not in key.settings.models:
            problem = f"this key may not use {name!r:.200}; it may use: {ids}"
            raise ApiError(403, "model_not_allowed", problem, "model")
        missing = f"there is no model {name!r:.200}" if name else "there is no model"
        raise ApiError(404, "model_not_found", f"{missing}; served: {ids}", "model")

    def resolve_id(self, name: str) -> ServedName:
        """For unloading: with an alias of `*`, any typo would name a model."""
        if not _is_same(name, (found := self.resolve(name)).id):
            problem = f"there is no model {name!r:.200}; that is only an alias of {found.id}"
            raise ApiError(404, "model_not_found", problem, "model")
        return found

    @property
    def needs_restart(self) -> bool:
        """Whether only a new process can serve again."""
        all_failed = all(model.failure for model in self._models)
        for_good = any(model.has_failed_for_good for model in self._models)
        return self.given_up.is_set() or (all_failed and for_good and not self.can_reload)

    def add(self, model: ServedModel) -> None:
        """Without loading it. It replaces a failed model with the same id."""
        staying = [m for m in self._models if not (m.failure and _is_same(m.id, model.id))]
        names = [name for each in (*staying, model) for name in (each.id, *each.adapters)]
        for index, name in enumerate(names):
            if any(_is_same(name, earlier) for earlier in names[:index]):
                raise NameTakenError(f"the name {name} is taken: each model and adapter needs one")
        aliases = [alias for each in staying for alias in each.settings.aliases]
        if twice := {*aliases} & {*model.settings.aliases}:
            raise NameTakenError(f"the alias {min(twice)} is taken: two models have it")
        for replaced in {*self._models} - {*staying}:
            replaced.close_nowait()
        self._models = [*staying, model]

    def offered(self, name: str, info: ModelInfo) -> ServedModel | None:
        """A downloaded model, to be added on demand. None if it is served already."""
        if any(
            _is_same(name, known) for m in self._models for known in (m.id, m.source, *m.adapters)
        ):
            return None
        return ServedModel(name, self.settings.for_later_model(on_demand=True), info)

    async def run(self) -> None:
        """Load the models that the server starts with, in order, and hold all until cancelled."""
        async with trio.open_nursery() as self._nursery:
            for model in self._models:
                await self._nursery.start(self._hold, model)
            first = [*self._models]
            for model in first:
                await model.settled.wait()
            if all(model.failure and not model.has_loaded for model in first + self._models):
                self.given_up.set()  # whoever started the server is the one to try again
            await trio.sleep_forever()

    async def load(self, model: ServedModel) -> None:
        """Returns when it is ready. The load continues if this is cancelled."""
        self.add(model)
        with trio.CancelScope(shield=True):
            await self._nursery.start(self._hold, model)
            self._nursery.start_soon(self._drop_if_it_fails_to_load, model, settled := trio.Event())
        await settled.wait()
        if not (model.has_loaded or model.settings.on_demand):
            problem = model.failure or "it was unloaded before it was ready"
            raise ApiError(400, "load_failed", problem, "model")

    async def unload(self, model: ServedModel) -> None:
        """Returns when its requests have ended, and its memory is back."""
        self._remove(model)
        with trio.CancelScope(shield=True):
            await model.aclose()
            await return_memory()
        logger.info("unloaded", model=model.id)

    async def flush(self) -> None:
        """Finish saving prefixes to disk, as the process exits without closing its engines."""
        async with trio.open_nursery() as nursery:
            for model in self._models:
                if model.engine:
                    nursery.start_soon(model.engine.flush)

    async def claim_for(self, model: ServedModel) -> Claim:
        """It leaves room for the models that are not loaded yet, and last for those on demand."""
        later = [m for m in self._models if not (m is model or m.engine or m.has_failed_for_good)]
        staying = [await each.estimate() for each in later if not each.on_demand]
        passing = [await each.estimate() for each in later if each.on_demand]
        return Claim(staying, self.request_bytes, passing)

    def next_to_unload(self, error: NotEnoughMemoryError) -> ServedModel:
        """The least recently used of those that load on demand, and hold memory on its device.

        Raises:
            NotEnoughMemoryError: if unloading all of them would not be enough.
        """
        loaded = [m for m in self._models if m.on_demand and m.holds_memory]
        loaded = [m for m in loaded if m.claim.size[error.device]]
        if not loaded:
            raise error
        if (held := sum(model.claim.size[error.device] for model in loaded)) < error.shortfall:
            problem = f"{error}; unloading other models would free only {held / 2**30:.2f} GiB more"
            raise NotEnoughMemoryError(problem)
        return min(loaded, key=lambda model: (model.is_in_use, model.last_used))

    def _remove(self, model: ServedModel) -> None:
        self._models = [each for each in self._models if each is not model]

    async def _drop_if_it_fails_to_load(self, model: ServedModel, settled: trio.Event) -> None:
        await model.settled.wait()
        if model.failure and not model.has_loaded:
            self._remove(model)
            model.close_nowait()
        settled.set()

    async def _hold(self, model: ServedModel, task_status: trio.TaskStatus[None]) -> None:
        task_status.started()
        await model.run(self)
        if model.failure is None or model not in self._models:
            return
        if not model.settings.has_workers:
            self.given_up.set()  # its step thread has hung, or this process has lost the device
            return
        await return_memory()
        if self.needs_restart:
            # Stay up for a while, so that health checks and clients can learn why.
            await trio.sleep(self.drain_timeout)
            if self.needs_restart:
                self.given_up.set()

    def _is_open(self, served: ServedName, key: Key | None) -> bool:
        if key is None or key.allows([served.id, *served.aliases]):
            return True
        # A name that a request could use, such as one that only an alias's `*` covers.
        names = (name for name in key.settings.models if "*" not in name)
        return any(_named(name, self.served()) == served for name in names)


def _named(name: str, served: list[ServedName]) -> ServedName | None:
    """An id goes before an alias, and a longer alias before a shorter."""
    if by_id := [each for each in served if _is_same(name, each.id)]:
        return by_id[0]
    loose = _HUB_HOST.sub("", name.lower())  # Ollama's names have no case
    if len(alike := [each for each in served if _is_same(loose, each.id.lower())]) == 1:
        return alike[0]
    forms = name[:256], name[:256].removesuffix(_LATEST)
    pairs = ((alias, each) for each in served for alias in each.aliases)
    aliased = [pair for pair in pairs if any(fnmatchcase(form, pair[0]) for form in forms)]
    return max(aliased, key=lambda pair: len(pair[0].strip("*")))[1] if aliased else None


def _default(task: str, served: list[ServedName]) -> ServedName | None:
    served = [each for each in served if not each.adapter] or served
    usable = [each for each in served if each.model.takes_requests]
    candidates = (
        [each for each in usable if (info := each.model.known_info) and info.task == task]
        or [each for each in usable if task in (each.model.capabilities or [])]
        or [each for each in usable if each.model.capabilities is None]
        or [each for each in served if each not in usable][:1]
        or served[:1]
    )
    if len(candidates) > 1:
        ids = ", ".join(each.id for each in candidates)
        raise invalid(f"model is needed, as there are several: {ids}", "model")
    return next(iter(candidates), None)


def _is_same(name: str, other: str) -> bool:
    """A model's id may be a path, whose slashes change when it is typed or put in a URL."""
    return _segments(name) == _segments(other)


def _segments(name: str) -> list[str]:
    return [part for part in name.strip().removesuffix(_LATEST).split("/") if part not in ("", ".")]
