"""Deadlines, overload, and faults, as each transport's client sees them."""

import time
from contextlib import AsyncExitStack
from functools import partial

import pytest
import trio
import trio.testing

from tercet_server.api.common import rendering
from tercet_server.api.openai.chat import ChatRequest
from tercet_server.http.access import Caller
from tercet_server.http.errors import ApiError
from tercet_server.requests import scope as request_scope
from tests.helpers import together, until
from tests.server.harness import answer, chat, endless, post, serving
from tests.support.client import fetch, open_request
from tests.support.transports import CHAT, TRANSPORTS, ending, pending


@pytest.mark.parametrize("by_flag", [False, True])
async def test_a_deadline_returns_the_text_so_far(tiny, steps, by_flag):
    def dawdle(plan):
        if len(plan[0].output) == 5:
            time.sleep(1.5)

    async def outcome(server, transport):
        body = endless(deadline_seconds=999 if by_flag else 1.5, logit_bias={"70": 100})
        text, reason = await ending(server.port, transport, body)
        return len(text), reason, server.statistics.blocks_held

    steps.before = dawdle
    async with AsyncExitStack() as stack:  # a server for each transport, so that they wait at once
        start = partial(serving, tiny, speculate="off", request_timeout=1.5 if by_flag else None)
        asks = [partial(outcome, await stack.enter_async_context(start()), t) for t in TRANSPORTS]
        assert await together(*asks) == [(5, "deadline", 0)] * len(TRANSPORTS)


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_a_deadline_that_passes_in_the_queue_is_a_504(tiny, transport):
    async with serving(tiny, max_running=1) as server, pending(server.port, "whole", endless()):
        await until(lambda: server.statistics.running)
        body = chat(deadline_seconds=0.1)
        assert await ending(server.port, transport, body) == ("", "deadline_exceeded")
        assert (await post(server.port, body | {"stream": transport == "stream"}))[0] == 504


@pytest.mark.parametrize("transport", ["stream", "websocket"])
async def test_a_deadline_frees_the_blocks_of_a_stalled_reader(server, transport):
    body = endless(deadline_seconds=2, logprobs=True, top_logprobs=20)
    async with pending(server.port, transport, body, small_window=True):
        await until(lambda: server.statistics.blocks_held)
        await until(lambda: not server.statistics.blocks_held)
    count, labels = server.state.metrics.registry.get_sample_value, {"model": "tiny"}
    await until(lambda: count("tercet_requests_total", labels | {"outcome": "deadline"}))
    assert server.statistics.generated_tokens < 5000


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("outcome", ["deadline", "cancelled"])
async def test_a_hang_up_is_not_counted_for_a_request_that_was_ending(
    server, steps, transport, outcome
):
    with steps.held():  # so its blocks cannot be freed before the hang-up is seen
        async with pending(server.port, transport, endless()):
            await steps.begun(1)
            [scope] = server.live_requests
            if outcome == "deadline":
                scope.cancel_scope.deadline = trio.current_time()
            else:
                scope.stop("operator")
        await trio.testing.wait_all_tasks_blocked(0.05)
    await until(lambda: not server.state._live)
    count = server.state.metrics.registry.get_sample_value
    assert count("tercet_requests_total", {"model": "tiny", "outcome": outcome}) == 1


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_runaway_replies_end(tiny, transport):
    async with serving(tiny, default_max_tokens=600) as server:
        body = chat(max_tokens=None, ignore_eos=False, logit_bias={"2": -100})
        assert (await ending(server.port, transport, body))[1] == "default_max_tokens"
        body["logit_bias"] = {"70": 100}
        assert (await ending(server.port, transport, body))[1] == "repetition"


async def test_a_full_queue_answers_429_until_there_is_room(tiny):
    async with serving(tiny, max_running=1, max_waiting=1) as server:
        async with pending(server.port, "whole", endless()):
            async with pending(server.port, "whole", endless()):
                await until(lambda: server.statistics.waiting)
                for transport in TRANSPORTS:
                    assert await ending(server.port, transport, chat()) == ("", "overloaded")
                response = await fetch(server.port, CHAT, chat(stream=True))
                assert (response.status, response.headers["retry-after"]) == (429, "1")
        await until(lambda: not server.statistics.running)
        await answer(server.port, chat())


async def test_a_long_wait_brings_keep_alives_and_later_errors_come_in_the_stream(
    tiny, monkeypatch
):
    monkeypatch.setattr(rendering, "PING_SECONDS", 0.05)
    async with serving(tiny, max_running=1) as server, pending(server.port, "whole", endless()):
        await until(lambda: server.statistics.running)
        body = chat(stream=True, deadline_seconds=1)
        async with open_request(server.port, CHAT, body) as response:
            [event] = [event async for event in response]
    assert (response.status, event["error"]["code"]) == (200, "deadline_exceeded")
    assert response.comments >= 2


@pytest.mark.parametrize("after", [0, 5])
@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_a_request_that_fails_in_the_model_is_told_so(loop, server, steps, transport, after):
    def fail(plan):
        if len(plan[0].output) >= after and plan[0].request.max_tokens == 11:
            raise RuntimeError("a kernel failed")

    steps.before = fail
    assert (await ending(server.port, transport, chat(max_tokens=11)))[1] == "generation_failed"
    assert server.statistics.blocks_held == 0
    await answer(server.port, chat())


async def test_health_follows_the_step_loop(tiny, steps):
    async def health_is(status, state):
        response = await fetch(server.port, "/health")
        report = await response.json()
        return (response.status, report["models"]["tiny"]["state"]) == (status, state)

    async with serving(tiny, step_timeout=4) as server, trio.open_nursery() as nursery:
        assert await health_is(200, "ready")
        with steps.held():
            nursery.start_soon(answer, server.port, chat())
            await until(lambda: health_is(503, "stuck"))
            assert (await fetch(server.port, "/health/live")).status == 200
        await until(lambda: health_is(200, "ready"))


async def test_a_whole_reply_is_cut_before_its_logprobs_fill_the_memory(server, monkeypatch):
    monkeypatch.setattr(request_scope, "MAX_COLLECTED_LOGPROBS", 2000)
    letters = {70: 100, 71: 100}  # as a special token would not be in `content`
    choices, _ = await answer(server.port, endless(n=2, top_logprobs=19, logit_bias=letters))
    assert [choice["stop_reason"] for choice in choices] == ["too_many_logprobs"] * 2
    assert 100 < sum(len(choice["logprobs"]["content"]) for choice in choices) < 2000


async def test_a_short_request_gets_in_beside_one_that_fills_every_place(loop, server):
    async with pending(server.port, "whole", endless(n=128)):
        await until(lambda: server.statistics.running == 64)
        await answer(server.port, chat())
        assert server.statistics.running + server.statistics.waiting == 128


async def test_a_failure_that_was_unread_at_a_cancel_is_still_the_answer(server, steps):
    steps.before = lambda plan: 1 / (len(plan[0].output) < 3)
    async with server.state.open_request(CHAT, Caller(server.state.keys.anonymous)) as scope:
        scope.generate(ChatRequest(**endless()).to_input())
        await until(lambda: len(steps.plans) > 3 and not server.statistics.running)
        scope.stop("cancelled")
        with pytest.raises(ApiError, match="division by zero"):
            await scope.collect()
    assert scope.stats.outcome == "failed"
