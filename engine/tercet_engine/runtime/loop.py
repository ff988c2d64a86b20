"""The step thread: take commands, plan, report, compute, commit. It never waits for a reader."""

from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from tercet_engine.runtime import commands
from tercet_engine.runtime.commands import Command, DeviceTask, Report
from tercet_engine.runtime.recovery import Recovery
from tercet_engine.runtime.speculation import Speculation
from tercet_engine.scheduler.interface import AnyPlan, Runner, SchedulerInterface
from tercet_engine.types.plan import StepOutput


class StepLoop:
    """With `overlap`, each step is launched before the previous one is collected."""

    def __init__(
        self,
        scheduler: SchedulerInterface,
        runner: Runner,
        inbox: SimpleQueue[Command],
        report: Callable[[Report], None],
        *,
        overlap: bool,
        speculation: Speculation | None,
    ) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._inbox = inbox
        self._report = report
        self._overlap = overlap
        self._speculation = speculation
        self._in_flight: list[Any] = []  # oldest first
        self._device_tasks: deque[DeviceTask] = deque()
        self._recovery = Recovery(scheduler, runner, self._in_flight)

    def run(self) -> None:
        """Step until told to stop. An exception from here is the end of the engine."""
        scheduler, recovery, busy = self._scheduler, self._recovery, False
        output = StepOutput()
        while self._handle_commands(wait=not busy):
            freed = scheduler.take_freed()
            self._runner.forget(freed)
            if self._speculation:
                self._speculation.forget(freed)
            if recovery.active:
                recovery.note_progress(output, freed)
            plan, isolated = recovery.plan() if recovery.active else (scheduler.plan(), False)
            busy = bool(plan or self._in_flight or self._device_tasks) and not recovery.suspended
            state = scheduler.statistics(), scheduler.block_counts()
            self._report(Report(output, freed, scheduler.request_ids(plan), busy, *state))
            self._in_flight += [plan] if plan else []
            while self._device_tasks and recovery.run_task(self._device_tasks[0]):
                self._device_tasks.popleft()
            overlap = self._overlap and not isolated
            output = self._step(plan, overlap) if self._in_flight else StepOutput()
        recovery.discard_steps()

    def _step(self, plan: AnyPlan, overlap: bool) -> StepOutput:
        try:
            if plan and self._speculation:  # after the report, so that no token waits for a drafter
                plan = self._speculation.add_drafts(self._in_flight)
            if plan:
                self._runner.launch(plan)
                if overlap and len(self._in_flight) == 1:
                    return StepOutput()
            result = self._runner.collect()
        except Exception as error:
            return self._recovery.on_failed_step(error)
        return self._scheduler.commit(self._in_flight.pop(0), result)

    def _handle_commands(self, *, wait: bool) -> bool:
        """Apply all that have arrived. False once told to stop."""
        arrived = [self._inbox.get()] if wait else []
        for command in arrived + [self._inbox.get() for _ in range(self._inbox.qsize())]:
            match command:
                case commands.Add(requests, credit):
                    for request in requests:
                        self._scheduler.add(request, credit)
                case commands.Grant(request_id, credit):
                    self._scheduler.grant(request_id, credit)
                case commands.MarkStalled(request_ids):
                    for request_id in request_ids:
                        self._scheduler.mark_stalled(request_id)
                case commands.Release(request_ids):
                    for request_id in request_ids:
                        self._scheduler.release(request_id)
                    self._recovery.note_progress(StepOutput(), request_ids)
                case commands.Isolate(request_id):
                    self._recovery.isolate(request_id)
                case DeviceTask():
                    self._device_tasks.append(command)
                case commands.Resume(attach):
                    self._recovery.resume(attach)
                    if self._speculation:
                        self._speculation.reset_cache()
                case commands.Stop():
                    return False
        return True
