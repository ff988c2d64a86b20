"""One served model: its engine, from each load to its end."""

import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Literal

import structlog
import trio

from tercet_engine import (
    Admission,
    Claim,
    Client,
    Engine,
    EngineError,
    Estimate,
    ModelInfo,
    NotEnoughMemoryError,
    estimate_memory,
    inspect_model,
    leaves,
    open_with_claim,
    release_memory,
)
from tercet_server.http.errors import ApiError
from tercet_server.models.settings import ModelSettings

if TYPE_CHECKING:
    from tercet_server.models.manager import ModelManager

logger = structlog.get_logger(__name__)

State = Literal["unloaded", "loading", "ready", "stuck", "recovering", "failed"]

_RETRY_SECONDS = 10  # after a failed load, before a request may start another
_FIRST_PAUSE, _LONGEST_PAUSE = 5, 300  # before a failed load is tried again unasked; it doubles
_ESTIMATE_SECONDS = 15  # another model's load waits for it, and the Hub may not answer


class _Load:
    """From one load of the model to its unload, which waits for the requests that have joined."""

    def __init__(self, idle_timeout: float | None) -> None:
        self.requests = 0
        self.idle_timeout = idle_timeout or math.inf
        self.settled = trio.Event()  # it is ready, or has failed
        self.ended = trio.Event()  # its memory is back


class ServedModel:
    def __init__(self, source: str, settings: ModelSettings, info: ModelInfo | None = None) -> None:
        self.id = settings.served_name or source
        self.created = int(time.time())
        self.options = settings.engine_options()
        self.adapters = list(self.options["lora"])
        self.settings = settings
        self.on_demand = settings.on_demand or settings.idle_timeout is not None
        """Whether it may be unloaded, to be loaded again by the next request."""
        self.engine: Engine | None = None
        self.capabilities = [info.task, *["images"] * info.sees] if info else None
        """Known from its first load on, or from its `info`."""
        self.has_loaded = False
        self.failure: str | None = None
        """Why its last load failed, or its engine."""
        self.claim = Claim()
        self.settled = trio.Event()
        """Set once it takes requests, or its first load has failed."""
        self.last_used = -math.inf
        self._closed = trio.Event()
        self.source = source
        self._users: dict[Callable[[], None], trio.Event] = {}
        self._scope = trio.CancelScope()
        self._joining = _Load(settings.idle_timeout)  # the one that a new request joins
        self._current: _Load | None = None
        self._changed = trio.lowlevel.ParkingLot()
        self._waiting = Admission(settings.max_waiting + (settings.max_running or 1))
        self._retry_at = -math.inf
        self._is_too_large = False
        self._estimate: Estimate | None = None
        self._info, self._inspecting = info, trio.Lock()

    @property
    def has_failed_for_good(self) -> bool:
        return self.failure is not None and self._closed.is_set()

    @property
    def takes_requests(self) -> bool:
        return self.engine is not None or (self.on_demand and self.failure is None)

    @property
    def holds_memory(self) -> bool:
        return self._current is not None and self._current.settled.is_set()

    @property
    def is_in_use(self) -> bool:
        return bool(self._users)

    @property
    def state(self) -> State:
        if self.failure is not None:
            return "failed"
        if self.engine is None:
            is_idle = self.settled.is_set() and (self.holds_memory or self._current is None)
            return "unloaded" if is_idle and not self._users else "loading"
        if self.engine.recovering:
            return "recovering"
        # Well before the step timeout, so that a load balancer can stop sending requests.
        return "stuck" if self.engine.step_seconds > self.settings.step_timeout / 4 else "ready"

    def loaded_engine(self) -> Engine:
        if self.failure is not None:
            if self._is_too_large:  # clients would retry a 503
                raise ApiError(400, "model_too_large", f"{self.id}: {self.failure}", "model")
            raise ApiError(503, "model_failed", f"{self.id} has failed: {self.failure}")
        if self.engine is None:
            raise ApiError(503, "model_loading", f"{self.id} is still loading")
        return self.engine

    def engine_to_describe(self) -> Engine | None:
        """None if it waits to be loaded on demand. If it takes no requests, this raises why."""
        return self.engine if self.takes_requests else self.loaded_engine()

    @asynccontextmanager
    async def use(
        self, client: Client, on_close: Callable[[], None], keep_alive: float | None = None
    ) -> AsyncIterator[Engine]:
        """For a request's work. `aclose` calls `on_close`, and waits for the block to exit."""
        load, may_load = self._joining, self.on_demand and not self._closed.is_set()
        self._users[on_close] = trio.Event()
        load.requests += 1
        if self.on_demand and keep_alive is not None:
            load.idle_timeout = keep_alive
        try:
            is_due = self.failure is None or trio.current_time() >= self._retry_at
            if may_load and is_due and not load.settled.is_set():
                with self._waiting.admit(client, 1) as ticket, ticket.preparing():
                    self._changed.unpark_all()
                    await load.settled.wait()
            yield self.loaded_engine()
        finally:
            load.requests -= 1
            self.last_used = trio.current_time()
            self._users.pop(on_close).set()
            self._changed.unpark_all()

    async def estimate(self) -> Estimate:
        """Of its memory. It is empty if the model cannot be read, which its own load reports."""
        if self._estimate is None:
            with trio.move_on_after(_ESTIMATE_SECONDS), suppress(Exception):
                self._estimate = await estimate_memory(self.source, self.options)
            self._estimate = self._estimate or Estimate()
        return self._estimate

    async def info(self) -> ModelInfo:
        """It is read from the checkpoint if the model has never loaded. Raises a `LoadError`."""
        if self._info is None:
            async with self._inspecting:
                read = partial(
                    inspect_model, self.source, self.options, trio.from_thread.check_cancelled
                )
                self._info = self._info or await trio.to_thread.run_sync(
                    read, abandon_on_cancel=True
                )
        return self._info

    @property
    def known_info(self) -> ModelInfo | None:
        return self._info

    @property
    def seconds_left(self) -> float:
        """Until it is unloaded for being idle, if no request comes."""
        idle = 0 if self.is_in_use else trio.current_time() - self.last_used
        return self._joining.idle_timeout - idle

    async def set_replicas(self, count: int, client: Client) -> None:
        """A later load has that many too. It goes on if the caller is cancelled."""
        if self.state == "unloaded" and self.options["replicas"]:
            self.options["replicas"] = count
            return
        with trio.CancelScope(shield=True):
            async with self.use(client, lambda: None) as engine:
                await engine.set_replicas(count)
            self.options["replicas"] = count

    async def unload_when_idle(self) -> None:
        """If it is on demand. This waits for the unload only if no request is using it."""
        if self.on_demand and (load := self._current):
            load.idle_timeout = 0
            self._changed.unpark_all()
            if not load.requests:
                await self.give_way()

    async def give_way(self) -> None:
        """Unload it once its live requests have ended. Later ones wait for the next load."""
        if load := self._current:
            self._end_joining(load)
            await load.ended.wait()

    def close_nowait(self) -> None:
        for on_close in self._users:
            on_close()
        self._scope.cancel()

    async def aclose(self) -> None:
        """Returns when its requests have ended, and its engine or its load has stopped."""
        self.close_nowait()
        for ended in *self._users.values(), self._closed:
            await ended.wait()

    async def run(self, manager: "ModelManager") -> None:
        """Load it whenever it is wanted, until `aclose` or until its engine fails."""
        try:
            with self._scope:
                may_reload = self.settings.on_demand or await self._load_and_hold(manager)
                self.settled.set()
                pause: float = _FIRST_PAUSE
                while may_reload:
                    # A model that looks failed may get no request, so it cannot wait for one.
                    with trio.move_on_after(pause if self.failure else math.inf):
                        while not (self.on_demand and self._joining.requests):
                            await self._changed.park()
                    may_reload = await self._load_and_hold(manager)
                    pause = min(2 * pause, _LONGEST_PAUSE) if self.failure else _FIRST_PAUSE
        finally:
            for event in self.settled, self._joining.settled, self._closed:
                event.set()

    async def _load_and_hold(self, manager: "ModelManager") -> bool:
        """Load it, and keep it while it is wanted. Returns whether it may be loaded again."""
        self._current = load = self._joining
        try:
            try:
                async with trio.open_nursery() as nursery, manager.load_lock:
                    await nursery.start(self._hold, load, manager)
            except* Exception as group:
                self._fail(leaves(group))
            finally:
                self.engine, has_run = None, load.settled.is_set()
                load.settled.set()
                self._end_joining(load)
            if self.on_demand or not has_run:
                await return_memory()
        finally:
            self._current = None
            load.ended.set()
        return not (self.failure and has_run)

    def _fail(self, errors: list[BaseException]) -> None:
        for error in errors:
            unforeseen = not isinstance(error, EngineError)
            logger.error(str(error), model=self.id, exc_info=unforeseen and error)
        self.failure = "; ".join(map(str, errors))
        self._is_too_large = isinstance(errors[0], NotEnoughMemoryError)
        self._retry_at = trio.current_time() + _RETRY_SECONDS

    async def _hold(
        self, load: _Load, manager: "ModelManager", task_status: trio.TaskStatus[None]
    ) -> None:
        began, is_retry = trio.current_time(), self.failure is not None
        while True:
            self.claim = await manager.claim_for(self)
            try:
                async with open_with_claim(self.source, self.options, self.claim) as engine:
                    self._announce(engine, trio.current_time() - began)
                    load.settled.set()
                    task_status.started()
                    await self._until_unwanted(load)
                    self.engine = None
                logger.info("unloaded", model=self.id)
                return
            except NotEnoughMemoryError as error:
                other = manager.next_to_unload(error)
            # A broken model would otherwise unload a healthy one at each retry.
            if is_retry and not load.requests and (self.on_demand or not self._is_too_large):
                if self.on_demand:
                    self.failure = None  # it can fit, but no request has asked another to give way
                task_status.started()
                return
            await other.give_way()

    def _announce(self, engine: Engine, seconds: float) -> None:
        self.engine, self.capabilities = engine, [*engine.capabilities]
        self._info, self.has_loaded = engine.info, True
        self.failure = self._estimate = None  # its weights may have been downloaded since
        self.last_used = trio.current_time()
        self.settled.set()
        logger.info(
            "ready",
            model=self.id,
            backend=engine.backend,
            dtype=engine.dtype,
            quantize=self.options["quantize"],
            weights_mib=round(engine.weight_bytes / 2**20, 1),
            kv_cache_mib=round(engine.kv_cache_bytes / 2**20, 1),
            kv_blocks=engine.statistics().blocks_total,
            max_context=engine.max_context,
            chat_format=engine.chat_format,
            seconds=round(seconds, 1),
        )

    async def _until_unwanted(self, load: _Load) -> None:
        while load.requests or self._joining is load:
            idle_at = math.inf if load.requests else self.last_used + load.idle_timeout
            if trio.current_time() >= idle_at:
                break
            with trio.move_on_at(idle_at):
                await self._changed.park()
        self._end_joining(load)

    def _end_joining(self, load: _Load) -> None:
        if self._joining is load:
            self._joining = _Load(self.settings.idle_timeout)
            self._changed.unpark_all()


async def return_memory() -> None:
    """Give freed memory back to the system. It is never worth failing for."""
    try:
        await trio.to_thread.run_sync(release_memory)
    except Exception as error:
        logger.warning("could not release memory", error=repr(error))
