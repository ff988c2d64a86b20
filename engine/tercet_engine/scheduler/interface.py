"""What the step loop needs of a scheduler and a runner. Decoders have one pair, encoders another.

Each pair has its own types of request, plan and result, which the loop only passes on. Of an entry
in a plan, it reads `request.id` and `rows`.
"""

from collections.abc import Collection, Container, Iterator
from typing import Any, Protocol

from tercet_engine.types.plan import StepOutput
from tercet_engine.types.statistics import Statistics


class AnyPlan(Protocol):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Any]: ...


class SchedulerInterface(Protocol):
    """Call `plan`, then `commit` or `rollback` that plan. The other calls may come at any time.

    Where steps overlap, a second plan is made while one is in flight. Commit the older first, or
    roll back both, the newer first.
    """

    def add(self, request: Any, credit: int) -> None:
        """Queue a request. It is paused once it has generated `credit` tokens."""

    def grant(self, request_id: int, credit: int) -> None:
        """Raise a request's credit, as its reader has caught up."""

    def mark_stalled(self, request_id: int) -> None:
        """Its reader has stopped, so once it is paused it is the first to be preempted."""

    def release(self, request_id: int) -> bool:
        """End a request, whatever its state. False if it had already ended."""

    def take_freed(self) -> list[int]:
        """The requests that have ended, and given their blocks back, since the last call."""

    def plan(self, token_budget: int | None = None, only: Container[int] | None = None) -> AnyPlan:
        """Choose the next step's work, if there is any. The arguments narrow it, for a retry."""

    def request_ids(self, plan: Any) -> list[int]:
        return [each.request.id for each in plan]

    def commit(self, plan: Any, result: Any) -> StepOutput:
        """Apply a step. Requests that have ended meanwhile get no output."""

    def rollback(self, plan: Any) -> None:
        """Undo a step that failed. Whatever it wrote is computed again before it is read."""

    def reset_cache(self) -> None:
        """The KV cache is lost, so every request is computed again. No plan may be in flight."""

    def block_counts(self) -> dict[int, int]:
        """How many blocks each running request holds."""

    def statistics(self) -> Statistics: ...


class Runner(Protocol):
    """Computes plans. If `launch` or `collect` raises, every step in flight is rolled back."""

    def launch(self, plan: Any) -> None:
        """Start a step. One earlier step may still be in flight."""

    def collect(self) -> Any:
        """Wait for the oldest step in flight."""

    def discard(self) -> None:
        """Forget the steps in flight. On return, the device has stopped writing their blocks."""

    def forget(self, request_ids: Collection[int]) -> None:
        """Drop what is kept for these requests. They have ended, and are in no step."""
