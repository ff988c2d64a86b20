"""Finds a model's workers, and makes them fail while streams are open."""

import re
import threading
from contextlib import contextmanager
from functools import partial

import psutil
import pytest

from tercet_engine.distributed.group import WorkerGroup
from tests.helpers import together, until
from tests.server.harness import chat
from tests.support.client import fetch
from tests.support.transports import TRANSPORTS, ending

ASKED = [chat(f"the fox {t}", max_tokens=40, seed=n) for n, t in enumerate(TRANSPORTS)]
ASKED[1] |= {"structured_outputs": {"regex": "[a-z ]{60}"}, "repetition_penalty": 1.3}


def groups(log):
    """The process ids of each group that has been started."""
    lines = [line for line in log.splitlines() if "started worker" in line]
    return [[int(pid) for pid in re.findall(r"process (\d+)", line)] for line in lines]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def starts_held():
    """Inside the block, new workers load but do not start, so a recovery cannot end unseen."""
    released, start = threading.Event(), WorkerGroup.start

    def start_when_released(group, facts):
        released.wait()
        return start(group, facts)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(WorkerGroup, "start", start_when_released)
        try:
            yield
        finally:
            released.set()


async def health(server):
    """The HTTP statuses of /health and /health/live, and the model's state."""
    ready, live = [await fetch(server.port, path) for path in ("/health", "/health/live")]
    return ready.status, live.status, (await ready.json())["models"]["tiny"]["state"]


async def reaches(server, state):
    async def has_it():
        return (await health(server))[2] == state

    await until(has_it, 90)
    return await health(server)


async def replies(server):
    asking = (partial(ending, server.port, *each) for each in zip(TRANSPORTS, ASKED, strict=True))
    return await together(*asking)


async def replies_across(fault, server, steps):
    """`replies`, with `fault` called once all of them are in mid-decode."""

    def all_have_tokens():
        return steps.plans and [len(chunk.output) > 4 for chunk in steps.plans[-1]] == [True] * 3

    async def strike():
        with starts_held():
            with steps.held():
                await until(lambda: len(server.live_requests) == len(ASKED))
                steps.plans.clear()
                while not all_have_tokens():
                    begun = len(steps.plans)
                    steps.allow()
                    await steps.begun(begun + 1)
                await fault()
            assert await reaches(server, "recovering") == (503, 200, "recovering")

    return (await together(strike, partial(replies, server)))[1]
