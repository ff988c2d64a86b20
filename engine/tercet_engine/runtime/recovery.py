"""What the step loop does after a step fails, so that only a request that is at fault pays for it.

The step is rolled back. If it ran out of memory, steps are halved while its requests live. If it
crashed the workers, the loop waits for new ones. Otherwise its requests are bisected.
"""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Container
from contextlib import suppress
from dataclasses import dataclass

from tercet_engine.runtime.commands import DeviceTask
from tercet_engine.scheduler.interface import AnyPlan, Runner, SchedulerInterface
from tercet_engine.types.errors import DeviceLostError, GenerationError, WorkersLostError, one_line
from tercet_engine.types.plan import Failure, Output, Plan, StepOutput

logger = logging.getLogger(__name__)

_MAX_CRASHES = 3
_STEPS_BEFORE_DOUBLING = 256  # of the token budget, after running out of memory


@dataclass
class _AllBut:
    excluded: set[int]

    def __contains__(self, request_id: object) -> bool:
        return request_id not in self.excluded


class Recovery:
    """While it is `active`, it makes the plans. It shares `plans`, the steps in flight."""

    def __init__(self, scheduler: SchedulerInterface, runner: Runner, plans: list[AnyPlan]) -> None:
        self.suspended = False
        """Whether the workers are gone. Nothing is computed, but requests can come and go."""
        self._scheduler = scheduler
        self._runner = runner
        self._in_flight = plans
        self._halves: list[set[int]] = []  # of a failed step's requests, still to be retried
        self._crashes = Counter[int]()  # of the workers, in a request's steps since its last output
        self._is_suspects_turn = False
        self._budget: int | None = None
        self._out_of_memory: set[int] = set()  # the requests of the step that lowered it
        self._steps_left = 0  # until `_budget` doubles

    @property
    def active(self) -> bool:
        return bool(self.suspended or self._halves or self._crashes or self._budget)

    def plan(self) -> tuple[AnyPlan, bool]:
        """The next step, and whether it must not overlap, so that a failure is clearly its own."""
        if self.suspended:
            return Plan(), True
        while self._halves:
            if plan := self._scheduler.plan(self._budget, self._halves.pop()):
                return plan, True
        if suspects := [each for each, n in self._crashes.items() if n >= _MAX_CRASHES - 1]:
            return Plan() if self._in_flight else self._plan_apart(suspects), True
        plan = self._scheduler.plan(self._budget)
        self._steps_left -= bool(plan)
        if self._budget and self._steps_left == 0:
            self._set_budget(2 * self._budget)
        return plan, False

    def isolate(self, request_id: int) -> None:
        self._crashes[request_id] = _MAX_CRASHES - 1

    def note_progress(self, step: StepOutput, freed: Collection[int]) -> None:
        for request_id in *freed, *step.tokens, *(output.request_id for output in step.outputs):
            self._crashes.pop(request_id, None)
        self._out_of_memory.difference_update(freed)
        if not self._out_of_memory:
            self._budget = None

    def on_failed_step(self, error: Exception) -> StepOutput:
        """Returns the failure of the request that is to blame, once that is clear."""
        request_ids = list({c.request.id: None for plan in self._in_flight for c in plan})
        try:
            if isinstance(error, DeviceLostError):
                raise error
            self._runner.discard()
        except WorkersLostError:
            self._suspend()
            self._crashes.update(request_ids)
            is_to_blame = len(request_ids) == 1 and self._crashes[request_ids[0]] >= _MAX_CRASHES
            message = f"the workers failed {_MAX_CRASHES} times in a step of this request"
            return self._fail(request_ids[0], message) if is_to_blame else StepOutput()
        tokens = max(sum(each.rows for each in plan) for plan in self._in_flight)
        self._roll_back()
        # A step that was over the budget is one long embedding input, which cannot be halved.
        if isinstance(error, MemoryError) and 1 < tokens <= (self._budget or tokens):
            logger.warning("a step ran out of memory; retrying with half the tokens")
            self._set_budget(tokens // 2)
            self._out_of_memory = set(request_ids)
            return StepOutput()
        if half := len(request_ids) // 2:
            self._halves += [set(request_ids[half:]), set(request_ids[:half])]
            return StepOutput()
        logger.error("a request failed in a step of its own", exc_info=error)
        return self._fail(request_ids[0], f"the model failed: {one_line(error)}")

    def run_task(self, task: DeviceTask) -> bool:
        """False if it has to wait for new workers, and be run again."""
        if self.suspended:
            return False
        try:
            task.result = None if task.cancelled else task.work()
        except WorkersLostError:
            self._suspend()
            task.crashes += 1
            if task.crashes < _MAX_CRASHES:
                return False
            task.error = GenerationError(f"the workers failed {_MAX_CRASHES} times on its image")
        except Exception as error:
            logger.error("a task failed on the device", exc_info=error)
            task.error = GenerationError(f"the model failed: {one_line(error)}")
        task.on_done()
        return True

    def resume(self, attach: Callable[[], None]) -> None:
        self._suspend()  # if the loop was idle, it has not noticed that the old workers died
        attach()
        self.suspended = False

    def discard_steps(self) -> None:
        with suppress(WorkersLostError):  # dead workers write nothing
            self._runner.discard()

    def _plan_apart(self, suspects: list[int]) -> AnyPlan:
        """One more crash would fail these, so each runs alone. The rest get every other step."""
        self._is_suspects_turn = not self._is_suspects_turn
        choices: list[Container[int]] = [{each} for each in suspects]
        choices.insert(len(choices) if self._is_suspects_turn else 0, _AllBut({*suspects}))
        return next(filter(None, (self._scheduler.plan(self._budget, c) for c in choices)), Plan())

    def _suspend(self) -> None:
        self.discard_steps()
        self._roll_back()
        self._scheduler.reset_cache()
        self._halves, self._budget, self.suspended = [], None, True

    def _roll_back(self) -> None:
        while self._in_flight:
            self._scheduler.rollback(self._in_flight.pop())

    def _set_budget(self, tokens: int) -> None:
        self._budget, self._steps_left = tokens, _STEPS_BEFORE_DOUBLING

    def _fail(self, request_id: int, message: str) -> StepOutput:
        live = self._scheduler.release(request_id)
        return StepOutput([Output(request_id, None, Failure(message))] if live else [])
