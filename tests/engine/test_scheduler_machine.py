"""Drives the scheduler through arbitrary histories."""

import pickle
from collections import Counter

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

from tercet_engine.plan import Failure
from tercet_engine.scheduler import Scheduler
from tests.engine.slots import SlotRunner, expected_reply, make_request

ANY = st.integers(0, 30)


class Machine(RuleBasedStateMachine):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen
        self.scheduler = None
        self.plan = []
        self.requests = []
        self.live = {}  # each request's reply so far
        self.credit = {}

    @initialize(
        blocks=st.integers(6, 14),
        block_size=st.integers(2, 4),
        step_tokens=st.integers(1, 12),
        max_running=st.integers(1, 5),
    )
    def start(self, **sizes):
        self.sizes = sizes
        self.scheduler = Scheduler(**sizes)
        self.runner = SlotRunner(sizes["block_size"])

    @rule(
        shared=st.integers(0, 12),
        rest=st.lists(st.integers(1, 2), min_size=1, max_size=5),
        max_tokens=st.integers(1, 24),
        ends=st.booleans(),
        credit=st.sampled_from([99, 99, 1, 4]),
        copies=st.integers(1, 3),
    )
    def add(self, shared, rest, max_tokens, ends, credit, copies):
        room = self.sizes["blocks"] * self.sizes["block_size"]
        prompt = [*range(shared), *rest][: room - 1]
        for _ in range(copies):
            request_id = len(self.requests)
            request = make_request(
                request_id, prompt, min(max_tokens, room - len(prompt)), ends=ends
            )
            self.requests.append(request)
            self.live[request_id], self.credit[request_id] = [], credit
            self.scheduler.add(request, credit)

    @precondition(lambda self: self.requests)
    @rule(which=ANY)
    def release(self, which):
        request_id = which % len(self.requests)  # ended ones too
        self.scheduler.release(request_id)
        self.live.pop(request_id, None)
        self.seen["released in flight"] += any(c.request.id == request_id for c in self.plan)

    @precondition(lambda self: self.requests)
    @rule(which=ANY, more=st.integers(1, 30))
    def grant(self, which, more):
        request_id = which % len(self.requests)
        self.credit[request_id] += more
        self.scheduler.grant(request_id, self.credit[request_id])

    @precondition(lambda self: not self.plan)
    @rule()
    def launch(self):
        self.plan = self.scheduler.plan()
        assert pickle.loads(pickle.dumps(self.plan)) == self.plan
        assert sum(len(chunk.token_ids) for chunk in self.plan) <= self.sizes["step_tokens"]
        assert len(self.plan) <= self.sizes["max_running"]
        users = Counter(block for chunk in self.plan for block in chunk.blocks)
        for chunk in self.plan:
            assert len(self.live[chunk.request.id]) < self.credit[chunk.request.id]
            written = chunk.blocks[chunk.start // self.sizes["block_size"] :]
            assert all(users[block] == 1 for block in written)
            self.seen["chunked"] += not chunk.samples
        if not self.plan:
            assert all(len(reply) >= self.credit[i] for i, reply in self.live.items())

    @precondition(lambda self: self.plan)
    @rule(failing=st.none() | st.none() | ANY)
    def collect(self, failing=None):
        result = self.runner.compute(self.plan)
        if failing is not None and (chunk := self.plan[failing % len(self.plan)]).samples:
            self.runner.spoil([chunk])
            result[chunk.request.id] = Failure("not finite")
        for output in self.scheduler.commit(self.plan, result):
            reply = self.live[output.request_id]  # so there is none after a request's end
            reply += [token.id for token in output.tokens]
            expected = expected_reply(self.requests[output.request_id])
            assert reply == expected[: len(reply)]
            if not isinstance(output.end, Failure):
                assert bool(output.end) == (reply == expected)
            if output.end:
                del self.live[output.request_id]
        self.plan = []

    @precondition(lambda self: self.plan)
    @rule(out_of_memory=st.booleans())
    def fail(self, out_of_memory):
        self.runner.spoil(self.plan)
        self.scheduler.rollback(self.plan)
        if out_of_memory:
            self.scheduler.shrink(self.plan)
        self.plan = []
        self.seen["rolled back"] += 1

    @rule(count=st.integers(1, 8))
    def run_a_while(self, count):
        for _ in range(count):
            if self.plan:
                self.collect()
            self.launch()
            self.blocks_are_conserved()

    @invariant()
    def blocks_are_conserved(self):
        scheduler, pool = self.scheduler, self.scheduler._pool
        sequences = (scheduler._running | scheduler._in_flight).values()
        holders = Counter(block for sequence in sequences for block in sequence.blocks)
        assert sorted([*holders, *pool._empty, *pool._cached]) == list(range(pool.size))
        assert pool._holders == [holders[block] for block in range(pool.size)]
        assert all(block in holders for chunk in self.plan for block in chunk.blocks)
        statistics = scheduler.statistics()
        assert statistics.blocks_held == len(holders)
        assert statistics.running + statistics.waiting == len(self.live)

    def teardown(self):
        """Whatever came before, every request that is left reaches its end."""
        if self.scheduler is None:
            return
        for request_id in self.live:
            self.grant(request_id, 99)
        for _ in range(400 * len(self.live) + 1):
            self.run_a_while(1)
            if not self.plan:
                break
        statistics = self.scheduler.statistics()
        assert (self.live, statistics.blocks_held) == ({}, 0)
        self.seen["preempted"] += statistics.preemptions
        self.seen["cache hits"] += statistics.cached_tokens


def test_no_history_loses_a_block_or_changes_a_reply():
    seen = Counter()
    run_state_machine_as_test(
        lambda: Machine(seen), settings=settings(max_examples=250, stateful_step_count=40)
    )
    for situation in "chunked", "preempted", "cache hits", "rolled back", "released in flight":
        assert seen[situation] >= 20, seen
