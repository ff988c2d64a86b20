"""The one place where Trio and the step thread meet.

The thread never touches Trio's channels, which are not thread-safe. Commands go into its inbox,
and a `run_sync_soon` puts each report into the leases' channels.
"""

import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar, cast

import trio

from tercet_engine.runtime.commands import Add, Command, DeviceTask, Report, Stop
from tercet_engine.runtime.lease import CREDIT, Lease
from tercet_engine.runtime.loop import StepLoop
from tercet_engine.runtime.speculation import Speculation
from tercet_engine.scheduler.interface import Runner, SchedulerInterface
from tercet_engine.types.errors import EngineStoppedError, one_line

# Summed over all replies. Above this rate readers get several tokens at a time, or a fast model's
# readers would saturate the event loop and take the GIL from the step thread.
_DELIVERIES_PER_SECOND = 2000
_CHECKS_PER_STEP_TIMEOUT = 8
_STALL_CHECK_SECONDS = 0.5

T = TypeVar("T")


class Bridge:
    """Trio's handle on the step thread."""

    def __init__(
        self,
        scheduler: SchedulerInterface,
        runner: Runner,
        *,
        step_timeout: float,
        overlap: bool = False,
        speculation: Speculation | None = None,
    ) -> None:
        self.statistics = scheduler.statistics()
        self.replies_ended = 0
        self.on_hang: Callable[[Exception], None] = self.fail
        self._block_counts: Mapping[int, int] = {}
        self._step_timeout = step_timeout
        self._token = trio.lowlevel.current_trio_token()
        self._inbox: SimpleQueue[Command] = SimpleQueue()
        self._leases: dict[int, Lease] = {}  # by the id of each live request
        self._device_tasks: set[trio.Event] = set()
        self._step_began: float | None = None  # written by the step thread
        self._stop_message: str | None = None
        self._failure: BaseException | None = None
        # Shielded, because leases that are being cancelled still wait for their blocks.
        self._running = trio.CancelScope(shield=True)
        self._loop = StepLoop(
            scheduler, runner, self._inbox, self._report, overlap=overlap, speculation=speculation
        )

    @property
    def step_seconds(self) -> float:
        began = self._step_began
        return 0.0 if began is None else time.perf_counter() - began

    @asynccontextmanager
    async def lease(self, requests: Sequence[Any]) -> AsyncIterator[Lease]:
        """Run requests until the block exits. By then their blocks are free, however it exited."""
        await trio.lowlevel.checkpoint()
        self.check_running()
        lease = Lease((request.id for request in requests), self.post, lambda: self._block_counts)
        self._leases.update((request.id, lease) for request in requests)
        self.post(Add(requests, CREDIT))
        try:
            yield lease
        finally:
            await lease.aclose()

    def check_running(self) -> None:
        if self._stop_message is not None:
            raise EngineStoppedError(self._stop_message)

    async def run_between_steps(self, work: Callable[[], T]) -> T:
        """Have the step thread do a short piece of work. Once begun, it cannot be cancelled."""
        self.check_running()
        done = trio.Event()
        self.post(task := DeviceTask(work, partial(self._call_soon, done.set)))
        self._device_tasks.add(done)
        try:
            await done.wait()
        finally:
            self._device_tasks.remove(done)
            task.cancelled = True
        self.check_running()
        if task.error:
            raise task.error
        return cast(T, task.result)

    def post(self, command: Command) -> None:
        """Send a command to the step thread, without waiting."""
        if self._stop_message is None:
            self._inbox.put(command)

    async def run(self) -> None:
        """Run the step thread until it is sent `Stop`. Cancellation does not end it.

        Raises:
            EngineStoppedError: if the thread died, or hung and was abandoned.
        """
        # A daemon, so that a hung thread cannot keep the process alive.
        threading.Thread(target=self._run_thread, name="tercet-step", daemon=True).start()
        with self._running:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._watch_steps)
                nursery.start_soon(self._watch_readers)
        self._inbox.put(Stop())  # for a hung thread that comes back
        if self._failure is None:
            self._end_leases("the engine has closed")
            return
        message = f"the engine failed: {one_line(self._failure)}"
        self._end_leases(message)
        raise EngineStoppedError(message) from self._failure

    def fail(self, error: Exception) -> None:
        """Give every request an error, without waiting for the thread."""
        self._failure = error
        self._running.cancel()

    def _run_thread(self) -> None:
        try:
            self._loop.run()
            del self._loop  # free the model now, though the `Engine` may live on
        except BaseException as error:
            self._failure = error
        self._call_soon(self._running.cancel)

    def _report(self, report: Report) -> None:
        """Runs on the step thread."""
        self._step_began = time.perf_counter() if report.busy else None
        self._call_soon(self._deliver, report)

    def _call_soon(self, callback: Callable[..., None], *args: object) -> None:
        with suppress(trio.RunFinishedError):  # an abandoned thread can outlive Trio
            self._token.run_sync_soon(callback, *args)

    def _deliver(self, report: Report) -> None:
        """Runs on Trio's thread. It must not raise: Trio would cancel every task."""
        if self._stop_message is not None:
            return
        self.statistics, self._block_counts = report.statistics, report.block_counts
        for request_id in report.scheduled:
            self._leases[request_id].on_scheduled()
        interval = len(report.outputs) / _DELIVERIES_PER_SECOND
        for output in report.outputs:
            self._leases[output.request_id].on_output(output, interval)
        self.replies_ended += len(report.freed)
        for request_id in report.freed:
            self._leases.pop(request_id).on_freed(request_id)

    def _end_leases(self, message: str) -> None:
        self._stop_message = message
        for lease in self._leases.values():
            lease.on_engine_stopped(message)
        self._leases.clear()
        for done in self._device_tasks:
            done.set()

    async def _watch_readers(self) -> None:
        while True:
            await trio.sleep(_STALL_CHECK_SECONDS)
            self._check_readers()  # a loop variable here would keep the last lease alive

    def _check_readers(self) -> None:
        for lease in {lease for lease in self._leases.values() if lease.queue_seconds is not None}:
            lease.check_for_stall()

    async def _watch_steps(self) -> None:
        # It counts checks rather than seconds, so that a suspended process does not seem hung.
        seen, checks = None, 0
        while True:
            await trio.sleep(self._step_timeout / _CHECKS_PER_STEP_TIMEOUT)
            began = self._step_began
            seen, checks = began, checks + 1 if began is not None and began == seen else 0
            if checks and not checks % _CHECKS_PER_STEP_TIMEOUT:
                self.on_hang(TimeoutError(f"a step took over {self._step_timeout:g} s"))
