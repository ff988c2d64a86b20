"""Images in each API. Every URL here is a mock on loopback that the test has started."""

import base64
import random
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest
import trio

from tercet_server.requests import images
from tests.helpers import together, until
from tests.server.harness import answer, chat, endless, post, serving
from tests.support.client import idle, metrics_reach, open_request
from tests.support.transports import CHAT
from tests.vision import data_url, picture, saved

PNG = saved(picture(0))


def showing(*urls, make=chat, **fields):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}} for url in urls]
    return make([*parts, {"type": "text", "text": "the fox"}], **fields)


async def refusal(server, body):
    status, reply = await post(server.port, body)
    assert (status, reply["error"]["param"]) == (400, "messages"), reply
    return reply["error"]["message"]


async def test_every_api_gives_the_same_reply(seeing):
    url, encoded = data_url(PNG), base64.b64encode(PNG).decode()
    async with serving(seeing) as server:
        [choice], tokens = expected = await answer(server.port, showing(url))
        assert await answer(server.port, showing(data_url(saved(picture(1))))) != expected
        wrapped, safe = base64.encodebytes(PNG).decode(), base64.urlsafe_b64encode(PNG).decode()
        for untidy in f" DATA:image/jpeg;base64,{wrapped}", f"data:;base64,{safe.rstrip('=')}":
            assert await answer(server.port, showing(untidy)) == expected

        block = {"type": "image", "source": {"type": "base64", "data": encoded}}
        _, message = await post(server.port, chat([block, "the fox"]), "/v1/messages")
        assert message["content"][0]["text"] == choice["message"]["content"]
        _, count = await post(server.port, chat([block, "the fox"]), "/v1/messages/count_tokens")
        assert count == {"input_tokens": tokens}

        body = chat([{"type": "input_image", "image_url": url}, "the fox"])
        _, response = await post(server.port, body | {"input": body["messages"]}, "/v1/responses")
        assert response["output"][0]["content"][0]["text"] == choice["message"]["content"]
        again = {"input": "a", "previous_response_id": response["id"], "max_output_tokens": 1}
        _, response = await post(server.port, again, "/v1/responses")
        assert response["usage"]["input_tokens_details"]["cached_tokens"] > tokens - 16

        for bad, complaint in [
            (data_url(PNG[:500]), "image 2 in messages is damaged"),
            (data_url(b"<svg/>"), "not in any of the formats"),
            ("data:image/png;base64,!!", "not valid base64"),
            ("picture.png", "not a data, http or https URL"),
        ]:
            assert complaint in await refusal(server, showing(url, bad))
        assert "at most 64" in await refusal(server, showing(*[data_url(b"")] * 65))


async def test_image_requests_that_are_dropped_midway_leave_nothing_behind(seeing, capfd):
    pick, finished = random.Random(0), []

    async def client(number):
        make = endless if number % 3 == 0 else chat
        body = showing(data_url(saved(picture(number % 40))), make=make, stream=True)
        with trio.move_on_after(pick.random() if make is endless else 120):
            async with open_request(server.port, CHAT, body) as response:
                chunks = [chunk async for chunk in response]
            assert chunks[-1]["choices"][0]["finish_reason"] == "length"
            finished.append(number)

    async with serving(seeing) as server:
        await together(*(partial(client, number) for number in range(100)))
        assert {number for number in range(100) if number % 3} <= set(finished)
        await metrics_reach(server.port, idle)
    assert "Traceback" not in "".join(capfd.readouterr())


@asynccontextmanager
async def image_host():
    """Yields its port, the paths that it was asked for, and an event for a hang-up on /stall."""
    asked, hung_up = [], trio.Event()

    async def handle(stream):
        asked.append(path := (await stream.receive_some()).split()[1].decode())
        status, extra, body = {
            "/a.png": (200, "", PNG),
            "/big": (200, "", bytes(60_000)),
            "/again": (302, "location: /a.png\r\n", b""),
            "/loop": (302, "location: /loop\r\n", b""),
            "/away": (302, f"location: http://127.0.0.1:{port}/secret\r\n", b""),
        }.get(path, (404, "", b""))
        with suppress(trio.BrokenResourceError):
            if path == "/stall":
                await stream.receive_some()
                hung_up.set()
                return
            head = f"HTTP/1.1 {status} X\r\n{extra}content-length: {len(body)}\r\n\r\n"
            await stream.send_all(head.encode() + body)

    async with trio.open_nursery() as nursery:
        [listener] = await nursery.start(partial(trio.serve_tcp, handle, 0, host="127.0.0.1"))
        port = listener.socket.getsockname()[1]
        yield port, asked, hung_up
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("allowed", [[], ["public"]], ids=str)
async def test_a_local_url_is_not_fetched_unless_it_is_named(seeing, allowed):
    async with (
        image_host() as (port, asked, _),
        serving(seeing, allow_image_urls=allowed) as server,
    ):
        for host in "localhost", "127.0.0.1", "[::ffff:127.0.0.1]":
            message = await refusal(server, showing(f"http://{host}:{port}/a.png"))
            assert "--allow-image-urls" in message
    assert asked == []


async def test_a_fetch_has_limits_and_ends_with_its_request(seeing, monkeypatch):
    flags = {"allow_image_urls": ["LocalHost", "public"], "max_body_bytes": 50_000}
    async with image_host() as (port, asked, hung_up), serving(seeing, **flags) as server:
        base, expected = (
            f"http://localhost:{port}",
            await answer(server.port, showing(data_url(PNG))),
        )
        for path in "/a.png", "/again":
            assert await answer(server.port, showing(base + path)) == expected
        for path, complaint in [
            ("/away", "does not allow"),
            ("/loop", "more than 5 redirects"),
            ("/big", "50000 bytes"),
            ("/missing", "answered 404"),
        ]:
            assert complaint in await refusal(server, showing(base + path))
        assert "/secret" not in asked
        async with open_request(server.port, CHAT, showing(f"{base}/stall")):
            await until(lambda: "/stall" in asked)
        with trio.fail_after(5):
            await hung_up.wait()
        monkeypatch.setattr(images, "MAX_SECONDS", 0.1)
        assert "within 0.1 s" in await refusal(server, showing(f"{base}/stall"))


def test_which_addresses_are_public():
    """Nothing connects to these."""
    assert all(map(images.is_public, ["9.9.9.9", "2620:fe::9", "::ffff:9.9.9.9"]))
    private = ["10.0.0.1", "100.64.0.1", "169.254.0.1", "0.0.0.0", "224.0.0.1", "::1", "fd00::1"]
    assert not any(
        map(images.is_public, [*private, "64:ff9b::10.0.0.1", "2002:a00:1::", "::10.0.0.1"])
    )
