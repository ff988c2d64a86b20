"""What the step loop needs of a scheduler. Generation has one, and embedding another."""

from collections.abc import Container
from typing import Protocol

from tercet_engine.types.plan import Output, Plan, Request, StepResult
from tercet_engine.types.statistics import Statistics


class SchedulerInterface(Protocol):
    """Call `plan`, then `commit` or `rollback` that plan. The other calls may come at any time.

    Where steps overlap, a second plan is made while one is in flight. Commit the older first, or
    roll back both, the newer first.
    """

    def add(self, request: Request, credit: int) -> None:
        """Queue a request. It is paused once it has generated `credit` tokens."""

    def grant(self, request_id: int, credit: int) -> None:
        """Raise a request's credit, as its reader has caught up."""

    def mark_stalled(self, request_id: int) -> None:
        """Its reader has stopped, so once it is paused it is the first to be preempted."""

    def release(self, request_id: int) -> bool:
        """End a request, whatever its state. False if it had already ended."""

    def take_freed(self) -> list[int]:
        """The requests that have ended, and given their blocks back, since the last call."""

    def plan(self, token_budget: int | None = None, only: Container[int] | None = None) -> Plan:
        """Choose the next step's work, if there is any. The arguments narrow it, for a retry."""

    def commit(self, plan: Plan, result: StepResult) -> list[Output]:
        """Apply a step. Requests that have ended meanwhile get no output."""

    def rollback(self, plan: Plan) -> None:
        """Undo a step that failed. Whatever it wrote is computed again before it is read."""

    def reset_cache(self) -> None:
        """The KV cache is lost, so every request is computed again. No plan may be in flight."""

    def block_counts(self) -> dict[int, int]:
        """How many blocks each running request holds."""

    def statistics(self) -> Statistics: ...
