"""How clients share the scheduler."""

from collections import Counter
from dataclasses import replace
from itertools import count

import pytest

from tercet_engine import Client
from tercet_engine.scheduler.encoder_scheduler import EncoderScheduler
from tercet_engine.types.encoding import EncoderRequest, Tokens
from tests.engine.scheduler.fake_runner import make_request
from tests.engine.scheduler.test_scheduler import Bench


class Team(Bench):
    """A request's id is its name, with a number."""

    def __init__(self, **options):
        super().__init__(**options)
        self._numbers = count()
        self.tokens = Counter()

    def send(self, name, copies=1, length=10, prompt=4, group=None, **client):
        for _ in range(copies):
            number = next(self._numbers)
            request = make_request((name, number), [number] * prompt, length, group=group)
            self.scheduler.add(replace(request, client=Client(**{"tenant": name} | client)), 9999)

    def run(self, steps):
        for _ in range(steps):
            for (name, _), rows in (step := self.step()).items():
                self.tokens[name] += rows
        return Counter(name for name, _ in step)

    def steps_until(self, name, limit=500):
        return next(steps for steps in range(1, limit) if name in self.run(1))


@pytest.mark.parametrize("places", [1, 2, 8])
@pytest.mark.parametrize("field", ["tenant", "user"])
def test_a_newcomer_waits_for_one_place_however_long_the_backlog(places, field):
    team = Team(max_running=places)
    team.send("hog", 500, **{"tenant": "", field: "hog"})
    for _ in range(5):
        team.run(37)
        team.send("new", **{"tenant": "", field: "new"})
        assert team.steps_until("new") <= 21
    assert team.scheduler.statistics().preemptions == 0


@pytest.mark.parametrize("places", [1, 2, 8])
@pytest.mark.parametrize("weight", [1, 2.5])
def test_tokens_are_shared_by_weight_whatever_the_requests_sizes(places, weight):
    team = Team(max_running=places)
    team.send("a", 600, weight=weight)
    team.send("b", 600, length=25, prompt=30)
    team.run(2400 // places)
    assert team.tokens["a"] / team.tokens["b"] == pytest.approx(weight, rel=0.15)


def test_places_that_are_free_together_are_divided_by_weight():
    team = Team()
    team.send("a", 50, weight=3)
    team.send("b", 50)
    assert team.run(2) == {"a": 6, "b": 2}


def test_a_tenant_gains_nothing_by_having_many_users():
    team = Team(max_running=4)
    for user in range(300):
        team.send("many", user=str(user))
    team.send("one", 300)
    team.run(400)
    assert team.tokens["many"] == pytest.approx(team.tokens["one"], rel=0.1)


def test_a_client_alone_has_every_place_and_owes_nothing_for_it():
    team = Team()
    team.send("small", length=2000)
    team.send("first", 7, length=500)
    assert team.run(495) == {"small": 1, "first": 7}
    team.send("first", 200)
    team.send("second", 200)
    team.tokens.clear()
    team.run(200)
    assert team.tokens["first"] == pytest.approx(team.tokens["second"], rel=0.2)


def test_clients_that_come_once_each_do_not_starve_a_backlog():
    team = Team(max_running=1)
    team.send("hog", 100)
    for number in range(80):
        team.send("visitor", tenant=f"visitor {number}")
        team.run(10)
    assert team.tokens["hog"] > team.tokens["visitor"] / 30 > 0
    assert [name for name, _ in team.ended].count("hog") > 2


def test_a_tenant_stays_within_its_max_running_and_leaves_the_rest_to_others():
    team = Team()
    team.send("capped", 200, max_running=2)
    assert {team.run(1)["capped"] for _ in range(50)} == {2}
    team.send("other", 200)
    assert team.run(55) == {"capped": 2, "other": 6}


def test_priority_orders_one_clients_queue_and_gains_nothing_over_others():
    team = Team(max_running=1)
    team.send("running", tenant="a")
    team.run(1)
    for priority in 5, -1, 0, -7:
        team.send(priority, tenant="a", priority=priority)
    team.send("other", tenant="b", priority=99)
    team.finish()
    assert [name for name, _ in team.ended] == ["running", "other", -7, -1, 0, 5]
    assert team.scheduler.statistics().preemptions == 0


def test_a_request_with_many_replies_gets_its_clients_share_and_lets_a_newcomer_in():
    team = Team()
    team.send("wide", 128, length=300, group="n")
    assert team.run(5) == {"wide": 8}
    team.send("hog", 500)
    assert team.steps_until("hog") == 1
    team.run(1200)
    assert team.tokens["wide"] == pytest.approx(team.tokens["hog"], rel=0.35)
    assert team.scheduler.statistics().preemptions < 8


def test_a_request_that_needs_the_whole_pool_is_not_starved_by_an_earlier_backlog():
    team = Team(blocks=40)
    team.send("hog", 500)
    team.run(3)
    team.send("large", prompt=150)
    assert team.steps_until("large") < 30


def test_embedding_inputs_take_turns_too():
    scheduler = EncoderScheduler(step_tokens=8)
    for number, name in enumerate(["hog"] * 500 + ["new"]):
        scheduler.add(EncoderRequest((name, number), Tokens((1,) * 4), 0, Client(user=name)), 0)
    plan = scheduler.plan()
    assert [chunk.request.id for chunk in plan] == [("hog", 0), ("new", 500)]
    scheduler.rollback(plan)
    plan = scheduler.plan(only={("new", 500)})
    [output] = scheduler.commit(plan, [[0.5]]).outputs
    assert (output.request_id, scheduler.statistics().waiting) == (("new", 500), 500)
