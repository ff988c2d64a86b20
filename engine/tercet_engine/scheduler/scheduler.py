"""Decides what each step computes. It is arithmetic: no tensors, no Trio and no clock.

As in vLLM, there are no prefill and decode phases. Each sequence has some uncomputed tokens, and a
step spends one token budget on them. That gives chunked prefill and preemption by recomputation.
"""

import math
from collections import ChainMap, Counter, deque
from collections.abc import Container, Mapping, Sequence
from itertools import count
from typing import Literal

from tercet_engine.scheduler.blocks import Allocation, BlockPool
from tercet_engine.scheduler.coordinator import affordable_drafts
from tercet_engine.scheduler.cost_model import CostModel
from tercet_engine.scheduler.fair_queue import FairQueue
from tercet_engine.scheduler.interface import SchedulerInterface
from tercet_engine.scheduler.preemption import PreemptionOrder
from tercet_engine.scheduler.sequence import SequenceState
from tercet_engine.types.plan import (
    CacheGroups,
    Chunk,
    ChunkResult,
    Decode,
    DecodeBatch,
    Failure,
    Output,
    Plan,
    Request,
    StepOutput,
    StepResult,
    Token,
)
from tercet_engine.types.statistics import Statistics

_MAX_SKIPPED = 8  # bounds the work of looking past requests that wait for blocks
_MAX_DRAFTS = 31  # for one reply in a step
_NOTHING = ChunkResult()
_FULL_ATTENTION = CacheGroups()


class Scheduler(SchedulerInterface):
    """It refuses nothing, so a request must be able to finish.

    Its prompt and `max_tokens` must be within the limits of `capacity.py`.
    """

    def __init__(
        self,
        *,
        blocks: int,
        block_size: int,
        step_tokens: int,
        max_running: int,
        groups: CacheGroups = _FULL_ATTENTION,
        logit_rows: int = 0,
        draft_rows: int = 0,
        cost_model: CostModel | None = None,
    ) -> None:
        self.pool = BlockPool(blocks)
        """Between steps, others may add to its prefix cache, if they then hold no block."""
        self._groups = groups
        self._block_size = block_size
        self._step_tokens = step_tokens
        self._max_running = max_running
        self._logit_rows = max(logit_rows, max_running)
        self._draft_rows = draft_rows
        self._spare_rows = 0  # that the newest plan leaves for drafts
        self._cost_model = cost_model
        self._arrivals, self._turns = count(), count()
        self._waiting = FairQueue[SequenceState]()
        self._running: dict[int, SequenceState] = {}  # in order of admission
        self._parked: dict[int, SequenceState] = {}  # preempted, and out of credit
        self._ended: dict[int, SequenceState] = {}  # but still in a step that is in flight
        self._freed: list[int] = []
        # For each plan in flight: the hash of each block that it fills, and for which request.
        self._in_flight: deque[dict[bytes, int]] = deque()
        self._steps = self._preemptions = 0
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = 0
        self._drafted_tokens = self._accepted_tokens = 0

    def add(self, request: Request, credit: int) -> None:
        sequence = SequenceState(
            request, credit, self.pool, self._groups, self._block_size, self._step_tokens
        )
        self._join_queue(sequence)

    def grant(self, request_id: int, credit: int) -> None:
        for queue in self._running, self._waiting, self._parked:
            if sequence := queue.get(request_id):
                sequence.grant(credit)
        if sequence := self._parked.pop(request_id, None):
            self._join_queue(sequence)

    def mark_stalled(self, request_id: int) -> None:
        if sequence := self._running.get(request_id):
            sequence.stalled = True

    def release(self, request_id: int) -> bool:
        for queue in self._running, self._waiting, self._parked:
            if sequence := queue.get(request_id):
                del queue[request_id]
                if queue is self._running:
                    self._waiting.stop(sequence)
                self._ended[request_id] = sequence
                self._free_unless_in_flight(sequence)
                return True
        return False

    def take_freed(self) -> list[int]:
        freed, self._freed = self._freed, []
        return freed

    def plan(self, token_budget: int | None = None, only: Container[int] | None = None) -> Plan:
        budget = min(self._step_tokens, token_budget or self._step_tokens)
        max_running = min(self._max_running, budget)
        while self._spare_blocks() < 0 or len(self._running) > max_running:
            if self._in_flight:
                return Plan()  # a sequence cannot be preempted while a step is using its blocks
            self._preempt(PreemptionOrder(self._running.values()).first_victim())
        if not self._admit(max_running):
            return Plan()
        running = self._running.values()
        plain, others = list[SequenceState](), list[SequenceState]()
        for sequence in running if only is None else [s for s in running if s.request.id in only]:
            if sequence.is_plain_decode:
                plain.append(sequence)
            elif not sequence.paused:
                others.append(sequence)
        singles = [sequence for sequence in others if sequence.uncomputed == 1]
        prefills = [sequence for sequence in others if sequence.uncomputed > 1]
        decodes = plain + singles
        filling: dict[bytes, int] = {}
        # Decodes come first, and only a step of decodes alone has drafts.
        self._spare_rows = rows = spare = 0
        if prefills:
            for sequence in prefills:
                sequence.take_cached_prefix()
            if (spare := self._spare_blocks()) < 0:  # a hit took the place of shared blocks
                return self.plan(token_budget, only)
            rows = self._prefill_rows(decodes, prefills, budget - len(decodes))
        elif (rows := min(self._draft_rows, budget) - len(decodes)) > 0:
            affordable = affordable_drafts(self._groups, self.pool, self._spare_blocks())
            self._spare_rows = min(rows, affordable)
        batch = DecodeBatch(*zip(*[sequence.schedule_decode() for sequence in plain], strict=True))
        chunks = [sequence.schedule(1) for sequence in singles]
        if prefills:
            logit_rows = self._logit_rows - len(plain) - len(others)
            chunks += self._plan_prefills(prefills, rows, logit_rows, spare, filling)
        if plan := Plan(chunks, batch):
            self._in_flight.append(filling)
        return plan

    def request_ids(self, plan: Plan) -> list[int]:
        return [request.id for request in plan.requests]

    def room_for_drafts(self, plan: Plan) -> tuple[int, list[Decode]]:
        """How many draft tokens the newest plan could take and, if any, its replies."""
        decodes = []
        for request in plan.requests if self._spare_rows else ():
            sequence = self._running[request.id]
            most = min(sequence.tokens_allowed - 1, self._spare_rows, _MAX_DRAFTS)
            if request.grammar and not request.grammar.takes_drafts:
                most = 0
            decodes.append(Decode(request, sequence.output, most, sequence.cache.tables))
        return self._spare_rows, decodes

    def with_drafts(self, plan: Plan, drafts: Mapping[int, Sequence[int]]) -> Plan:
        """Plan the only step in flight again, with drafts that fit its `room_for_drafts`."""
        self.rollback(plan)
        self._in_flight.append({})
        running, request_ids = self._running, self.request_ids(plan)
        return Plan([running[each].schedule(1, drafts.get(each, ())) for each in request_ids])

    def commit(self, plan: Plan, result: StepResult) -> StepOutput:
        self._steps += 1
        self._in_flight.popleft()
        tokens, ending = self._commit_decodes(plan.decodes, result.decodes)
        chunks = [(chunk, result.chunks.get(chunk.request.id, _NOTHING)) for chunk in plan.chunks]
        outputs = []
        for chunk, its_result in *ending, *chunks:
            sequence = self._end_step(chunk)
            if sequence and (output := self._apply(sequence, chunk, its_result)):
                outputs.append(output)
                if output.end:
                    self.release(chunk.request.id)
        return StepOutput(outputs, tokens)

    def rollback(self, plan: Plan) -> None:
        self._in_flight.pop()
        for chunk in plan:
            if sequence := self._end_step(chunk):
                sequence.rollback(chunk)

    def reset_cache(self) -> None:
        for sequence in list(self._running.values()):
            self._preempt(sequence)
        self.pool.evict_all()

    def block_counts(self) -> dict[int, int]:
        return {request_id: each.cache.blocks_held for request_id, each in self._running.items()}

    def statistics(self) -> Statistics:
        return Statistics(
            running=len(self._running),
            waiting=len(self._waiting) + len(self._parked),
            blocks_total=self.pool.size,
            blocks_held=self.pool.size - self.pool.available,
            blocks_cached=self.pool.cached,
            steps=self._steps,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            generated_tokens=self._generated_tokens,
            preemptions=self._preemptions,
            drafted_tokens=self._drafted_tokens,
            accepted_tokens=self._accepted_tokens,
        )

    def _admit(self, max_running: int) -> bool:
        """Start the waiting requests that fit. False if that must wait for the step in flight.

        A request that waits for blocks may be skipped. It cannot starve: its turn came before
        those that passed it, so it preempts them as soon as that would free enough blocks.
        """
        if not self._waiting:
            return True
        for stalled in [s for s in self._running.values() if s.stalled and s.paused]:
            if not stalled.steps_in_flight and self._waiting.waits_at_limit(stalled.request.client):
                self._preempt(stalled)
        skipped: set[int] = set()
        while self._waiting and len(skipped) < _MAX_SKIPPED:
            order = PreemptionOrder(self._running.values())
            candidate = self._waiting.first(order.running_by_group, skipped)
            if candidate is None:
                break
            preemptible = order.victims_of(candidate)
            if len(self._running) - len(preemptible) >= max_running:
                break
            candidate.turn = min(candidate.turn, next(self._turns))
            candidate.take_cached_prefix()
            victims = self._victims_for(candidate, preemptible, max_running)
            if victims is None or any(victim.steps_in_flight for victim in victims):
                candidate.free()
                if victims:
                    return False
                skipped.add(candidate.request.group)
                continue
            for victim in victims:
                self._preempt(victim)
            self._waiting.start(candidate)
            self._running[candidate.request.id] = candidate
            if self._in_flight and self._spare_blocks() < 0:
                return False
        return True

    def _victims_for(
        self, candidate: SequenceState, preemptible: list[SequenceState], max_running: int
    ) -> list[SequenceState] | None:
        """Who must be preempted for it to start, or None if all of them would not be enough."""
        # What only a step in flight holds, such as a snapshot, must not keep a request out.
        spare = self._spare_blocks() + sum(s.transient_blocks for s in self._running.values())
        released = Counter[Allocation]()
        for gone in range(len(preemptible) + 1):
            staying = len(self._running) - gone
            # Leave each other sequence a block a table to grow into, or this one is soon preempted.
            headroom = staying * len(self._groups.windows)
            if staying < max_running and candidate.blocks_needed + headroom <= spare:
                return preemptible[:gone]
            for victim in preemptible[gone : gone + 1]:
                released.update(held := victim.cache.held)
                freed = sum(len(a) for a in held if released[a] == self.pool.ref_count(a))
                spare += freed + victim.blocks_needed - victim.transient_blocks
        return None

    def _prefill_rows(
        self, decodes: list[SequenceState], prefills: list[SequenceState], budget: int
    ) -> int:
        """Beside decodes, only as many as keep the gaps between their tokens even."""
        if not (decodes and self._cost_model):
            return budget
        deepest = max(sequence.computed for sequence in prefills)
        return self._cost_model.prefill_rows([each.computed for each in decodes], deepest, budget)

    def _plan_prefills(
        self,
        prefills: list[SequenceState],
        budget: int,
        spare_logit_rows: int,
        spare_blocks: int,
        filling: dict[bytes, int],
    ) -> list[Chunk]:
        """The client that has had least goes first, and then the shortest of its prompts.

        Half of the budget is reserved for the oldest, so it cannot starve. It also has the first
        claim on computing a shared prefix, and on exceeding the budget to finish an atomic span.
        """
        plan = []
        oldest = prefills[0]
        reserved = min(oldest.uncomputed, (budget + 1) // 2)
        budget -= reserved
        may_exceed = [oldest] if oldest.span_split_by(1) else prefills
        filled_by = ChainMap(filling, *self._in_flight)
        # It must not wait for a later one, which may be preempted again and again.
        if not oldest.awaits_prefix(filled_by):
            filling.update(dict.fromkeys(oldest.shareable_hashes(reserved), oldest.request.id))
        usage = self._waiting.usage
        for sequence in sorted(prefills, key=lambda s: (usage(s.request.client), s.uncomputed)):
            if sequence is oldest:
                budget += reserved
            longest = sequence.longest_chunk(1 + spare_logit_rows)
            length = min(longest, budget)
            if length > 0 and (span := sequence.span_split_by(length)):
                extends = span.stop <= longest and sequence in may_exceed
                length = span.stop if extends else span.start
            if length <= 0 or sequence.awaits_prefix(filled_by):
                continue
            filling.update(dict.fromkeys(sequence.shareable_hashes(length), sequence.request.id))
            plan.append(chunk := sequence.schedule(length, spare_blocks=spare_blocks))
            if length > budget:
                may_exceed = []
            budget = max(budget - length, 0)
            spare_logit_rows -= max(chunk.logit_rows - 1, 0)
            spare_blocks -= chunk.snapshot_blocks
        return plan

    def _commit_decodes(
        self, batch: DecodeBatch, sampled: Sequence[int | Failure]
    ) -> tuple[dict[int, int], list[tuple[Chunk, ChunkResult | Failure]]]:
        """Returns the tokens of the replies that go on, and leaves those that end to `_apply`."""
        tokens, clients = {}, []
        ending: list[tuple[Chunk, ChunkResult | Failure]] = []
        for row, (request, token) in enumerate(zip(batch.requests, sampled, strict=True)):
            sequence = self._running.get(request.id)
            if isinstance(token, Failure):
                ending.append((batch.chunk(row), token))
            elif (
                not sequence
                or token in request.end_tokens
                or len(sequence.output) + 1 == request.max_tokens
            ):
                ending.append((batch.chunk(row), ChunkResult([Token(token)])))
            else:
                sequence.commit_decode(token)
                tokens[request.id] = token
                clients.append(request.client)
        self._waiting.charge_each(clients)
        self._generated_tokens += len(tokens)
        return tokens, ending

    def _apply(
        self, sequence: SequenceState, chunk: Chunk, result: ChunkResult | Failure
    ) -> Output[ChunkResult] | None:
        request = chunk.request
        self._waiting.charge(request.client, chunk.rows)
        if isinstance(result, Failure):
            sequence.evict()  # its blocks may hold the NaNs that made it fail
            return Output(request.id, _NOTHING, result)
        if not sequence.has_sampled:
            cached = max(0, chunk.start - sequence.max_committed)
            sequence.cached_tokens += cached
            self._cached_tokens += cached
            computed = chunk.start + len(chunk.token_ids)
            self._prompt_tokens += max(0, computed - sequence.max_committed)
        if chunk.drafts:
            result = result._replace(tokens=self._verify(chunk, result.tokens))
        # `_commit_decodes` looks for the same ends.
        end: Literal["stop", "length"] | None = None
        for token in result.tokens:
            sequence.append(token.id)
            if request.stops_at(token):
                end = "stop"
            elif len(sequence.output) == request.max_tokens:
                end = "length"
        self._generated_tokens += len(result.tokens)
        sequence.commit(chunk)
        if result is _NOTHING:
            return None
        return Output(request.id, result, end, sequence.cached_tokens)

    def _verify(self, chunk: Chunk, sampled: Sequence[Token]) -> Sequence[Token]:
        """The sampled tokens, up to the first that differs from its draft or ends the reply."""
        accepted = 0
        for token, draft in zip(sampled[:-1], chunk.drafts, strict=False):
            if token.id != draft or chunk.request.stops_at(token):
                break
            accepted += 1
        self._drafted_tokens += len(chunk.drafts)
        self._accepted_tokens += accepted
        return sampled[: accepted + 1]

    def _spare_blocks(self) -> int:
        """What would be left if every running sequence computed all its known tokens."""
        needed = sum([sequence.blocks_needed for sequence in self._running.values()])
        return self.pool.available - needed

    def _end_step(self, chunk: Chunk) -> SequenceState | None:
        """Returns the chunk's sequence, unless its request has ended meanwhile."""
        if sequence := self._running.get(chunk.request.id):
            sequence.end_step(chunk)
            return sequence
        self._ended[chunk.request.id].end_step(chunk)
        self._free_unless_in_flight(self._ended[chunk.request.id])
        return None

    def _free_unless_in_flight(self, sequence: SequenceState) -> None:
        # The device may still be writing these blocks, so they go back only with their last step.
        if not sequence.steps_in_flight:
            sequence.free()
            del self._ended[sequence.request.id]
            self._freed.append(sequence.request.id)

    def _preempt(self, sequence: SequenceState) -> None:
        self._preemptions += 1
        del self._running[sequence.request.id]
        sequence.free()
        self._wait(sequence)
        self._waiting.stop(sequence)  # last, so that its client keeps its counter

    def _join_queue(self, sequence: SequenceState) -> None:
        sequence.arrival, sequence.turn = next(self._arrivals), math.inf
        self._wait(sequence)

    def _wait(self, sequence: SequenceState) -> None:
        if sequence.paused:
            self._parked[sequence.request.id] = sequence
        else:
            self._waiting.add(sequence)
