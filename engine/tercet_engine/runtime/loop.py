"""The step thread: take commands, plan, report, compute. It never waits for a reader."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import NamedTuple, TypeAlias

from tercet_engine.embedding.scheduler import EmbeddingScheduler
from tercet_engine.runtime.recovery import STRIKES, CrashTracker
from tercet_engine.scheduler.scheduler import Scheduler, Statistics
from tercet_engine.types.errors import one_line
from tercet_engine.types.plan import (
    DeviceLostError,
    Failure,
    Output,
    Plan,
    Request,
    Runner,
    WorkersLostError,
)

logger = logging.getLogger(__name__)


class Add(NamedTuple):
    requests: Sequence[Request]
    credit: int


class Grant(NamedTuple):
    request_id: int
    credit: int


class Lagging(NamedTuple):
    request_ids: Sequence[int]


class Release(NamedTuple):
    request_ids: Sequence[int]


class DeviceTask(NamedTuple):
    """A small piece of other work for the device. If it loses the workers, it is done again."""

    run: Callable[[], None]


class Resume(NamedTuple):
    """The workers have been replaced."""

    attach: Callable[[], None]


class Stop(NamedTuple):
    pass


Command: TypeAlias = Add | Grant | Lagging | Release | DeviceTask | Resume | Stop


class Report(NamedTuple):
    """All that happened since the last report, sent just before a step starts or is awaited."""

    outputs: Sequence[Output]
    freed: Sequence[int]
    """Requests that have ended or been released, and whose blocks are now free."""
    starting: Sequence[int]
    """Requests in the step that starts now."""
    busy: bool
    """If not, the thread goes to sleep."""
    statistics: Statistics
    holdings: Mapping[int, int]


class StepLoop:
    """With `overlap`, each step is launched before the one ahead of it is collected."""

    def __init__(
        self,
        scheduler: Scheduler | EmbeddingScheduler,
        runner: Runner,
        inbox: SimpleQueue[Command],
        report: Callable[[Report], None],
        *,
        overlap: bool,
    ) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._inbox = inbox
        self._report = report
        self._overlap = overlap
        self._in_flight: list[Plan] = []  # oldest first
        self._chores: list[DeviceTask] = []
        self._suspects: list[set[int]] = []  # parts of a failed step, still to be retried
        self._suspended = False  # until the workers are replaced
        self._blame = CrashTracker()

    def run(self) -> None:
        """Step until told to stop. An exception from here is the end of the engine."""
        scheduler, busy = self._scheduler, False
        outputs: list[Output] = []
        while self._obey(self._take_commands(wait=not busy)):
            plan, alone = ([], True) if self._suspended else self._plan()
            busy = bool(plan or self._in_flight or self._chores) and not self._suspended
            starting = [chunk.request.id for chunk in plan]
            freed = scheduler.take_freed()
            self._runner.forget(freed)
            if self._blame:
                self._blame.clear([*freed, *(output.request_id for output in outputs)])
            state = scheduler.statistics(), scheduler.holdings()
            self._report(Report(outputs, freed, starting, busy, *state))
            self._in_flight += [plan] if plan else []
            self._do_chores()
            outputs = self._step(plan, self._overlap and not alone) if self._in_flight else []
        self._discard()

    def _take_commands(self, *, wait: bool) -> list[Command]:
        commands = [self._inbox.get()] if wait else []
        return commands + [self._inbox.get() for _ in range(self._inbox.qsize())]

    def _obey(self, commands: list[Command]) -> bool:
        """Whether to go on."""
        for command in commands:
            match command:
                case Add(requests, credit):
                    for request in requests:
                        self._scheduler.add(request, credit)
                case Grant(request_id, credit):
                    self._scheduler.grant(request_id, credit)
                case Lagging(request_ids):
                    for request_id in request_ids:
                        self._scheduler.mark_lagging(request_id)
                case Release(request_ids):
                    for request_id in request_ids:
                        self._scheduler.release(request_id)
                case DeviceTask():
                    self._chores.append(command)
                case Resume(attach):
                    self._suspend()  # an idle thread has not noticed
                    attach()
                    self._suspended = False
                case Stop():
                    return False
        return True

    def _plan(self) -> tuple[Plan, bool]:
        """And whether it must run by itself, so that it is clear whose fault a failure is."""
        while self._suspects:
            if plan := self._scheduler.plan(only=self._suspects.pop()):
                return plan, True
        for request_id in self._blame.doubted():
            if self._in_flight:
                return [], True
            if plan := self._scheduler.plan(only={request_id}, admit=True):
                return plan, True
        return self._scheduler.plan(), False

    def _do_chores(self) -> None:
        try:
            while self._chores and not self._suspended:
                self._chores[0].run()
                del self._chores[0]
        except WorkersLostError:
            self._suspend()

    def _step(self, plan: Plan, run_ahead: bool) -> list[Output]:
        try:
            if plan:
                self._runner.launch(plan)
                if run_ahead and len(self._in_flight) == 1:
                    return []
            result = self._runner.collect()
        except Exception as error:
            return self._recover(error)
        return self._scheduler.commit(self._in_flight.pop(0), result)

    def _recover(self, error: Exception) -> list[Output]:
        """Retry with less. Only a request that fails alone gets an error."""
        request_ids = list({chunk.request.id: None for plan in self._in_flight for chunk in plan})
        try:
            if isinstance(error, DeviceLostError):
                raise error
            self._runner.discard()
        except WorkersLostError:
            failure = Failure(f"the workers failed {STRIKES} times in a step of this request")
            blamed = self._blame.strike(request_ids)
            outputs = [output for each in blamed for output in self._scheduler.fail(each, failure)]
            self._suspend()
            return outputs
        plans = self._roll_back()
        if isinstance(error, MemoryError) and self._scheduler.shrink(plans):
            logger.warning("a step ran out of memory; retrying with half the tokens")
            return []
        if half := len(request_ids) // 2:
            self._suspects += [set(request_ids[half:]), set(request_ids[:half])]
            return []
        logger.error("a request failed in a step of its own", exc_info=error)
        return self._scheduler.fail(request_ids[0], Failure(f"the model failed: {one_line(error)}"))

    def _roll_back(self) -> list[Plan]:
        plans, self._in_flight = self._in_flight, []
        for plan in reversed(plans):
            self._scheduler.rollback(plan)
        return plans

    def _discard(self) -> None:
        with suppress(WorkersLostError):  # then nothing is still being written
            self._runner.discard()

    def _suspend(self) -> None:
        """The cache went with the workers. Requests can still come and go."""
        self._discard()
        self._roll_back()
        self._scheduler.restart()
        self._suspects, self._suspended = [], True
