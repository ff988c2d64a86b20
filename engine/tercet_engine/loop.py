"""The step thread: take commands, plan, report, compute. It never waits for a reader."""

import logging
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import NamedTuple, TypeAlias

from tercet_engine.errors import one_line
from tercet_engine.plan import DeviceLostError, Failure, Output, Plan, Request, Runner
from tercet_engine.scheduler import Scheduler, Statistics

logger = logging.getLogger(__name__)


class Add(NamedTuple):
    requests: Sequence[Request]
    credit: int


class Grant(NamedTuple):
    request_id: int
    credit: int


class Release(NamedTuple):
    request_ids: Sequence[int]


class Stop(NamedTuple):
    pass


Command: TypeAlias = Add | Grant | Release | Stop


class Report(NamedTuple):
    """All that happened since the last report, sent just before a step starts."""

    outputs: Sequence[Output]
    released: Sequence[int]
    """Requests whose `Release` is done: their blocks are free."""
    computing: Sequence[int]
    """Requests in the step that starts now. With none, the thread goes to sleep."""
    statistics: Statistics


class StepLoop:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        inbox: SimpleQueue[Command],
        report: Callable[[Report], None],
    ) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._inbox = inbox
        self._report = report
        self._suspects: list[set[int]] = []  # parts of a failed step, still to be retried

    def run(self) -> None:
        """Step until told to stop. An exception from here is the end of the engine."""
        plan: Plan = []
        outputs: list[Output] = []
        while True:
            released: list[int] = []
            for command in self._take_commands(wait=not plan):
                match command:
                    case Add(requests, credit):
                        for request in requests:
                            self._scheduler.add(request, credit)
                    case Grant(request_id, credit):
                        self._scheduler.grant(request_id, credit)
                    case Release(request_ids):
                        for request_id in request_ids:
                            self._scheduler.release(request_id)
                        released += request_ids
                    case Stop():
                        return
            plan = self._plan()
            computing = [chunk.request.id for chunk in plan]
            self._report(Report(outputs, released, computing, self._scheduler.statistics()))
            outputs = self._step(plan) if plan else []

    def _take_commands(self, *, wait: bool) -> list[Command]:
        commands = [self._inbox.get()] if wait else []
        return commands + [self._inbox.get() for _ in range(self._inbox.qsize())]

    def _plan(self) -> Plan:
        while self._suspects:
            if plan := self._scheduler.plan(only=self._suspects.pop()):
                return plan
        return self._scheduler.plan()

    def _step(self, plan: Plan) -> list[Output]:
        try:
            self._runner.launch(plan)
            result = self._runner.collect()
        except DeviceLostError:
            raise
        except Exception as error:
            self._scheduler.rollback(plan)
            return self._recover(plan, error)
        return self._scheduler.commit(plan, result)

    def _recover(self, plan: Plan, error: Exception) -> list[Output]:
        """Retry with less. Only a request that fails alone gets an error."""
        if isinstance(error, MemoryError) and self._scheduler.shrink(plan):
            logger.warning("a step ran out of memory; retrying with half the tokens")
            return []
        request_ids = [chunk.request.id for chunk in plan]
        if half := len(request_ids) // 2:
            self._suspects += [set(request_ids[half:]), set(request_ids[:half])]
            return []
        logger.error("a request failed in a step of its own", exc_info=error)
        self._scheduler.release(request_ids[0])
        return [Output(request_ids[0], (), Failure(f"the model failed: {one_line(error)}"))]
