"""A reply gets the drafts that pay, and none at another's expense."""

import pytest

from tercet_engine.scheduler.cost_model import AttentionCost, CostModel
from tercet_engine.scheduler.draft_budget import DraftBudget
from tercet_engine.types.plan import Decode, Offer
from tests.engine.scheduler.fake_runner import make_request

# Reading the weights takes as long as five rows.
DENSE = CostModel(overhead=0, per_row=1, read_dense=5)
MOE = DENSE._replace(read_dense=1, read_experts=64, active_share=1 / 16)


def decodes(count, length=0):
    return [Decode(make_request(n, [1] * 1000, 9999), [1] * length, 31) for n in range(count)]


def offer(chance, cost=0):
    return Offer([chance**depth for depth in range(1, 32)], cost)


def lone_drafts(cost_model, its_offer):
    return DraftBudget(cost_model).allot(decodes(1), [its_offer], 63).counts[0]


def test_likelier_and_cheaper_drafts_go_further():
    assert [lone_drafts(DENSE, offer(chance)) for chance in (0.04, 0.5, 0.9, 1)] == [0, 2, 6, 31]
    assert [lone_drafts(DENSE, offer(0.7, cost)) for cost in (0, 1, 4)] == [3, 2, 0]


def test_experts_and_recurrent_state_make_drafts_dear():
    assert [lone_drafts(MOE, offer(chance)) for chance in (0.7, 0.9)] == [0, 2]
    assert lone_drafts(DENSE._replace(per_draft=3), offer(0.5)) == 0


def test_a_crowd_has_no_room_unless_it_waits_for_its_keys_and_values():
    assert [DraftBudget(DENSE).is_crowded(decodes(n)) for n in (1, 8, 16)] == [False, False, True]
    long = DENSE._replace(attention=[AttentionCost(window=9999, per_query=0.001, read=0.005)])
    assert not DraftBudget(long).is_crowded(decodes(32))


@pytest.mark.parametrize("cost_model", [DENSE, MOE, DENSE._replace(read_dense=40)])
def test_a_reply_with_no_drafts_loses_little_to_its_neighbours(cost_model):
    budget, time, drafts = DraftBudget(cost_model), 0, 0
    for step in range(1, 301):
        allotment = budget.allot(pair := decodes(2, step), [offer(1), Offer()], 62)
        budget.settle(pair, allotment)
        time += cost_model.decode(2 + sum(allotment.counts))
        drafts += allotment.counts[0]
        assert time <= 1.03 * step * cost_model.decode(2)
    assert drafts > 10


def test_replies_that_all_gain_share_the_cost():
    assert DraftBudget(DENSE).allot(decodes(2), [offer(0.9)] * 2, 62).counts == [4, 4]
