"""The one place where Trio and the step thread meet.

The thread never touches Trio's channels, which are not thread-safe. Commands go into its inbox,
and a `run_sync_soon` puts each report into the leases' channels.
"""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TypeVar, cast

import trio

from tercet_engine.runtime.commands import Command, DeviceTask, Report, Stop
from tercet_engine.runtime.leases import Leases
from tercet_engine.runtime.loop import StepLoop
from tercet_engine.runtime.speculation import Speculation
from tercet_engine.scheduler.interface import Runner, SchedulerInterface
from tercet_engine.types.plan import StepOutput
from tercet_engine.types.statistics import Statistics

_CHECKS_PER_STEP_TIMEOUT = 8

T = TypeVar("T")


class Bridge(Leases):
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
        super().__init__()
        self.replies_ended = 0
        self.on_hang: Callable[[Exception], None] = self.fail
        self.on_report: Callable[[Report], Report] = lambda report: report
        """It runs on the step thread, and gives what to deliver. A replica sends tokens from it."""
        self._latest = Report(StepOutput(), (), (), False, scheduler.statistics(), {})
        self._step_timeout = step_timeout
        self._token = trio.lowlevel.current_trio_token()
        self._inbox: SimpleQueue[Command] = SimpleQueue()
        self._device_tasks: set[trio.Event] = set()
        self._step_began: float | None = None  # written by the step thread
        self._loop = StepLoop(
            scheduler, runner, self._inbox, self._report, overlap=overlap, speculation=speculation
        )

    @property
    def step_seconds(self) -> float:
        began = self._step_began
        return 0.0 if began is None else time.perf_counter() - began

    def statistics(self) -> Statistics:
        return self._latest.statistics

    def block_counts(self) -> Mapping[int, int]:
        return self._latest.block_counts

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
        for done in self._device_tasks:
            done.set()
        self._end()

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
        self._call_soon(self._deliver, self.on_report(report))

    def _call_soon(self, callback: Callable[..., None], *args: object) -> None:
        with suppress(trio.RunFinishedError):  # an abandoned thread can outlive Trio
            self._token.run_sync_soon(callback, *args)

    def _deliver(self, report: Report) -> None:
        """Runs on Trio's thread. It must not raise: Trio would cancel every task."""
        if self._stop_message is None:
            self._latest = report
            self.replies_ended += len(report.freed)
            self._feed(report, report.output.replies)

    async def _watch_steps(self) -> None:
        # It counts checks rather than seconds, so that a suspended process does not seem hung.
        seen, checks = None, 0
        while True:
            await trio.sleep(self._step_timeout / _CHECKS_PER_STEP_TIMEOUT)
            began = self._step_began
            seen, checks = began, checks + 1 if began is not None and began == seen else 0
            if checks and not checks % _CHECKS_PER_STEP_TIMEOUT:
                self.on_hang(TimeoutError(f"a step took over {self._step_timeout:g} s"))
