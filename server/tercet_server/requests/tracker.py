"""Opens each request's scope, and knows the live ones, so that a shutdown can wait for them."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

import trio

from tercet_server.http.access import Caller
from tercet_server.requests.scope import RequestScope, Shared
from tercet_server.requests.stats import RecordSpan, RequestStats
from tercet_server.telemetry.metrics import Metrics

_FLUSH_SECONDS = 2  # for the last events to reach the clients that are still reading


class LiveScopes(set[RequestScope]):
    """A set that can be waited on."""

    def __init__(self) -> None:
        self._waiters = trio.lowlevel.ParkingLot()

    @contextmanager
    def holding(self, scope: RequestScope) -> Iterator[None]:
        self.add(scope)
        try:
            yield
        finally:
            self.remove(scope)
            if not self:
                self._waiters.unpark_all()

    async def wait_until_empty(self) -> None:
        while self:
            await self._waiters.park()


@dataclass(frozen=True, kw_only=True)
class RequestTracker(Shared):
    metrics: Metrics
    record_span: RecordSpan | None
    _live: LiveScopes = field(default_factory=LiveScopes)

    @asynccontextmanager
    async def open(self, route: str, caller: Caller) -> AsyncIterator[RequestScope]:
        """When the block exits, the request's work has been cancelled, has ended, and is logged."""
        stats = RequestStats(self.metrics, route, caller, self.record_span)
        with self._live.holding(scope := RequestScope(stats, self)), stats, scope:
            async with trio.open_nursery() as scope.nursery:
                yield scope
                scope.nursery.cancel_scope.cancel()

    def working(self) -> list[RequestScope]:
        """The requests that are using a model, oldest first."""
        return sorted((s for s in self._live if s.working), key=lambda scope: scope.stats.arrived)

    @property
    def is_idle(self) -> bool:
        return not any(scope.working or len(scope.body) for scope in self._live)

    async def drain(self, seconds: float) -> None:
        """Refuse new work, let the replies run for this long, and end the rest with an error."""
        self.draining.set()
        with trio.move_on_after(seconds):
            await self._live.wait_until_empty()
        for scope in self._live:
            scope.stop("shutdown")
        for scope in self.working():
            await scope.work_ended.wait()
        with trio.move_on_after(_FLUSH_SECONDS):
            await self._live.wait_until_empty()
