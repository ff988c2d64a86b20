"""Drives the scheduler through arbitrary histories."""

import pickle
from collections import Counter, defaultdict
from dataclasses import replace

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

from tercet_engine.runtime.speculation import Speculation
from tercet_engine.scheduler.capacity import max_scored_span, max_sequence_length, min_blocks
from tercet_engine.scheduler.scheduler import Scheduler
from tercet_engine.types.client import ANONYMOUS, Client
from tercet_engine.types.plan import CacheGroups, Failure
from tests.engine.scheduler.fake_runner import (
    FREE_ROWS,
    FakeRunner,
    Oracle,
    blocks_read,
    blocks_written,
    commit,
    expected_reply,
    expected_scores,
    make_request,
)

ANY = st.integers(0, 30)
LONGEST_IMAGE = 6
MODELS = {
    "full": [CacheGroups()],
    "windows": [CacheGroups(windows) for windows in [(None, 5, 5), (7,), (3, None, 9, 3), (1, 2)]],
    "state": [CacheGroups((None,), 3), CacheGroups((), 2), CacheGroups((None, 4, None), 1)],
}
CLIENTS = [
    ANONYMOUS,
    ANONYMOUS,
    Client(priority=-1),
    Client(user="other"),
    Client(tenant="heavy", weight=3),
    Client(tenant="capped", max_running=1),
]


def survives_pickling(value):
    return pickle.loads(pickle.dumps(value)) == value


class Machine(RuleBasedStateMachine):
    def __init__(self, models, depth, seen):
        super().__init__()
        self.models = models
        self.depth = depth
        self.seen = seen
        self.scheduler = None
        self.plans = []  # in flight, oldest first
        self.max_tokens = None  # after running out of memory
        self.freed = []
        self.requests = []
        self.expected = []  # each request's whole reply, and its prompt's scores
        self.live = {}  # each request's reply so far
        self.credit = {}
        self.scores = defaultdict(list)

    def in_flight(self):
        return [chunk for plan in self.plans for chunk in plan]

    def blocks_used(self, chunk):
        size = self.sizes["block_size"]
        return {*blocks_read(chunk, self.groups, size), *blocks_written(chunk, size)}

    @initialize(
        model=ANY,
        full_blocks=st.integers(6, 14),
        extra_blocks=st.sampled_from([0, 0, 4, 20, 60]),
        longest_image=st.sampled_from([0, LONGEST_IMAGE]),
        block_size=st.integers(2, 4),
        step_tokens=st.integers(1, 12),
        max_running=st.integers(1, 5),
        draft_rows=st.sampled_from([12, 3, 0]),
        logit_rows=st.sampled_from([0, 7]),
    )
    def start(self, model, full_blocks, extra_blocks, longest_image, **sizes):
        self.groups = groups = self.models[model % len(self.models)]
        self.sizes, self.longest_image = sizes, longest_image
        block_size, max_chunk = sizes["block_size"], sizes["step_tokens"] + longest_image
        blocks = min_blocks(groups, full_blocks * block_size, block_size, max_chunk)
        self.room = max_sequence_length(groups, blocks, block_size, max_chunk) or 999
        blocks += extra_blocks * (groups != CacheGroups())  # for snapshots and drafts
        self.scheduler = Scheduler(**sizes, blocks=blocks, groups=groups)
        self.speculation = Speculation(self.scheduler, [Oracle(groups)], FREE_ROWS)
        self.runner = FakeRunner(block_size, groups)

    @rule(
        shared=st.integers(0, 12) | st.integers(0, 30),
        rest=st.lists(st.integers(1, 2), min_size=1, max_size=5),
        max_tokens=st.integers(1, 24),
        ends=st.booleans(),
        credit=st.sampled_from([99, 99, 1, 4]),
        copies=st.integers(1, 3),
        scores=st.sampled_from([False, False, True]),
        images=st.lists(st.tuples(st.integers(0, 5), st.sampled_from([b"a", b"b"])), max_size=2),
        follows=st.none() | st.none() | st.tuples(ANY, st.integers(0, 9)),
        client=st.sampled_from(CLIENTS),
    )
    def add(self, shared, rest, max_tokens, ends, credit, copies, scores, images, follows, client):
        room, start, spans = self.room, list(range(shared)), []
        if follows and self.requests:  # a next turn, which may drop the last few tokens
            earlier = self.requests[follows[0] % len(self.requests)]
            start = [*earlier.prompt, *expected_reply(earlier, self.groups)][: -1 - follows[1]][:60]
        prompt, end = [*start, *rest][: room - 1], 0
        for gap, digest in images if self.longest_image else ():
            # As with real pixels, the digest also settles the image's length and its place.
            length = self.longest_image // (1 + (digest == b"b"))
            if (end := end + gap + length) <= len(prompt):
                spans.append((range(end - length, end), digest + bytes([end])))
        longest = max_scored_span(self.sizes.get("logit_rows", 0), self.sizes["max_running"])
        if any(len(span) > longest for span, _ in spans):
            scores = False  # it would have been refused
        group = len(self.requests)
        for _ in range(copies):
            request_id = len(self.requests)
            cap = min(max_tokens, room - len(prompt))
            request = make_request(
                request_id, prompt, cap, ends=ends, group=group, scores=scores, images=spans
            )
            request = replace(request, client=client)
            assert survives_pickling(request)
            self.requests.append(request)
            self.expected.append(
                (expected_reply(request, self.groups), expected_scores(request, self.groups))
            )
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
        if plan:
            self.plans.append(plan)
            plan = self.speculation.add_drafts(self.plans)
        assert survives_pickling([chunk._replace(request=None) for chunk in plan])
        excess = sum(chunk.rows for chunk in plan) - (self.max_tokens or self.sizes["step_tokens"])
        if excess > 0:  # to finish an image
            assert any(
                span.stop == chunk.start + chunk.rows and excess < len(span)
                for chunk in plan
                for span in chunk.request.atomic_spans
            )
            self.seen["finished an image"] += 1
        assert len(plan) <= self.sizes["max_running"]
        most_logit_rows = max(
            self.sizes[name] for name in ("max_running", "draft_rows", "logit_rows")
        )
        assert sum(chunk.logit_rows for chunk in plan) <= most_logit_rows
        if not self.plans:
            assert all(len(reply) >= self.credit[i] for i, reply in self.live.items())
        for chunk in plan:
            ahead = chunk.has_placeholder + len(chunk.drafts)
            assert len(self.live[chunk.request.id]) + ahead < self.credit[chunk.request.id]
            written = blocks_written(chunk, self.sizes["block_size"])
            assert len(set(written)) == len(written)
            for other in self.in_flight():
                if other.request is not chunk.request:
                    assert self.blocks_used(other).isdisjoint(written)
                assert set(other.state).isdisjoint(written)  # a rollback goes back to it
            self.seen["snapshots"] += chunk.snapshot_blocks > 0
            self.seen["behind a window"] += any(-1 in table for table in chunk.tables)
            self.seen["chunked"] += not chunk.samples
            self.seen["ran ahead"] += chunk.has_placeholder
        self.seen["plain decodes"] += len(plan.decodes.requests)

    @precondition(lambda self: self.plans)
    @rule(failing=st.none() | st.none() | ANY)
    def collect(self, failing=None):
        plan = self.plans.pop(0)
        result = self.runner.compute(plan)  # as late as a device could write
        if failing is not None and (chunk := plan[failing % len(plan)]).samples:
            self.runner.spoil([chunk])
            result[chunk.request.id] = Failure("not finite")
        for output in commit(self.scheduler, plan, result):
            reply = self.live[output.request_id]  # so there is none after a request's end
            reply += [token.id for token in output.result.tokens]
            expected, expected_prompt_scores = self.expected[output.request_id]
            assert reply == expected[: len(reply)]
            self.scores[output.request_id] += output.result.prompt_logprobs
            self.seen["scored"] += len(output.result.prompt_logprobs)
            if reply:
                assert self.scores[output.request_id] == expected_prompt_scores
            if not isinstance(output.end, Failure):
                assert bool(output.end) == (reply == expected)
            else:
                assert output.end.message == "not finite"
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
            rows = max(sum(chunk.rows for chunk in plan) for plan in plans)
            self.max_tokens = min(rows, self.sizes["step_tokens"]) // 2 or None
        self.seen["rolled back"] += 1

    @precondition(lambda self: self.requests)
    @rule(really=st.sampled_from([False, False, True]))
    def lose_the_workers(self, really):
        if really:
            if self.plans:
                self.fail(out_of_memory=False)
            self.runner.lose_memory()
            self.scheduler.reset_cache()
            statistics = self.scheduler.statistics()
            assert statistics.blocks_held == statistics.blocks_cached == 0
            self.seen["reset"] += 1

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
        scheduler, pool = self.scheduler, self.scheduler.pool
        sequences = (scheduler._running | scheduler._ended).values()
        holders = Counter(each for sequence in sequences for each in sequence.cache.held)
        held = [block for each in holders for block in each]
        cached = [block for each in (pool._lru | pool._low_lru).values() for block in each]
        assert sorted([*held, *pool._empty, *cached]) == list(range(pool.size))
        by_first = Counter({each[0]: count for each, count in holders.items()})
        assert pool._ref_counts == [by_first[block] for block in range(pool.size)]
        assert pool._low_held == sum(len(each) for each in holders if each[0] in pool._low)
        assert pool._low_cached == sum(map(len, pool._low_lru.values()))
        assert all(self.blocks_used(chunk).issubset(held) for chunk in self.in_flight())
        assert scheduler.block_counts() == {
            request_id: sum(map(len, sequence.cache.held))
            for request_id, sequence in scheduler._running.items()
        }
        statistics = scheduler.statistics()
        assert (statistics.blocks_held, statistics.blocks_cached) == (len(held), len(cached))
        assert statistics.running + statistics.waiting == len(self.live)
        assert sum(s.request.client.tenant == "capped" for s in scheduler._running.values()) <= 1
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
        for _ in range(400 * len(self.live) + self.depth):
            self.run_a_while(1)
            if not self.plans:
                break
        statistics = self.scheduler.statistics()
        assert (self.live, statistics.blocks_held) == ({}, 0)
        assert not self.scheduler._waiting._all.children
        self.seen["preempted"] += statistics.preemptions
        self.seen["cache hits"] += statistics.cached_tokens
        self.seen["right drafts"] += statistics.accepted_tokens
        self.seen["wrong drafts"] += statistics.drafted_tokens - statistics.accepted_tokens


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 2], ids=["plain", "overlapped"])
@pytest.mark.parametrize("kind", MODELS)
def test_no_history_loses_a_block_or_changes_a_reply(kind, depth):
    seen = Counter()
    run_state_machine_as_test(
        lambda: Machine(MODELS[kind], depth, seen),
        settings=settings(max_examples=150, stateful_step_count=40),
    )
    for situation in "chunked", "preempted", "cache hits", "rolled back", "released in flight":
        assert seen[situation] >= 20, seen
    assert min(seen["right drafts"], seen["wrong drafts"], seen["scored"]) >= 20, seen
    assert seen["plain decodes"] >= 200, seen
    assert bool(seen["ran ahead"]) == (depth == 2)
    assert min(seen["reset"], seen["finished an image"]) >= 5, seen
    assert kind != "windows" or seen["behind a window"] >= 20, seen
    assert kind != "state" or seen["snapshots"] >= 20, seen


def test_a_request_does_not_wait_for_ever_on_one_that_keeps_being_preempted():
    machine = Machine([CacheGroups((None,), 3)], depth=1, seen=Counter())
    sizes = {"block_size": 4, "step_tokens": 4, "max_running": 4, "draft_rows": 0, "logit_rows": 0}
    machine.start(model=0, full_blocks=13, extra_blocks=0, longest_image=0, **sizes)
    plain = {"ends": False, "credit": 99, "scores": False, "images": [], "follows": None}
    for shared in 6, 12:
        machine.add(shared, rest=[1], max_tokens=24, copies=3, client=ANONYMOUS, **plain)
    machine.teardown()
    assert machine.seen["preempted"] > 0
