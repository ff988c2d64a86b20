"""The scheduler of an encoder. An input takes one step, and needs no KV cache."""

from collections.abc import Container, Sequence
from itertools import count

from tercet_engine.scheduler.fair_queue import FairQueue
from tercet_engine.scheduler.interface import SchedulerInterface
from tercet_engine.types.encoding import EncoderRequest, QueuedInput
from tercet_engine.types.plan import Failure, Output, StepOutput
from tercet_engine.types.statistics import Statistics


class EncoderScheduler(SchedulerInterface):
    """Its steps do not overlap."""

    def __init__(self, step_tokens: int) -> None:
        self._step_tokens = step_tokens
        self._live: dict[int, QueuedInput] = {}  # in order of arrival
        self._waiting = FairQueue[QueuedInput]()
        self._arrivals = count()
        self._in_flight: list[QueuedInput] = []
        self._freed: list[int] = []
        self._steps = self._prompt_tokens = 0

    def add(self, request: EncoderRequest, credit: int) -> None:
        self._live[request.id] = entry = QueuedInput(request, next(self._arrivals))
        self._waiting.add(entry)

    def grant(self, request_id: int, credit: int) -> None:
        """A request has one output, so it never waits for its reader."""

    def mark_stalled(self, request_id: int) -> None:
        """A request holds nothing between steps, so there is nothing to preempt."""

    def release(self, request_id: int) -> bool:
        if self._waiting.get(request_id):
            del self._waiting[request_id]
        if live := bool(self._live.pop(request_id, None)):
            self._freed.append(request_id)
        return live

    def take_freed(self) -> list[int]:
        freed, self._freed = self._freed, []
        return freed

    def plan(
        self, token_budget: int | None = None, only: Container[int] | None = None
    ) -> list[QueuedInput]:
        budget = min(self._step_tokens, token_budget or self._step_tokens)
        plan: list[QueuedInput] = []
        in_turn = iter(lambda: self._waiting.first({}, ()), None)
        for entry in in_turn if only is None else [e for i, e in self._live.items() if i in only]:
            budget -= entry.rows
            if plan and budget < 0:  # an input cannot be chunked, so the first always goes
                break
            self._waiting.charge(entry.request.client, entry.rows)
            del self._waiting[entry.request.id]
            plan.append(entry)
        self._in_flight = plan
        return plan

    def commit(
        self, plan: Sequence[QueuedInput], result: Sequence[Sequence[float] | Failure]
    ) -> StepOutput:
        self._in_flight = []
        self._steps += 1
        self._prompt_tokens += sum(entry.rows for entry in plan)
        outputs = [
            Output(entry.request.id, each, each if isinstance(each, Failure) else "stop")
            for entry, each in zip(plan, result, strict=True)
            if self.release(entry.request.id)
        ]
        return StepOutput(outputs)

    def rollback(self, plan: Sequence[QueuedInput]) -> None:
        self._in_flight = []
        for entry in plan:
            if entry.request.id in self._live:
                self._waiting.add(entry)

    def reset_cache(self) -> None:
        """There is no cache to lose."""

    def block_counts(self) -> dict[int, int]:
        return {entry.request.id: 0 for entry in self._in_flight}

    def statistics(self) -> Statistics:
        running, waiting = len(self._in_flight), len(self._live) - len(self._in_flight)
        return Statistics(running, waiting, steps=self._steps, prompt_tokens=self._prompt_tokens)
