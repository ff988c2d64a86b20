"""Decides what each step computes. It is arithmetic: no tensors, no Trio and no clock.

There are no prefill and decode phases. Each sequence has a gap between the tokens that are known
and those that are computed, and a step spends one budget of tokens on closing the gaps.
"""

from collections import ChainMap, Counter, deque
from collections.abc import Container, Iterable
from dataclasses import dataclass
from itertools import count
from typing import Literal

from tercet_engine.scheduler.blocks import BlockPool
from tercet_engine.scheduler.ngram import Drafter
from tercet_engine.scheduler.priority import Priority, Queue
from tercet_engine.scheduler.sequence import SequenceState
from tercet_engine.types.plan import Chunk, Failure, Output, Plan, Request, Result

_STEPS_BEFORE_GROWING = 256  # after a step has run out of memory
_MOST_PASSED = 8  # bounds the work of looking past requests that wait for blocks


@dataclass(frozen=True, slots=True)
class Statistics:
    """The engine between two steps. Each of a request's `n` replies counts by itself."""

    running: int
    waiting: int
    blocks_total: int
    blocks_held: int
    """By live requests."""
    blocks_cached: int
    """By the prefix cache alone. They are given up on demand."""
    steps: int
    prompt_tokens: int
    """Prompt tokens taken in so far, computed or found in the prefix cache."""
    cached_tokens: int
    """The part of `prompt_tokens` that was found in the prefix cache."""
    generated_tokens: int
    preemptions: int
    drafted_tokens: int
    """Guesses that were computed, with speculation on."""
    accepted_tokens: int
    """The part of `drafted_tokens` that was right."""


class Scheduler:
    """Call `plan`, then `commit` or `rollback` that plan. The other calls may come at any time.

    A second plan may be made while one is in flight. Commit oldest first, or roll back both, newest
    first. A step of decodes alone is filled up to `draft_rows` tokens with guesses. Prompts
    are scored with what the running replies leave of `sampled_rows`.
    """

    def __init__(
        self,
        *,
        blocks: int,
        block_size: int,
        step_tokens: int,
        max_running: int,
        draft_rows: int = 0,
        sampled_rows: int = 0,
    ) -> None:
        self._pool = BlockPool(blocks)
        self._block_size = block_size
        self._step_tokens = self._budget = step_tokens
        self._max_running = max_running
        self._draft_rows = draft_rows
        self._sampled_rows = max(sampled_rows, max_running)
        self._turns = count()
        self._waiting = Queue()
        self._running: dict[int, SequenceState] = {}  # in order of starting
        self._parked: dict[int, SequenceState] = {}  # preempted, and out of credit
        self._leaving: dict[int, SequenceState] = {}  # ended, but in a step that is in flight
        self._freed: list[int] = []
        # For each plan in flight, the blocks that it fills, and the request that fills each.
        self._claims: deque[dict[bytes, int]] = deque()
        self._steps = self._grow_at = self._preemptions = 0
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = 0
        self._drafted_tokens = self._accepted_tokens = 0

    def add(self, request: Request, credit: int) -> None:
        """Queue a request. Its prompt and `max_tokens` together must fit in the pool."""
        sequence = SequenceState(request, credit, self._pool, self._block_size)
        sequence.drafter = Drafter(request.prompt) if self._draft_rows else None
        self._join_queue(sequence)

    def grant(self, request_id: int, credit: int) -> None:
        """Let a reply grow to `credit` tokens."""
        for queue in self._running, self._waiting, self._parked:
            if sequence := queue.get(request_id):
                sequence.credit, sequence.lagging = credit, False
        if sequence := self._parked.pop(request_id, None):
            self._join_queue(sequence)

    def mark_lagging(self, request_id: int) -> None:
        """Once it is out of credit, this reply gives way to any other, until its next grant."""
        if sequence := self._running.get(request_id):
            sequence.lagging = True

    def release(self, request_id: int) -> None:
        """End a request, whatever its state. This is harmless once it has ended."""
        for queue in self._running, self._waiting, self._parked:
            if sequence := queue.get(request_id):
                del queue[request_id]
                self._leaving[request_id] = sequence
                self._free_if_landed(sequence)

    def take_freed(self) -> list[int]:
        """The requests that have ended, and given their blocks back, since the last call."""
        freed, self._freed = self._freed, []
        return freed

    def plan(self, only: Container[int] | None = None, *, admit: bool = False) -> Plan:
        """Choose the next step's work, if there is any, among all requests or `only` these.

        With `only`, no request starts, unless `admit` says so.
        """
        if len(self._claims) > 1:
            raise RuntimeError("two plans are in flight already")
        if not self._running:
            self._budget = self._step_tokens  # whatever ran out of memory is gone
        elif self._steps >= self._grow_at:
            self._set_budget(min(2 * self._budget, self._step_tokens))
        while self._spare_blocks() < 0:
            if self._claims:
                return []  # the step in flight has to land before anyone in it can give way
            self._preempt(Priority(self._running.values()).last())
        if (only is None or admit) and not self._admit():
            return []
        ready = [
            sequence
            for request_id, sequence in self._running.items()
            if not sequence.paused and (only is None or request_id in only)
        ]
        claims: dict[bytes, int] = {}
        if plan := self._spend_budget(ready, claims):
            self._claims.append(claims)
        return plan

    def commit(self, plan: Plan, result: Result) -> list[Output]:
        """Apply a step. Requests that have ended meanwhile get no output."""
        self._steps += 1
        self._claims.popleft()
        outputs = []
        for chunk in plan:
            if (sequence := self._land(chunk)) and (output := self._apply(sequence, chunk, result)):
                outputs.append(output)
                if output.end:
                    self.release(chunk.request.id)
        return outputs

    def rollback(self, plan: Plan) -> None:
        """Undo a step that failed. Whatever it wrote is computed again before it is read."""
        self._claims.pop()
        for chunk in plan:
            if sequence := self._land(chunk):
                sequence.rewind(chunk.start)

    def fail(self, request_id: int, failure: Failure) -> list[Output]:
        """End a request with an error, unless it has ended."""
        outputs = [Output(request_id, (), failure)] if request_id in self._running else []
        self.release(request_id)
        return outputs

    def shrink(self, plans: Iterable[Plan]) -> bool:
        """Halve the steps after these ran out of memory. False if they were single tokens."""
        tokens = max(sum(chunk.rows for chunk in plan) for plan in plans)
        if tokens == 1:
            return False
        self._set_budget(tokens // 2)
        while len(self._running) > self._budget:
            self._preempt(Priority(self._running.values()).last())
        return True

    def restart(self) -> None:
        """The cache has been lost, with no plan in flight. Everything is computed again."""
        for sequence in list(self._running.values()):
            self._preempt(sequence)
        self._pool.forget(range(self._pool.size))

    def holdings(self) -> dict[int, int]:
        """How many blocks each running request holds."""
        return {request_id: len(each.blocks) for request_id, each in self._running.items()}

    def statistics(self) -> Statistics:
        return Statistics(
            running=len(self._running),
            waiting=len(self._waiting) + len(self._parked),
            blocks_total=self._pool.size,
            blocks_held=self._pool.size - self._pool.available,
            blocks_cached=self._pool.cached,
            steps=self._steps,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            generated_tokens=self._generated_tokens,
            preemptions=self._preemptions,
            drafted_tokens=self._drafted_tokens,
            accepted_tokens=self._accepted_tokens,
        )

    def _set_budget(self, tokens: int) -> None:
        self._budget, self._grow_at = tokens, self._steps + _STEPS_BEFORE_GROWING

    def _spare_blocks(self) -> int:
        """What would be left if every running sequence closed its gap."""
        needed = sum(sequence.blocks_needed for sequence in self._running.values())
        return self._pool.available - needed

    def _land(self, chunk: Chunk) -> SequenceState | None:
        """The chunk's sequence, unless that has ended."""
        if sequence := self._running.get(chunk.request.id):
            sequence.land(chunk)
            return sequence
        self._leaving[chunk.request.id].land(chunk)
        self._free_if_landed(self._leaving[chunk.request.id])
        return None

    def _free_if_landed(self, sequence: SequenceState) -> None:
        # The device may still be writing these blocks, so they go back only with their last step.
        if not sequence.steps_in_flight:
            sequence.rewind(0)
            del self._leaving[sequence.request.id]
            self._freed.append(sequence.request.id)

    def _admit(self) -> bool:
        """Start what can start. False if that has to wait for the step in flight to land.

        A request that waits for blocks may be passed. It cannot starve, as it outranks those who
        pass it, and takes their place as soon as that would be enough.
        """
        passed: set[int] = set()
        while self._waiting and len(passed) < _MOST_PASSED:
            standing = Priority(self._running.values())
            newcomer = self._waiting.first(standing.running_in, passed)
            if newcomer is None:
                break
            outranked = standing.behind(newcomer)
            if len(self._running) - len(outranked) >= self._places:
                break
            newcomer.adopt_prefix()
            victims = self._room_for(newcomer, outranked)
            if victims is None or any(victim.steps_in_flight for victim in victims):
                newcomer.rewind(0)
                if victims:
                    return False
                passed.add(newcomer.request.group)
                continue
            for victim in victims:
                self._preempt(victim)
            del self._waiting[newcomer.request.id]
            self._running[newcomer.request.id] = newcomer
        return True

    @property
    def _places(self) -> int:
        return min(self._max_running, self._budget)

    def _room_for(
        self, newcomer: SequenceState, outranked: list[SequenceState]
    ) -> list[SequenceState] | None:
        """Who must give way for it to start, or None if all of them would not be enough."""
        spare, given_up = self._spare_blocks(), Counter[int]()
        for gone in range(len(outranked) + 1):
            staying = len(self._running) - gone
            # A block to grow into for each neighbour, or the newcomer would be preempted at once.
            if staying < self._places and newcomer.blocks_needed + staying <= spare:
                return outranked[:gone]
            for victim in outranked[gone : gone + 1]:
                given_up.update(victim.blocks)
                freed = sum(given_up[block] == self._pool.holders(block) for block in victim.blocks)
                spare += freed + victim.blocks_needed
        return None

    def _preempt(self, sequence: SequenceState) -> None:
        self._preemptions += 1
        del self._running[sequence.request.id]
        sequence.rewind(0)
        self._set_aside(sequence)

    def _join_queue(self, sequence: SequenceState) -> None:
        sequence.turn = next(self._turns)
        self._set_aside(sequence)

    def _set_aside(self, sequence: SequenceState) -> None:
        if sequence.paused:
            self._parked[sequence.request.id] = sequence
        else:
            self._waiting.add(sequence)

    def _decode_with_drafts(self, ready: list[SequenceState]) -> list[Chunk]:
        """Rows that a small batch leaves over cost little, as a step mostly waits for memory."""
        room = min(self._draft_rows, self._budget) - len(ready)
        guessing = sum(bool(s.drafter and s.drafter.confident) for s in ready) if room > 0 else 0
        each = guessing and min(room, self._spare_blocks()) // guessing
        if each and self._claims:
            return []  # a guess has to follow a token that is known
        return [sequence.chunk(1, each) for sequence in ready if sequence.gap == 1]

    def _spend_budget(self, ready: list[SequenceState], claims: dict[bytes, int]) -> list[Chunk]:
        """Smallest gaps first, so decodes lead and a short prompt passes a long one.

        Half of what the decodes leave is kept for the oldest prompt, so that it cannot starve.
        """
        prompts = [sequence for sequence in ready if sequence.gap > 1]
        if not prompts:
            return self._decode_with_drafts(ready)
        plan = [sequence.chunk(1) for sequence in ready if sequence.gap == 1]
        for sequence in prompts:
            sequence.adopt_prefix()
        budget = self._budget - len(plan)
        oldest = prompts[0]
        kept = min(oldest.gap, (budget + 1) // 2)
        budget -= kept
        claimed = ChainMap(claims, *self._claims)
        spare_draws = self._sampled_rows - len(ready)
        for sequence in sorted(prompts, key=lambda sequence: sequence.gap):
            if sequence is oldest:
                budget += kept
            length = min(sequence.longest_chunk(1 + spare_draws), budget)
            me = sequence.request.id
            # If a neighbour is computing the same block, wait and adopt it.
            if length > 0 and all(claimed.get(h, me) == me for h in sequence.shareable_hashes(1)):
                claims.update(dict.fromkeys(sequence.shareable_hashes(length), me))
                plan.append(sequence.chunk(length))
                budget -= length
                spare_draws -= max(plan[-1].draws - 1, 0)
        return plan

    def _apply(self, sequence: SequenceState, chunk: Chunk, result: Result) -> Output | None:
        request = chunk.request
        tokens = result.get(request.id, ())
        if isinstance(tokens, Failure):
            # Its blocks may hold what made it fail.
            self._pool.forget(sequence.blocks)
            return Output(request.id, (), tokens)
        if not sequence.output:
            cached = max(0, chunk.start - sequence.reached)
            sequence.cached_tokens += cached
            self._cached_tokens += cached
            self._prompt_tokens += max(0, chunk.start + len(chunk.token_ids) - sequence.reached)
        scored, tokens, taken = tokens[: len(chunk.scored)], tokens[len(chunk.scored) :], 0
        end: Literal["stop", "length"] | None = None
        for taken, token in enumerate(tokens, start=1):
            sequence.append(token.id)
            if token.completes or token.id in request.end_tokens:
                end = "stop"
            elif len(sequence.output) == request.max_tokens:
                end = "length"
            if end or taken > len(chunk.drafts) or token.id != chunk.drafts[taken - 1]:
                break
        sequence.publish(chunk)
        if not (taken or scored):
            return None
        self._generated_tokens += taken
        self._drafted_tokens += len(chunk.drafts)
        self._accepted_tokens += max(taken - 1, 0)
        return Output(request.id, tokens[:taken], end, sequence.cached_tokens, scored)
