"""The scheduler of an embedding model. An input takes one step, and leaves nothing behind."""

from collections.abc import Container, Iterable, Mapping, Sequence

from tercet_engine.scheduler.scheduler import Statistics
from tercet_engine.types.plan import Chunk, Failure, Output, Plan, Request


class EmbeddingScheduler:
    """It has the calls of `Scheduler`, and one plan in flight at most."""

    def __init__(self, step_tokens: int) -> None:
        self._step_tokens = self._budget = step_tokens
        self._live: dict[int, Request] = {}  # in order of arrival
        self._in_flight: Plan = []
        self._freed: list[int] = []
        self._steps = self._prompt_tokens = 0

    def add(self, request: Request, credit: int) -> None:
        self._live[request.id] = request

    def grant(self, request_id: int, credit: int) -> None:
        """One vector cannot run ahead of its reader."""

    def mark_lagging(self, request_id: int) -> None:
        """There is nothing to take from a reader that lags."""

    def release(self, request_id: int) -> None:
        if self._live.pop(request_id, None):
            self._freed.append(request_id)

    def take_freed(self) -> list[int]:
        freed, self._freed = self._freed, []
        return freed

    def plan(self, only: Container[int] | None = None, *, admit: bool = False) -> Plan:
        if not self._live:
            self._budget = self._step_tokens  # whatever ran out of memory is gone
        plan: list[Chunk] = []
        tokens = 0
        for request in self._live.values():
            if only is None or request.id in only:
                tokens += len(request.prompt)
                if plan and tokens > self._budget:
                    break
                plan.append(Chunk(request, (), 0, request.prompt, (), samples=False))
        self._in_flight = plan
        return plan

    def commit(self, plan: Plan, result: Mapping[int, Sequence[float] | Failure]) -> list[Output]:
        self._in_flight = []
        self._steps += 1
        self._prompt_tokens += sum(chunk.rows for chunk in plan)
        outputs = []
        for request_id, vector in result.items():
            if isinstance(vector, Failure):
                outputs += self.fail(request_id, vector)
            else:
                outputs.append(Output(request_id, (), "stop", embedding=vector))
                self.release(request_id)
        return outputs

    def rollback(self, plan: Plan) -> None:
        self._in_flight = []

    def fail(self, request_id: int, failure: Failure) -> list[Output]:
        self.release(request_id)
        return [Output(request_id, (), failure)]

    def shrink(self, plans: Iterable[Plan]) -> bool:
        [plan] = plans
        self._budget = sum(chunk.rows for chunk in plan) // 2
        return len(plan) > 1

    def restart(self) -> None:
        """There is no cache to lose."""

    def holdings(self) -> dict[int, int]:
        return {chunk.request.id: 0 for chunk in self._in_flight}

    def statistics(self) -> Statistics:
        return Statistics(
            running=len(self._in_flight),
            waiting=len(self._live) - len(self._in_flight),
            blocks_total=0,
            blocks_held=0,
            blocks_cached=0,
            steps=self._steps,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=0,
            generated_tokens=0,
            preemptions=0,
            drafted_tokens=0,
            accepted_tokens=0,
        )
