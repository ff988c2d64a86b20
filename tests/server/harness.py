"""A server inside the test's own event loop, on real sockets, and clients for each transport."""

import sys
from contextlib import asynccontextmanager
from functools import partial

import hypercorn.trio
import trio
from hypercorn.config import Config

from tercet_server.cli.serve import create_application
from tercet_server.cli.settings import read_settings
from tercet_server.http.connection import install_connections
from tests.support.client import fetch, open_request
from tests.support.transports import CHAT

HYPERCORN = (sys.executable, "-m", "hypercorn", "-k", "trio", "tercet_server:app")


def chat(content="the fox", **fields):
    """A short seeded request."""
    messages = [{"role": "user", "content": content}]
    return {"messages": messages, "max_tokens": 12, "seed": 1, "ignore_eos": True, **fields}


def endless(content="the fox", **fields):
    return chat(content, max_tokens=100_000, **fields)


class Served:
    def __init__(self, state, port):
        self.state, self.manager = state, state.models
        self.port = port

    @property
    def live_requests(self):
        return self.state.working()

    @property
    def statistics(self):
        return self.state.models.resolve(None).model.engine.statistics()


@asynccontextmanager
async def serving(*models, exposed=False, wrap=lambda app: app, **flags):
    first = {"model": [*map(str, models)], "served_name": "tiny"} if models else {}
    settings = read_settings(**first, **flags)
    application = create_application(settings, exposed=exposed)
    state = application.server
    install_connections(settings.stall_timeout, 0, settings.max_connections)
    config = Config.from_mapping(bind="127.0.0.1:0", errorlog=None)
    stop = trio.Event()
    async with trio.open_nursery() as model_nursery:
        model_nursery.start_soon(state.models.run)
        for each in state.models:
            await each.settled.wait()
            assert each.takes_requests, each.failure
        async with trio.open_nursery() as nursery:
            serve = partial(hypercorn.trio.serve, shutdown_trigger=stop.wait, mode="asgi")
            [url] = await nursery.start(serve, wrap(application), config)
            yield Served(state, int(url.rpartition(":")[2]))
            stop.set()
        model_nursery.cancel_scope.cancel()


async def post(port, body, path=CHAT, headers=None):
    response = await fetch(port, path, body, headers)
    return response.status, await response.json()


async def answer(port, body, path=CHAT, headers=None):
    """The part of a good reply that must not vary."""
    status, reply = await post(port, body, path, headers)
    assert status == 200, reply
    return reply["choices"], reply["usage"]["prompt_tokens"]


async def events(port, body, path=CHAT, headers=None):
    async with open_request(port, path, body | {"stream": True}, headers) as response:
        assert await response.head() == 200
        chunks = [chunk async for chunk in response]
    assert response.done
    return chunks


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def busy(metrics):
    return metrics["kv_blocks_held"] > 0


async def read_to_end(stream):
    """All that comes until the server closes the connection."""
    data = b""
    with trio.fail_after(30):
        try:
            while chunk := await stream.receive_some():
                data += chunk
        except trio.BrokenResourceError:
            pass
    return data
