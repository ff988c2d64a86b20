"""The scheduler's policies: who goes first, and what is shared."""

import tracemalloc

import pytest

from tercet_engine.runtime.speculation import Drafter, Speculation
from tercet_engine.scheduler.cost_model import AttentionCost, CostModel
from tercet_engine.scheduler.scheduler import Scheduler
from tercet_engine.types.plan import ChunkResult, Offer, Plan, Token
from tests.engine.scheduler.fake_runner import FREE_ROWS, FakeRunner, Oracle, commit, make_request


class Bench:
    def __init__(self, blocks=2000, step_tokens=32, max_running=8, drafters=(), **options):
        self.scheduler = Scheduler(
            blocks=blocks, block_size=4, step_tokens=step_tokens, max_running=max_running, **options
        )
        self.speculation = Speculation(self.scheduler, drafters or [Oracle()], FREE_ROWS)
        self.runner = FakeRunner(4)
        self.computed = 0
        self.ended = []

    def add(self, request_id, prompt, max_tokens=1, credit=999, group=None):
        self.scheduler.add(make_request(request_id, prompt, max_tokens, group=group), credit)

    def step(self):
        """How many tokens each request had computed."""
        if not (plan := self.scheduler.plan()):
            return {}
        plan = self.speculation.add_drafts([plan])
        outputs = commit(self.scheduler, plan, self.runner.compute(plan))
        self.ended += [output.request_id for output in outputs if output.end]
        self.computed += sum(len(chunk.token_ids) for chunk in plan)
        return {chunk.request.id: chunk.rows for chunk in plan}

    def finish(self):
        while self.step():
            pass


def test_a_short_prompt_passes_a_long_one():
    bench = Bench()
    bench.add("long", range(2000))
    bench.step()
    bench.add("hi", [7, 7])
    assert bench.step() == {"hi": 2, "long": 30}
    assert bench.ended == ["hi"]


def test_a_stream_of_short_prompts_does_not_starve_a_long_one():
    bench = Bench()
    bench.add("long", range(320))
    for step in range(20):
        for index in range(4):
            bench.add((step, index), [1000 + 4 * step + index] * 10)
        bench.step()
    assert "long" in bench.ended


def test_replies_get_a_token_in_every_step_of_a_long_prefill():
    bench = Bench()
    bench.add("reply", [9], max_tokens=99)
    bench.step()
    bench.add("long", range(310))
    assert [bench.step() for _ in range(10)] == [{"reply": 1, "long": 31}] * 10


def test_the_queue_is_served_in_order_of_arrival():
    bench = Bench(max_running=1)
    for request_id, length in enumerate([50, 1, 90, 2]):
        bench.add(request_id, [request_id] * length)
    bench.finish()
    assert bench.ended == [0, 1, 2, 3]


def test_requests_that_arrive_together_compute_their_shared_prefix_once():
    bench = Bench()
    for request_id in range(5):
        bench.add(request_id, [*range(100), 500 + request_id])
    bench.finish()
    assert bench.computed == 100 + 5
    assert bench.scheduler.statistics().cached_tokens == 400


def test_the_same_block_after_another_prefix_is_no_hit():
    bench = Bench()
    for request_id in range(2):
        bench.add(request_id, [request_id] * 4 + [5] * 9)
        bench.finish()
    assert bench.scheduler.statistics().cached_tokens == 0


def test_a_reply_pauses_at_its_credit_and_is_the_first_to_give_way():
    bench = Bench(max_running=2)
    bench.add("lagging", [1], max_tokens=9, credit=2)
    bench.add("reading", [2], max_tokens=9)
    assert [list(bench.step()) for _ in range(3)][1:] == [["lagging", "reading"], ["reading"]]
    bench.add("new", [3])
    assert list(bench.step()) == ["reading"]  # it may only have fallen behind for a moment
    bench.scheduler.mark_stalled("lagging")
    assert list(bench.step()) == ["reading", "new"]
    bench.finish()
    assert (bench.ended, bench.scheduler.statistics().blocks_held) == (["new", "reading"], 0)
    bench.scheduler.grant("lagging", 9)
    bench.finish()
    assert bench.ended[-1] == "lagging"


def test_a_request_released_in_the_queue_is_never_computed():
    bench = Bench(max_running=1)
    bench.add("first", [1], max_tokens=3)
    bench.add("gone", range(50))
    bench.step()
    bench.scheduler.release("gone")
    bench.finish()
    assert (bench.ended, bench.computed) == (["first"], 3)


def test_a_request_with_many_replies_shares_the_places_with_later_ones():
    bench = Bench(max_running=4)
    for reply in range(50):
        bench.add(("many", reply), [1], max_tokens=99, group="many")
    assert len(bench.step()) == 4
    bench.add("hi", [2])
    assert "hi" in bench.step()
    for reply in range(50):
        bench.add(("more", reply), [3], max_tokens=99, group="more")
    for _ in range(9):
        assert sorted(group for group, _ in bench.step()) == ["many", "many", "more", "more"]
    assert bench.scheduler.statistics().preemptions == 2


def test_a_request_that_waits_for_blocks_is_passed_but_does_not_starve():
    bench = Bench(blocks=100, step_tokens=400)
    bench.add("first", range(200), max_tokens=10)
    bench.add("large", range(1000, 1380))
    for step in range(10):
        bench.add(step, [2000 + step] * 9, max_tokens=200)
        assert step in bench.step() or step > 6  # by then the places are taken
    assert "large" in bench.step()
    bench.finish()
    assert bench.ended[:2] == ["first", "large"]
    assert len(bench.ended) == 12


def test_a_step_costs_no_more_memory_late_in_a_long_reply_than_early():
    """Copying the reply for each token would make a long reply take quadratic time."""
    scheduler = Scheduler(blocks=2, block_size=2**16, step_tokens=1, max_running=1)
    scheduler.add(make_request(0, [1], 30_000), 30_000)

    def least_allocation(steps):
        peaks = []
        for _ in range(steps):
            tracemalloc.start()
            commit(scheduler, scheduler.plan(), {0: ChunkResult([Token(1)])})
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        return min(peaks)

    early = least_allocation(10)
    for _ in range(20_000):
        commit(scheduler, scheduler.plan(), {0: ChunkResult([Token(1)])})
    assert least_allocation(10) < early + 1000


def test_a_chunk_keeps_the_output_that_it_was_planned_with():
    bench = Bench()
    bench.add(0, [1], max_tokens=9)
    bench.step()
    [chunk] = plan = bench.scheduler.plan()
    before = chunk.output.to_list()
    commit(bench.scheduler, plan, bench.runner.compute(plan))
    bench.finish()
    assert (len(chunk.output), chunk.output.to_list()) == (1, before)


def test_drafts_take_only_the_rows_that_a_small_batch_of_decodes_leaves():
    bench = Bench(draft_rows=6, drafters=[Oracle()])

    def add(request_id, length=1):
        bench.add(request_id, [request_id] * length, max_tokens=900)

    def most_rows(steps=12):
        return max(max(bench.step().values()) for _ in range(steps))

    add(0)
    assert most_rows() == 6
    add(1)
    add(2, length=300)
    assert [bench.step()[0] for _ in range(9)] == [1] * 9
    bench.scheduler.release(2)
    for request_id in range(3, 7):
        add(request_id)
    assert most_rows() == 1


class Constant(Drafter):
    def __init__(self, token, replies, chance=0.9):
        self._token, self._replies, self._chance = token, replies, chance

    def offer(self, decode, batch_size):
        count = decode.max_drafts * (decode.request.id in self._replies)
        return Offer([self._chance**depth for depth in range(1, count + 1)])

    def propose(self, decodes):
        return {each.request.id: [self._token] * each.max_drafts for each in decodes}


def test_each_reply_takes_the_best_offer_and_the_likeliest_drafts_get_the_rows():
    bench = Bench(draft_rows=9, drafters=[Constant(6, {0, 1}, 0.8), Constant(5, {0})])
    for request_id in range(3):
        bench.add(request_id, [request_id], max_tokens=99)
    plan = bench.speculation.add_drafts([bench.scheduler.plan()])
    assert [list(chunk.drafts) for chunk in plan] == [[5, 5, 5, 5], [6, 6], []]


@pytest.mark.parametrize("earlier_has_drafts", [False, True])
def test_a_step_does_not_run_ahead_where_that_would_cost_a_reply_its_drafts(earlier_has_drafts):
    bench = Bench(draft_rows=9, drafters=[Constant(5, {0})])
    for request_id in range(2):
        bench.add(request_id, [request_id], max_tokens=99)
    in_flight = [bench.scheduler.plan()]
    if earlier_has_drafts:
        bench.speculation.add_drafts(in_flight)
    in_flight.append(bench.scheduler.plan())
    assert bench.speculation.add_drafts(in_flight) == Plan()
    [earlier] = in_flight
    commit(bench.scheduler, earlier, bench.runner.compute(earlier))
    assert bench.step() == {0: 8, 1: 1}


def chunks_of_a_long_prompt(cost_model, replies):
    bench = Bench(step_tokens=256, max_running=64, cost_model=cost_model)
    for index in range(replies):
        bench.add(index, [9], max_tokens=999)
    bench.step()
    bench.add("long", range(2000))
    chunks = []
    while "long" not in bench.ended:
        rows = bench.step()
        chunks.append(rows.pop("long"))
        assert list(rows.values()) == [1] * replies
    return chunks


# A lone decode takes as long as 10 rows.
DENSE = CostModel(overhead=0, per_row=1, read_dense=10)


def test_a_prompt_alone_takes_whole_steps_and_beside_a_reply_eight_gaps_at_a_time():
    assert set(chunks_of_a_long_prompt(DENSE, 0)[:-1]) == {256}
    assert set(chunks_of_a_long_prompt(DENSE, 1)[:-1]) == {79}


def test_a_large_batch_still_leaves_most_of_a_step_to_a_prompt():
    assert set(chunks_of_a_long_prompt(DENSE, 50)[:-1]) == {100}


def test_chunks_shrink_as_attention_grows_until_its_window_is_full():
    attention = [AttentionCost(window=1000, per_query=0.003, read=0)]
    chunks = chunks_of_a_long_prompt(DENSE._replace(attention=attention), 1)[:-1]
    assert chunks == sorted(chunks, reverse=True)
    assert (chunks[0], chunks[-1]) == (71, 19)


def test_a_chunk_pays_for_the_experts_that_it_wakes():
    moe = DENSE._replace(read_dense=1, read_experts=144, active_share=1 / 16)
    assert set(chunks_of_a_long_prompt(moe, 1)[:-1]) == {11}
