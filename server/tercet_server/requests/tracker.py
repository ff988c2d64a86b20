"""What the routes share: the models, the live generations, and the way that they all end."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Generic, TypeVar

import trio

from tercet_engine import Engine, EngineError
from tercet_server.cli.settings import Settings
from tercet_server.http.errors import api_error
from tercet_server.models.manager import ModelManager
from tercet_server.models.registry import ModelRegistry
from tercet_server.requests.generation import Generation, GenerationInput
from tercet_server.requests.images import ImageFetcher
from tercet_server.requests.scope import RequestScope
from tercet_server.requests.stats import RequestStats
from tercet_server.requests.store import ResponseStore
from tercet_server.telemetry.metrics import Metrics

_FAREWELL_SECONDS = 2  # for last events to reach the clients that still read

T = TypeVar("T")


class Live(Generic[T]):
    """The things whose blocks have not yet exited."""

    def __init__(self) -> None:
        self._members: set[T] = set()
        self._waiters = trio.lowlevel.ParkingLot()

    def __iter__(self) -> Iterator[T]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def add(self, member: T) -> None:
        self._members.add(member)

    def remove(self, member: T) -> None:
        self._members.remove(member)
        if not self._members:
            self._waiters.unpark_all()

    @contextmanager
    def holding(self, member: T) -> Iterator[T]:
        self.add(member)
        try:
            yield member
        finally:
            self.remove(member)

    async def wait_until_empty(self) -> None:
        while self._members:
            await self._waiters.park()


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.models = ModelRegistry(settings)
        self.metrics = Metrics(self.models)
        self.images = ImageFetcher(settings.allow_image_urls, settings.max_body_bytes)
        self.store = ResponseStore(settings.store_bytes, settings.store_seconds)
        self.draining = trio.Event()
        self.parsers = trio.CapacityLimiter(2)
        """For large requests. They need the GIL, so more threads would only starve the others."""
        self.errands: Live[RequestScope] = Live()
        self.keeper = ModelManager(settings, self.models, self.errands)
        self._requests: Live[RequestStats] = Live()

    @contextmanager
    def request(self, route: str) -> Iterator[RequestStats]:
        """Account for a request, and hold up the server's exit, until the block exits."""
        record = RequestStats(self.metrics, route)
        with self._requests.holding(record), record:
            yield record

    def is_idle(self) -> bool:
        return not self._requests

    def generate(
        self, job: GenerationInput, nursery: trio.Nursery, record: RequestStats
    ) -> Generation:
        """Start a generation that the request's nursery owns."""
        generation = Generation(
            job, self.models, self.images, record, self.settings.request_timeout
        )
        self._begin(generation)
        nursery.start_soon(self._run, generation)
        return generation

    @contextmanager
    def engine(
        self,
        model: str | None,
        record: RequestStats,
        seconds: float | None,
        params: Mapping[str, str],
        embeds: bool,
    ) -> Iterator[Engine]:
        """For work that has one answer. A deadline or a shutdown ends the block with an error."""
        errand = RequestScope(self.models, record, seconds, self.settings.request_timeout)
        self._begin(errand)
        try:
            with errand.working():
                yield errand.resolve(model, embeds=embeds).model.loaded_engine()
        except EngineError as error:
            raise api_error(error, params) from None
        finally:
            self._end(errand)
        if errand.scope.cancelled_caught:
            raise errand.interruption("the answer")

    async def drain(self, seconds: float) -> None:
        """Refuse new work, let the replies run for this long, and end the rest with an error."""
        self.draining.set()
        with trio.move_on_after(seconds) as patience:
            await self._requests.wait_until_empty()
        if patience.cancelled_caught:
            for errand in self.errands:
                errand.stop("shutdown")
            await self.errands.wait_until_empty()
            with trio.move_on_after(_FAREWELL_SECONDS):
                await self._requests.wait_until_empty()

    def _begin(self, errand: RequestScope) -> None:
        if self.draining.is_set():
            errand.stop("shutdown")
        self.errands.add(errand)

    def _end(self, errand: RequestScope) -> None:
        self.errands.remove(errand)
        errand.ended.set()

    async def _run(self, generation: Generation) -> None:
        try:
            await generation.run()
        finally:
            self._end(generation)
