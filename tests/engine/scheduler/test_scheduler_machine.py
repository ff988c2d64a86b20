"""Drives the scheduler through arbitrary histories."""

import pickle
from collections import Counter, defaultdict

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tercet_engine.scheduler.scheduler import Scheduler
from tercet_engine.scheduler.speculation import Speculation
from tercet_engine.types.plan import Failure
from tests.engine.scheduler.fake_runner import (
    FakeRunner,
    Oracle,
    expected_reply,
    expected_scores,
    make_request,
)

ANY = st.integers(0, 30)


class Machine(RuleBasedStateMachine):
    def __init__(self, depth, seen):
        super().__init__()
        self.depth = depth
        self.seen = seen
        self.scheduler = None
        self.plans = []  # in flight, oldest first
        self.max_tokens = None  # after running out of memory
        self.freed = []
        self.requests = []
        self.live = {}  # each request's reply so far
        self.credit = {}
        self.scores = defaultdict(list)

    def in_flight(self):
        return [chunk for plan in self.plans for chunk in plan]

    @initialize(
        blocks=st.integers(6, 14),
        block_size=st.integers(2, 4),
        step_tokens=st.integers(1, 12),
        max_running=st.integers(1, 5),
        draft_rows=st.sampled_from([0, 3, 12]),
        logit_rows=st.sampled_from([0, 7]),
    )
    def start(self, **sizes):
        self.sizes = sizes
        speculation = Speculation(sizes["draft_rows"], Oracle)
        options = {name: size for name, size in sizes.items() if name != "draft_rows"}
        self.scheduler = Scheduler(**options, speculation=speculation)
        self.runner = FakeRunner(sizes["block_size"])

    @rule(
        shared=st.integers(0, 12),
        rest=st.lists(st.integers(1, 2), min_size=1, max_size=5),
        max_tokens=st.integers(1, 24),
        ends=st.booleans(),
        credit=st.sampled_from([99, 99, 1, 4]),
        copies=st.integers(1, 3),
        scores=st.sampled_from([False, False, True]),
    )
    def add(self, shared, rest, max_tokens, ends, credit, copies, scores):
        room = self.sizes["blocks"] * self.sizes["block_size"]
        prompt = [*range(shared), *rest][: room - 1]
        group = len(self.requests)
        for _ in range(copies):
            request_id = len(self.requests)
            cap = min(max_tokens, room - len(prompt))
            request = make_request(request_id, prompt, cap, ends=ends, group=group, scores=scores)
            self.requests.append(request)
            self.live[request_id], self.credit[request_id] = [], credit
            self.scheduler.add(request, credit)

    @precondition(lambda self: self.requests)
    @rule(which=ANY)
    def release(self, which):
        request_id = which % len(self.requests)  # ended ones too
        self.scheduler.release(request_id)
        self.live.pop(request_id, None)
        self.seen["released in flight"] += any(c.request.id == request_id for c in self.in_flight())

    @precondition(lambda self: self.plans)
    @rule(which=ANY)
    def release_in_flight(self, which):
        chunks = self.in_flight()
        self.release(chunks[which % len(chunks)].request.id)

    @precondition(lambda self: self.requests)
    @rule(which=ANY, more=st.integers(1, 30))
    def grant(self, which, more):
        request_id = which % len(self.requests)
        self.credit[request_id] += more
        self.scheduler.grant(request_id, self.credit[request_id])

    @precondition(lambda self: len(self.plans) < self.depth)
    @rule()
    def launch(self):
        if not (
            plan := self.scheduler.plan(self.max_tokens)
        ):  # time passes, and paused readers are noticed
            for request_id in self.live:
                self.scheduler.mark_stalled(request_id)
            plan = self.scheduler.plan(self.max_tokens)
        assert pickle.loads(pickle.dumps(plan)) == plan
        assert sum(chunk.rows for chunk in plan) <= (self.max_tokens or self.sizes["step_tokens"])
        assert len(plan) <= self.sizes["max_running"]
        most_logit_rows = max(
            self.sizes[name] for name in ("max_running", "draft_rows", "logit_rows")
        )
        assert sum(chunk.logit_rows for chunk in plan) <= most_logit_rows
        if plan:
            self.plans.append(plan)
        elif not self.plans:
            assert all(len(reply) >= self.credit[i] for i, reply in self.live.items())
        for chunk in plan:
            ahead = chunk.has_placeholder + len(chunk.drafts)
            assert len(self.live[chunk.request.id]) + ahead < self.credit[chunk.request.id]
            written = set(chunk.tables[0][chunk.start // self.sizes["block_size"] :])
            others = [other for other in self.in_flight() if other.request is not chunk.request]
            assert all(written.isdisjoint(other.tables[0]) for other in others)
            self.seen["chunked"] += not chunk.samples
            self.seen["ran ahead"] += chunk.has_placeholder

    @precondition(lambda self: self.plans)
    @rule(failing=st.none() | st.none() | ANY)
    def collect(self, failing=None):
        plan = self.plans.pop(0)
        result = self.runner.compute(plan)  # as late as a device could write
        if failing is not None and (chunk := plan[failing % len(plan)]).samples:
            self.runner.spoil([chunk])
            result[chunk.request.id] = Failure("not finite")
        for output in self.scheduler.commit(plan, result):
            reply = self.live[output.request_id]  # so there is none after a request's end
            reply += [token.id for token in output.result.tokens]
            expected = expected_reply(self.requests[output.request_id])
            assert reply == expected[: len(reply)]
            self.scores[output.request_id] += output.result.prompt_logprobs
            self.seen["scored"] += len(output.result.prompt_logprobs)
            if reply:
                request = self.requests[output.request_id]
                assert self.scores[output.request_id] == expected_scores(request)
            if not isinstance(output.end, Failure):
                assert bool(output.end) == (reply == expected)
            if output.end:
                del self.live[output.request_id]

    @precondition(lambda self: self.plans)
    @rule(out_of_memory=st.booleans())
    def fail(self, out_of_memory):
        plans, self.plans = self.plans, []
        for plan in reversed(plans):
            self.runner.spoil(plan)
            self.scheduler.rollback(plan)
        if out_of_memory:
            self.max_tokens = max(sum(chunk.rows for chunk in plan) for plan in plans) // 2 or None
        self.seen["rolled back"] += 1

    @rule(count=st.integers(1, 8))
    def run_a_while(self, count):
        for _ in range(count):
            if self.plans:
                self.collect()
            for _ in range(self.depth - len(self.plans)):
                self.launch()
            self.blocks_are_conserved()

    @invariant()
    def blocks_are_conserved(self):
        scheduler, pool = self.scheduler, self.scheduler._pool
        sequences = (scheduler._running | scheduler._ended).values()
        holders = Counter(block for sequence in sequences for block in sequence.blocks)
        assert sorted([*holders, *pool._empty, *pool._cached]) == list(range(pool.size))
        assert pool._ref_counts == [holders[block] for block in range(pool.size)]
        assert all(block in holders for chunk in self.in_flight() for block in chunk.tables[0])
        statistics = scheduler.statistics()
        assert statistics.blocks_held == len(holders)
        assert statistics.running + statistics.waiting == len(self.live)
        # A request is reported once, as soon as it has ended and no step in flight uses it.
        self.freed += scheduler.take_freed()
        busy = {*self.live, *(chunk.request.id for chunk in self.in_flight())}
        assert sorted(self.freed) == [r.id for r in self.requests if r.id not in busy]

    def teardown(self):
        """Whatever came before, every request that is left reaches its end."""
        if self.scheduler is None:
            return
        for request_id in self.live:
            self.grant(request_id, 99)
        for _ in range(400 * len(self.live) + 1):
            self.run_a_while(1)
            if not self.plans:
                break
        statistics = self.scheduler.statistics()
        assert (self.live, statistics.blocks_held) == ({}, 0)
        self.seen["preempted"] += statistics.preemptions
        self.seen["cache hits"] += statistics.cached_tokens
        self.seen["right drafts"] += statistics.accepted_tokens
        self.seen["wrong drafts"] += statistics.drafted_tokens - statistics.accepted_tokens


@pytest.mark.parametrize("depth", [1, 2], ids=["plain", "overlapped"])
def test_no_history_loses_a_block_or_changes_a_reply(depth):
    seen = Counter()
    run_state_machine_as_test(
        lambda: Machine(depth, seen), settings=settings(max_examples=150, stateful_step_count=40)
    )
    for situation in "chunked", "preempted", "cache hits", "rolled back", "released in flight":
        assert seen[situation] >= 20, seen
    assert min(seen["right drafts"], seen["wrong drafts"], seen["scored"]) >= 20, seen
    assert bool(seen["ran ahead"]) == (depth == 2)
