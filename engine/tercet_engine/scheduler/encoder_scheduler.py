"""The scheduler of an embedding model. An input takes one step, and needs no KV cache."""

from collections.abc import Container
from dataclasses import dataclass
from itertools import count

from tercet_engine.scheduler.fair_queue import FairQueue
from tercet_engine.scheduler.interface import SchedulerInterface
from tercet_engine.types.plan import (
    Chunk,
    ChunkResult,
    Failure,
    Output,
    Plan,
    Request,
    StepResult,
    TokenView,
)
from tercet_engine.types.statistics import Statistics


@dataclass
class _Input:
    request: Request
    arrival: int


class EmbeddingScheduler(SchedulerInterface):
    """Its steps do not overlap."""

    def __init__(self, step_tokens: int) -> None:
        self._step_tokens = step_tokens
        self._live: dict[int, _Input] = {}  # in order of arrival
        self._waiting = FairQueue[_Input]()
        self._arrivals = count()
        self._in_flight: list[Chunk] = []
        self._freed: list[int] = []
        self._steps = self._prompt_tokens = 0

    def add(self, request: Request, credit: int) -> None:
        self._live[request.id] = entry = _Input(request, next(self._arrivals))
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

    def plan(self, token_budget: int | None = None, only: Container[int] | None = None) -> Plan:
        budget, plan = min(self._step_tokens, token_budget or self._step_tokens), list[Chunk]()
        in_turn = iter(lambda: self._waiting.first({}, ()), None)
        for entry in in_turn if only is None else [e for i, e in self._live.items() if i in only]:
            request = entry.request
            budget -= len(request.prompt)
            if plan and budget < 0:  # an input cannot be chunked, so the first always goes
                break
            self._waiting.charge(request.client, len(request.prompt))
            del self._waiting[request.id]
            plan.append(Chunk(request, TokenView([], 0), 0, request.prompt, (), samples=False))
        self._in_flight = plan
        return plan

    def commit(self, plan: Plan, result: StepResult) -> list[Output]:
        self._in_flight = []
        self._steps += 1
        self._prompt_tokens += sum(chunk.rows for chunk in plan)
        return [
            Output(key, ChunkResult(), each)
            if isinstance(each, Failure)
            else Output(key, each, "stop")
            for key, each in result.items()
            if self.release(key)
        ]

    def rollback(self, plan: Plan) -> None:
        self._in_flight = []
        for chunk in plan:
            if entry := self._live.get(chunk.request.id):
                self._waiting.add(entry)

    def reset_cache(self) -> None:
        """There is no cache to lose."""

    def block_counts(self) -> dict[int, int]:
        return {chunk.request.id: 0 for chunk in self._in_flight}

    def statistics(self) -> Statistics:
        running, waiting = len(self._in_flight), len(self._live) - len(self._in_flight)
        return Statistics(running, waiting, steps=self._steps, prompt_tokens=self._prompt_tokens)
