"""A new API plugs in with one entry in `DIALECTS`."""

import json
from urllib.parse import parse_qsl

import pytest
import trio

from tercet_server.api.common import rendering
from tercet_server.api.common.dialect import Dialect, generating
from tercet_server.api.common.generation import GenerationRequest
from tercet_server.api.dialects import DIALECTS
from tests.helpers import until
from tests.server.harness import answer, bearer, post, serving
from tests.support.client import fetch
from tests.support.transports import TEXT


class ToyRequest(GenerationRequest):
    say: str

    def to_input(self):
        return self._to_input([self.say])


class ToyRenderer(rendering.ResponseRenderer):
    def __init__(self, request, stats):
        pass

    async def whole(self, replies):
        return rendering.encode({"said": replies[0].text})

    def events(self, piece):
        return [{"said": piece.text}]


TOY = Dialect(
    paths=("/toy/",),
    read=lambda data: dict(parse_qsl(data.decode())),
    framing=rendering.Framing("application/x-ndjson", lambda event: json.dumps(event) + "\n"),
    error_body=lambda error: {"oops": error.code},
    routes=[generating("/toy/say", ToyRequest, ToyRenderer, "Continue a text.")],
)
ASK = b"say=the+fox&seed=1&max_tokens=12&ignore_eos=true"


@pytest.fixture(autouse=True)
def registered():
    DIALECTS.insert(0, TOY)
    yield
    DIALECTS.remove(TOY)


async def lines(port):
    response = await fetch(port, "/toy/say", ASK + b"&stream=true")
    assert (response.status, response.headers["content-type"]) == (200, "application/x-ndjson")
    return [*map(json.loads, (await response.read()).splitlines())]


async def test_it_reads_its_own_bodies_and_frames_its_own_streams(server):
    body = {"prompt": "the fox", "seed": 1, "max_tokens": 12, "ignore_eos": True}
    [choice], _ = await answer(server.port, body, TEXT)
    assert await post(server.port, ASK, "/toy/say") == (200, {"said": choice["text"]})
    assert "".join(line["said"] for line in await lines(server.port)) == choice["text"]
    _, described = await post(server.port, None, "/openapi.json")
    assert described["paths"]["/toy/say"]["post"]["summary"] == "Continue a text."


async def test_a_refusal_has_its_shape_even_before_any_route(tiny):
    key = bearer("secret")
    async with serving(tiny, api_key="secret", max_body_bytes=100) as server:
        for path, body, headers, status, code in [
            ("/toy/say", ASK, None, 401, "invalid_api_key"),
            ("/toy/say", ASK * 3, key, 413, "request_too_large"),
            ("/toy/other", ASK, key, 404, "not_found"),
            ("/toy/say", None, key, 405, "method_not_allowed"),
            ("/toy/say", b"seed=1", key, 400, "invalid_request"),
        ]:
            assert await post(server.port, body, path, headers) == (status, {"oops": code})


async def test_a_failure_in_a_stream_has_its_shape(server, steps):
    steps.before = lambda plan: 1 / (len(plan[0].output) < 3)
    assert (await lines(server.port))[-1] == {"oops": "generation_failed"}


async def test_a_quiet_stream_does_not_spin_for_want_of_a_ping(server, steps, monkeypatch):
    pings = []
    monkeypatch.setattr(rendering, "PING_SECONDS", 0.01)
    monkeypatch.setattr(
        ToyRenderer, "keep_alive", lambda _: pings.append(trio.current_time()) or ()
    )
    async with trio.open_nursery() as nursery:
        with steps.held():
            nursery.start_soon(lines, server.port)
            await until(lambda: len(pings) >= 5)
    assert pings[4] - pings[0] > 0.03
