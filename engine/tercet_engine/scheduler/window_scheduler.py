"""The scheduler of a speech model. A window holds one slot of the KV cache, from start to end."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from tercet_engine.scheduler.fair_queue import FairQueue
from tercet_engine.scheduler.interface import SchedulerInterface
from tercet_engine.types.plan import Failure, Output, StepOutput
from tercet_engine.types.speech import AUDIO_POSITIONS, Choice, WindowPass, WindowRequest
from tercet_engine.types.statistics import Statistics


@dataclass(eq=False)
class _Window:
    request: WindowRequest
    arrival: int
    choices: list[Choice] = field(default_factory=list)
    output: tuple[int, ...] = ()
    slot: int | None = None
    computed: int = 0
    """The tokens in its slot. With none, its audio has not been encoded either."""


class PlannedWindow(NamedTuple):
    request: WindowRequest
    rows: int
    work: WindowPass


class WindowScheduler(SchedulerInterface):
    """A step gives each running window a token, and encodes one more. Steps do not overlap."""

    def __init__(self, slots: int, slot_blocks: int, end_token: int) -> None:
        self._slots, self._slot_blocks, self._end_token = slots, slot_blocks, end_token
        self._free_slots = [*reversed(range(slots))]  # a stack, so that few ever take memory
        self._running: dict[int, _Window] = {}
        self._waiting, self._arrivals = FairQueue[_Window](), count()
        self._freed: list[int] = []
        self._steps = self._prompt_tokens = self._generated_tokens = 0

    def add(self, request: WindowRequest, credit: int) -> None:
        self._waiting.add(_Window(request, next(self._arrivals)))

    def grant(self, request_id: int, credit: int) -> None:
        """A window has one output, so it never waits for its reader."""

    def mark_stalled(self, request_id: int) -> None:
        """As for `grant`."""

    def release(self, request_id: int) -> bool:
        if window := self._running.pop(request_id, None):
            assert window.slot is not None
            self._free_slots.append(window.slot)
            self._waiting.stop(window)
        elif self._waiting.get(request_id):
            del self._waiting[request_id]
        else:
            return False
        self._freed.append(request_id)
        return True

    def take_freed(self) -> list[int]:
        freed, self._freed = self._freed, []
        return freed

    def plan(
        self, token_budget: int | None = None, only: Container[int] | None = None
    ) -> list[PlannedWindow]:
        are_encoded = all(window.computed for window in self._running.values())
        if are_encoded and self._free_slots and (window := self._waiting.first({}, ())):
            self._waiting.start(window)
            window.slot, self._running[window.request.id] = self._free_slots.pop(), window
        chosen = [each for key, each in self._running.items() if only is None or key in only]
        new = [each for each in chosen if not each.computed]
        return [*map(_planned, [each for each in chosen if each.computed] + new[:1])]

    def commit(
        self, plan: Sequence[PlannedWindow], result: Sequence[Choice | Failure]
    ) -> StepOutput:
        self._steps += 1
        outputs = []
        for (request, rows, work), choice in zip(plan, result, strict=True):
            window = self._running[request.id]
            self._waiting.charge(request.client, rows)
            if isinstance(choice, Failure):
                outputs.append(Output[Sequence[Choice]](request.id, (), choice))
                continue
            self._prompt_tokens += 0 if window.output else rows
            self._generated_tokens += 1
            window.computed = work.start + len(work.token_ids)
            window.choices.append(choice)
            window.output += (choice.token_id,)
            if choice.token_id == self._end_token:
                outputs.append(Output(request.id, window.choices, "stop"))
            elif len(window.output) >= request.max_tokens:
                outputs.append(Output(request.id, window.choices, "length"))
        for output in outputs:
            self.release(output.request_id)
        return StepOutput(outputs)

    def rollback(self, plan: Sequence[PlannedWindow]) -> None:
        """Only `commit` advances a window, so the next plan repeats this one's work."""

    def reset_cache(self) -> None:
        for window in self._running.values():
            window.computed = 0

    def block_counts(self) -> dict[int, int]:
        return dict.fromkeys(self._running, self._slot_blocks)

    def statistics(self) -> Statistics:
        return Statistics(
            running=len(self._running),
            waiting=len(self._waiting),
            blocks_total=self._slots * self._slot_blocks,
            blocks_held=len(self._running) * self._slot_blocks,
            steps=self._steps,
            prompt_tokens=self._prompt_tokens,
            generated_tokens=self._generated_tokens,
        )


def _planned(window: _Window) -> PlannedWindow:
    request, start = window.request, window.computed
    assert window.slot is not None
    token_ids = window.output[-1:] if start else request.prompt + window.output
    features = None if start else request.features
    work = WindowPass(window.slot, features, start, token_ids, window.output, request.decoding)
    return PlannedWindow(request, len(token_ids) + (0 if start else AUDIO_POSITIONS), work)
