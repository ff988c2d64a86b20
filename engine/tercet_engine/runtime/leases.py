"""Trio's side of an engine: the live leases, and the reports that feed them."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import trio

from tercet_engine.runtime.commands import Add, Command, Report
from tercet_engine.runtime.lease import CREDIT, Lease
from tercet_engine.types.errors import EngineStoppedError, InvalidRequestError, one_line
from tercet_engine.types.statistics import ReplicaStatus, Statistics

# Summed over all replies. Above this rate readers get several tokens at a time, or a fast model's
# readers would saturate the event loop and take the GIL from the step thread.
_DELIVERIES_PER_SECOND = 2000
_STALL_CHECK_SECONDS = 0.5


class Leases(ABC):
    """Its commands go to a step thread, through `Bridge`, or to several, through `Replicas`."""

    def __init__(self) -> None:
        self._leases: dict[int, Lease] = {}  # by the id of each live request
        self._queued: set[int] = set()  # those that have had no step yet
        self._stop_message: str | None = None
        self._failure: BaseException | None = None
        # Shielded, because leases that are being cancelled still wait for their blocks.
        self._running = trio.CancelScope(shield=True)

    @abstractmethod
    def post(self, command: Command) -> None:
        """Send a command, without waiting."""

    @abstractmethod
    def statistics(self) -> Statistics: ...

    @abstractmethod
    def block_counts(self) -> Mapping[int, int]:
        """How many blocks each running request holds."""

    @property
    @abstractmethod
    def step_seconds(self) -> float: ...

    @asynccontextmanager
    async def lease(self, requests: Sequence[Any]) -> AsyncIterator[Lease]:
        """Run requests until the block exits. By then their blocks are free, however it exited."""
        await trio.lowlevel.checkpoint()
        self.check_running()
        lease = Lease((request.id for request in requests), self.post, self.block_counts)
        self._leases.update((request.id, lease) for request in requests)
        self._queued.update(request.id for request in requests)
        self.post(Add(requests, CREDIT))
        try:
            yield lease
        finally:
            await lease.aclose()

    async def resize(self, count: int) -> None:
        raise InvalidRequestError("this model was loaded without --replicas", "replicas")

    def status(self) -> list[ReplicaStatus]:
        return []

    def check_running(self) -> None:
        if self._stop_message is not None:
            raise EngineStoppedError(self._stop_message)

    def fail(self, error: Exception) -> None:
        """Give every request an error, without waiting for its blocks."""
        self._failure = error
        self._running.cancel()

    def _feed(self, report: Report, streams: int) -> None:
        """`streams` is how many replies are getting tokens."""
        leases, interval = self._leases, streams / _DELIVERIES_PER_SECOND
        for request_id in self._queued.intersection(report.scheduled):
            self._queued.remove(request_id)
            leases[request_id].on_scheduled()
        for request_id, token_id in report.output.tokens.items():
            leases[request_id].on_token(request_id, token_id, interval)
        for output in report.output.outputs:
            leases[output.request_id].on_output(output, interval)
        for request_id in report.freed:
            self._queued.discard(request_id)
            leases.pop(request_id).on_freed(request_id)

    def _end(self) -> None:
        """End every lease, and raise an `EngineStoppedError` if that is for a failure."""
        failure = self._failure
        message = f"the engine failed: {one_line(failure)}" if failure else "the engine has closed"
        self._stop_message = message
        for lease in self._leases.values():
            lease.on_engine_stopped(message)
        self._leases.clear()
        if failure:
            raise EngineStoppedError(message) from failure

    async def _watch_readers(self) -> None:
        while True:
            await trio.sleep(_STALL_CHECK_SECONDS)
            self._check_readers()  # a loop variable here would keep the last lease alive

    def _check_readers(self) -> None:
        for lease in {lease for lease in self._leases.values() if lease.queue_seconds is not None}:
            lease.check_for_stall()
