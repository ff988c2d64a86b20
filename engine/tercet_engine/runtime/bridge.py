"""The one place where Trio and the step thread meet.

Trio's channels are not thread-safe. So commands go down one channel, which a task drains into the
thread's inbox, and each report comes back in one `run_sync_soon`, which feeds the token channels.
"""

import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from queue import SimpleQueue
from typing import TypeVar

import trio

from tercet_engine.embedding.scheduler import EmbeddingScheduler
from tercet_engine.runtime.lease import CREDIT, Lease
from tercet_engine.runtime.loop import (
    Add,
    Command,
    DeviceTask,
    Report,
    Resume,
    StepLoop,
    Stop,
)
from tercet_engine.runtime.recovery import STRIKES
from tercet_engine.scheduler.scheduler import Scheduler
from tercet_engine.types.errors import (
    EngineStoppedError,
    GenerationError,
    OverloadedError,
    one_line,
)
from tercet_engine.types.plan import Request, Runner, WorkersLostError

# Over all replies. Past this, tokens are merged, or a fast model's readers would fill the event
# loop and take the GIL from the step thread.
_DELIVERIES_A_SECOND = 2000
_WATCHDOG_LOOKS = 8
_LAG_SECONDS = 0.5

T = TypeVar("T")


class Bridge:
    def __init__(
        self,
        scheduler: Scheduler | EmbeddingScheduler,
        runner: Runner,
        *,
        capacity: int,
        step_timeout: float,
        overlap: bool,
    ) -> None:
        self.statistics = scheduler.statistics()
        self.replies_ended = 0
        self.on_hang: Callable[[Exception], None] = self.fail
        self._holdings: Mapping[int, int] = {}
        self._capacity = capacity
        self._step_timeout = step_timeout
        self._token = trio.lowlevel.current_trio_token()
        self._send_command, self._commands = trio.open_memory_channel[Command](math.inf)
        self._inbox: SimpleQueue[Command] = SimpleQueue()
        self._leases: dict[int, Lease] = {}  # by the id of each live request
        self._places_kept = 0
        self._chores: set[trio.Event] = set()
        self._step_began: float | None = None  # written by the step thread
        self._stop_message: str | None = None
        self._failure: BaseException | None = None
        # Shielded, because leases that are being cancelled still need their releases carried.
        self._running = trio.CancelScope(shield=True)
        self._loop = StepLoop(scheduler, runner, self._inbox, self._report, overlap=overlap)

    @property
    def step_seconds(self) -> float:
        began = self._step_began
        return 0.0 if began is None else time.perf_counter() - began

    @asynccontextmanager
    async def lease(
        self, requests: Sequence[Request], *, admitted: bool = False
    ) -> AsyncIterator[Lease]:
        """Run requests until the block exits. By then their blocks are free, however it exited.

        Those that go on with work that was `admitted` before are not refused for want of room.
        """
        await trio.lowlevel.checkpoint()
        self.check_room(0 if admitted else len(requests))
        lease = Lease((request.id for request in requests), self._post, lambda: self._holdings)
        self._leases.update((request.id, lease) for request in requests)
        self._post(Add(requests, CREDIT))
        try:
            yield lease
        finally:
            await lease.aclose()

    @contextmanager
    def keeping_place(self) -> Iterator[None]:
        """For a request that has work to be done before it can take its lease."""
        self.check_room(1)
        self._places_kept += 1
        try:
            yield
        finally:
            self._places_kept -= 1

    async def between_steps(self, work: Callable[[], T]) -> T:
        """Have the step thread do a small piece of work. Once begun, it runs to its end."""
        results: list[T] = []
        errors: list[Exception] = []
        done, tries = trio.Event(), STRIKES

        def run() -> None:
            nonlocal tries
            if tries <= 0:
                return
            try:
                results.append(work())
            except WorkersLostError:
                if not (tries := tries - 1):
                    errors.append(RuntimeError(f"the workers failed {STRIKES} times on its image"))
                    self._call_soon(done.set)
                raise
            except Exception as error:
                errors.append(error)
            self._call_soon(done.set)

        self.check_room(0)
        self._post(DeviceTask(run))
        self._chores.add(done)
        try:
            await done.wait()
        finally:
            self._chores.remove(done)
            tries = 0
        self.check_room(0)
        for error in errors:
            raise GenerationError(f"the model failed: {one_line(error)}") from error
        return results[0]

    def check_room(self, replies: int) -> None:
        if self._stop_message is not None:
            raise EngineStoppedError(self._stop_message)
        # An idle engine takes any request, or one with many replies could never run.
        taken = len(self._leases) + self._places_kept
        if replies and taken and taken + replies > self._capacity:
            raise OverloadedError(
                f"too many requests: the limit is {self._capacity} replies, running and waiting"
            )

    async def run(self) -> None:
        """Run the step thread until `close`. Cancellation does not end it.

        Raises:
            EngineStoppedError: if the thread died, or hung and was abandoned.
        """
        # A daemon, so that a hung thread cannot keep the process alive.
        threading.Thread(target=self._run_thread, name="tercet-step", daemon=True).start()
        with self._running:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._watch_steps)
                nursery.start_soon(self._watch_readers)
                async for command in self._commands:
                    self._inbox.put(command)
        self._inbox.put(Stop())  # for a hung thread that comes back
        if self._failure is None:
            self._stop("the engine has closed")
            return
        message = f"the engine failed: {one_line(self._failure)}"
        self._stop(message)
        raise EngineStoppedError(message) from self._failure

    def close(self) -> None:
        """End the thread after its current step. Requests that are still live get an error."""
        self._post(Stop())

    def fail(self, error: Exception) -> None:
        """Give every request an error, without waiting for the thread."""
        self._failure = error
        self._running.cancel()

    def resume(self, attach: Callable[[], None]) -> None:
        """Have the thread `attach` new workers, and compute the live requests again."""
        self._post(Resume(attach))

    async def _watch_readers(self) -> None:
        while True:
            await trio.sleep(_LAG_SECONDS)
            self._look_for_lag()  # a loop here would keep its last lease alive

    def _look_for_lag(self) -> None:
        for lease in {lease for lease in self._leases.values() if lease.queue_seconds is not None}:
            lease.look_for_lag()

    async def _watch_steps(self) -> None:
        # It counts looks rather than seconds, so a process that was suspended has not hung.
        seen, looks = None, 0
        while True:
            await trio.sleep(self._step_timeout / _WATCHDOG_LOOKS)
            began = self._step_began
            seen, looks = began, looks + 1 if began is not None and began == seen else 0
            if looks and not looks % _WATCHDOG_LOOKS:
                self.on_hang(TimeoutError(f"a step took over {self._step_timeout:g} s"))

    def _post(self, command: Command) -> None:
        if self._stop_message is None:
            self._send_command.send_nowait(command)

    def _stop(self, message: str) -> None:
        self._stop_message = message
        for lease in self._leases.values():
            lease.on_stop(message)
        self._leases.clear()
        for done in self._chores:
            done.set()

    def _run_thread(self) -> None:
        try:
            self._loop.run()
            del self._loop  # the model's memory goes now, though the `Engine` may live on
        except BaseException as error:
            self._failure = error
        self._call_soon(self._running.cancel)

    def _report(self, report: Report) -> None:
        self._step_began = time.perf_counter() if report.busy else None
        self._call_soon(self._deliver, report)

    def _call_soon(self, callback: Callable[..., None], *args: object) -> None:
        with suppress(trio.RunFinishedError):  # an abandoned thread can outlive Trio
            self._token.run_sync_soon(callback, *args)

    def _deliver(self, report: Report) -> None:
        # This must not raise: Trio would cancel every task.
        if self._stop_message is not None:
            return
        self.statistics, self._holdings = report.statistics, report.holdings
        for request_id in report.starting:
            self._leases[request_id].on_computing()
        pause = len(report.outputs) / _DELIVERIES_A_SECOND
        for output in report.outputs:
            self._leases[output.request_id].on_output(output, pause)
        self.replies_ended += len(report.freed)
        for request_id in report.freed:
            self._leases.pop(request_id).on_free(request_id)
