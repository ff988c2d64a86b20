"""Which snapshots of recurrent state are kept when the pool has room for only a few."""

import random
from dataclasses import replace
from itertools import count

import pytest

from tercet_engine.scheduler.scheduler import Scheduler
from tercet_engine.types.plan import CacheGroups, ChunkResult, Token
from tests.engine.scheduler.fake_runner import commit, make_request

STATE_BLOCKS = 100  # as for Qwen3.5-0.8B, where a state is as large as 1,600 tokens' keys


class Server:
    def __init__(self, states):
        self._scheduler = Scheduler(
            blocks=states * STATE_BLOCKS,
            block_size=16,
            step_tokens=256,
            max_running=16,
            groups=CacheGroups((None,), STATE_BLOCKS),
        )
        self._ids, self._random = count(), random.Random(0)
        for _ in range(states):  # a server that has run for a while has no empty block
            self.ask([self.text(300)])

    def text(self, length):
        return self._random.choices(range(1, 1000), k=length)

    def ask(self, prompts, reply=60, turn_start=0):
        """Runs them together. Returns each one's cached tokens, and its prompt with its reply."""
        cached, tokens = {}, {next(self._ids): list(prompt) for prompt in prompts}
        for request_id, prompt in tokens.items():
            request = replace(make_request(request_id, prompt, reply), turn_start=turn_start)
            self._scheduler.add(request, reply)
        while plan := self._scheduler.plan():
            sampled = {c.request.id: ChunkResult([Token(*self.text(1))]) for c in plan if c.samples}
            for output in commit(self._scheduler, plan, sampled):
                cached[output.request_id] = output.cached_tokens
                tokens[output.request_id] += [token.id for token in output.result.tokens]
        return [(cached[request_id], tokens[request_id]) for request_id in tokens]


@pytest.mark.parametrize("calls_render_as_generated", [True, False])
def test_the_start_of_a_turn_outlasts_its_tool_calls(calls_render_as_generated):
    server = Server(states=16)
    question = server.text(700)
    [(_, history)], prompt = server.ask([question]), question
    for _ in range(40):
        seen = history if calls_render_as_generated else prompt
        prompt = seen + server.text(90)
        [(cached, history)] = server.ask([prompt], turn_start=len(question))
        assert len(seen) - cached <= 32
    [(cached, _)] = server.ask([question[:-3] + server.text(500)])  # the thoughts are dropped
    assert len(question) - cached <= 32


@pytest.mark.parametrize("drops_thoughts", [True, False])
def test_seven_states_for_each_conversation_keep_all_their_snapshots(drops_thoughts):
    server = Server(states=7 * 6)
    histories = [[] for _ in range(6)]
    for _ in range(8):
        prompts = [history + server.text(100) for history in histories]
        replies = server.ask(prompts)
        for history, (cached, _) in zip(histories, replies, strict=True):
            assert len(history) - cached <= 32
        histories = prompts if drops_thoughts else [tokens for _, tokens in replies]


def test_a_long_prompts_snapshots_are_spread_over_all_of_it():
    server = Server(states=33)
    preamble = server.text(2000)
    hits = [server.ask([preamble + server.text(2000)])[0][0] for _ in range(3)]
    assert hits[0] == 0
    assert hits[1] > 1000
    assert hits[2] == 2000


def test_a_shared_preamble_outlasts_the_requests_that_share_it():
    server = Server(states=16)
    preamble = server.text(1000)
    hits = [server.ask([preamble + server.text(900)], reply=200)[0][0] for _ in range(30)]
    assert set(hits[2:]) == {992}
