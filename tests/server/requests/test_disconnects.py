"""A client that leaves takes its work with it."""

import contextvars
import gc
import itertools
import secrets

import pytest
import trio

from tercet_engine.runtime.lease import Lease
from tercet_server.requests.scope import RequestScope
from tests.helpers import until
from tests.server.harness import answer, busy, chat, endless, serving
from tests.support.client import idle, metrics_reach, reset_on_close
from tests.support.transports import TRANSPORTS, pending


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_a_hang_up_in_the_queue_is_never_computed(process, transport):
    async with pending(process.port, "whole", endless()):
        start = await metrics_reach(process.port, decoding_from_now())
        async with pending(process.port, transport, endless("another")):
            await metrics_reach(process.port, lambda m: m["requests_waiting"] == 1)
        still = await metrics_reach(process.port, lambda m: m["requests_waiting"] == 0)
        assert still["requests_running"] == 1
    end = await metrics_reach(process.port, idle)
    assert end["prompt_tokens_total"] == start["prompt_tokens_total"]


def decoding_from_now():
    counts = []

    def decoding(metrics):
        counts.append(metrics["generated_tokens_total"])
        return counts[-1] > counts[0]

    return decoding


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_a_hang_up_in_prefill_frees_the_blocks(process, transport):
    start = await metrics_reach(process.port, idle)
    async with pending(process.port, transport, endless(secrets.token_hex(15_000))):
        await metrics_reach(process.port, busy)
    end = await metrics_reach(process.port, idle)
    assert 0 < end["prompt_tokens_total"] - start["prompt_tokens_total"] < 20_000
    assert end["generated_tokens_total"] == start["generated_tokens_total"]


@pytest.mark.parametrize("how", ["close", "reset", "half-close"])
@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_a_hang_up_in_decode_frees_the_blocks(process, transport, how):
    start = await metrics_reach(process.port, idle)
    async with pending(process.port, transport, endless(n=2)) as stream:
        await metrics_reach(process.port, decoding_from_now())
        if how == "reset":
            reset_on_close(stream)
        await (stream.send_eof() if how == "half-close" else stream.aclose())
        end = await metrics_reach(process.port, idle)
    assert end["generated_tokens_total"] - start["generated_tokens_total"] < 20_000


@pytest.mark.parametrize("stage", ["prefill", "decode"])
@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_no_step_begins_after_the_one_that_a_hang_up_falls_in(
    tiny, loop, steps, transport, stage
):
    async with serving(tiny, step_tokens=64) as server:
        inbox = server.state.models.resolve(None).model.engine._core.leases._inbox
        body = endless("x" * 900 if stage == "prefill" else "x", n=2)
        with steps.held():
            steps.allow(3)
            async with pending(server.port, transport, body):
                await steps.begun(4)
                assert all(chunk.samples == (stage == "decode") for chunk in steps.plans[-1])
            await until(inbox.qsize)  # the hang-up has reached the step thread
            assert server.statistics.blocks_held > 0  # the step may still write them
            steps.allow()
            await until(lambda: server.statistics.blocks_held == 0)
        assert len(steps.plans) == 4


async def test_hang_ups_leave_a_neighbours_reply_unchanged(loop, server):
    body = chat(max_tokens=1500)
    alone = await answer(server.port, body)

    async def churn():
        for transport in itertools.cycle(TRANSPORTS):
            async with pending(server.port, transport, endless(n=3)):
                await until(lambda: server.statistics.running > 1)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(churn)
        assert await answer(server.port, body) == alone
        nursery.cancel_scope.cancel()


class CancelAtCheckpoint(trio.abc.Instrument):
    """Wraps the application, and cancels a call once its tasks have passed so many checkpoints."""

    def __init__(self):
        self.inside = contextvars.ContextVar("inside", default=False)

    def arm(self, checkpoints):
        self.left, self.scope, self.ended = checkpoints, trio.CancelScope(), trio.Event()

    def after_task_step(self, task):
        if task.context.get(self.inside):
            self.left -= 1
            if self.left < 0:
                self.scope.cancel()

    def wrap(self, application):
        async def wrapped(scope, receive, send):
            if scope["type"] == "lifespan":
                await application(scope, receive, send)
                return

            async def send_and_finish(message):
                await send(message)
                if '"type":"done"' in (message.get("text") or ""):
                    self.completed = True
                    self.scope.cancel()

            self.inside.set(True)
            self.completed = False
            try:
                with self.scope:
                    await application(scope, receive, send_and_finish)
                    self.completed = True
            finally:
                self.blocks_at_exit = self.served.statistics.blocks_held
                self.inside.set(False)
                self.ended.set()

        return wrapped


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_a_cancel_at_each_checkpoint_leaves_nothing_behind(tiny, loop, transport, caplog):
    injector = CancelAtCheckpoint()

    async def client():
        try:
            async with pending(injector.served.port, transport, chat(max_tokens=5, n=2)):
                await injector.ended.wait()
        except (AssertionError, trio.BrokenResourceError):  # cancelled within the handshake
            await injector.ended.wait()

    async with serving(tiny, wrap=injector.wrap, step_tokens=8) as injector.served:
        trio.lowlevel.add_instrument(injector)
        injector.arm(10**6)
        await client()
        checkpoints = 10**6 - injector.left
        assert injector.completed
        await trio.testing.wait_all_tasks_blocked(0.05)
        tasks = trio.lowlevel.current_statistics().tasks_living
        cut_short = 0
        for count in range(checkpoints + 10):
            injector.arm(count)
            await client()
            assert injector.blocks_at_exit == 0
            cut_short += not injector.completed
        assert cut_short > 15
        await until(lambda: trio.lowlevel.current_statistics().tasks_living == tasks)
        gc.collect()
        assert not [thing for thing in gc.get_objects() if type(thing) in (Lease, RequestScope)]
    assert "Traceback" not in caplog.text
