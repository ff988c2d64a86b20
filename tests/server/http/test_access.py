import pytest

from tests.helpers import until
from tests.server.harness import chat, endless, serving
from tests.support.client import Response, connect, fetch, request_bytes
from tests.support.transports import CHAT, HANDSHAKE, SOCKET, TEXT, open_socket

KEY = "s3cret/+="


async def statuses(port, headers):
    """What a page or a program gets with these headers, on every kind of route."""
    found = {
        (await fetch(port, CHAT, chat(), headers)).status,
        (await fetch(port, TEXT, chat(prompt="a"), headers)).status,
        (await fetch(port, "/v1/models", None, headers)).status,
        (await fetch(port, "/metrics", None, headers)).status,
    }
    async with await connect(port) as stream:
        await stream.send_all(request_bytes(SOCKET, None, HANDSHAKE | headers))
        status = int((await stream.receive_some()).split()[1])
    return found | {200 if status == 101 else status}


async def test_a_key_guards_every_route_but_health(tiny):
    async with serving(tiny, api_key=KEY) as server:
        for headers, status in [
            ({}, 401),
            ({"authorization": "Bearer"}, 401),
            ({"authorization": f"Bearer {KEY}x"}, 401),
            ({"authorization": "Bearer caf\xe9"}, 401),
            ({"authorization": f"Basic {KEY}"}, 401),
            ({"authorization": f"Bearer {KEY}"}, 200),
            ({"authorization": f"bearer   {KEY}"}, 200),
            ({"x-api-key": KEY, "host": "llm.example", "origin": "https://app.example"}, 200),
        ]:
            assert await statuses(server.port, headers) == {status}, headers
        for path, status in [
            ("/health", 200),
            ("/health/live", 200),
            ("/health/../metrics", 401),
            ("//v1/models/", 401),
            ("/nowhere", 401),
        ]:
            assert (await fetch(server.port, path)).status == status, path


async def test_a_browser_sends_its_key_as_a_subprotocol(tiny):
    async with serving(tiny, api_key=KEY) as server:
        async with open_socket(
            server.port, subprotocols=["tercet", "key.s3cret%2F%2B%3D"]
        ) as socket:
            assert socket.connection.subprotocol == "tercet"
            await socket.send("a", chat())
            assert (await socket.ending())[1]["type"] == "done"
        wrong = HANDSHAKE | {"sec-websocket-protocol": "tercet, key.wrong"}
        assert (await fetch(server.port, SOCKET, None, wrong)).status == 401


async def test_a_hang_up_is_seen_with_a_key_too(tiny):
    async with serving(tiny, api_key=KEY) as server:
        async with await connect(server.port) as stream:
            await stream.send_all(request_bytes(CHAT, endless(), {"x-api-key": KEY}))
            await until(lambda: server.statistics.blocks_held)
        await until(lambda: not server.statistics.blocks_held)
        assert server.statistics.generated_tokens < 20_000


def page(origin, host):
    return {"host": host, **({"origin": origin} if origin else {})}


async def test_with_no_key_only_pages_of_our_own_origin_get_in(server):
    for headers, status in [
        (page(None, "localhost:8000"), 200),
        (page(None, "[::1]:8000"), 200),
        (page(None, "LOCALHOST."), 200),
        (page("http://127.0.0.1:8000", "127.0.0.1:8000"), 200),
        (page("https://evil.example", "127.0.0.1:8000"), 403),
        (page("http://localhost:3000", "localhost:8000"), 403),
        (page("null", "localhost:8000"), 403),
        (page("http://evil.example:8000", "evil.example:8000"), 403),  # DNS rebinding
        (page(None, "localhost.evil.example"), 403),
    ]:
        assert await statuses(server.port, headers) == {status}, headers


async def test_beyond_loopback_any_host_is_served_but_not_a_rebound_page(tiny):
    async with serving(tiny, exposed=True) as server:
        for headers, status in [
            (page(None, "llm.example"), 200),
            (page("http://gpu-box:8000", "gpu-box:8000"), 200),
            (page("http://evil.example:8000", "evil.example:8000"), 403),
        ]:
            assert await statuses(server.port, headers) == {status}, headers


async def test_named_origins_and_hosts_get_in(tiny):
    allowed = {"allow_origin": "https://App.example/, http://b", "allow_host": ["llm.example:443"]}
    async with serving(tiny, **allowed) as server:
        for headers, status in [
            (page("https://app.example", "localhost"), 200),
            (page("https://llm.example", "llm.example"), 200),
            (page("https://app.example.evil.example", "localhost"), 403),
            (page(None, "other.example"), 403),
        ]:
            assert await statuses(server.port, headers) == {status}, headers


@pytest.mark.parametrize("key", [None, KEY])
async def test_cors_is_granted_only_to_named_origins(tiny, key):
    async with serving(tiny, api_key=key, allow_origin="https://app.example") as server:
        for origin, granted in ("https://app.example", True), ("https://evil.example", False):
            asking = {"origin": origin, "access-control-request-headers": "authorization"}
            async with await connect(server.port) as stream:
                await stream.send_all(request_bytes(CHAT, None, asking).replace(b"GET", b"OPTIONS"))
                preflight = Response(stream)
                assert (await preflight.head() == 204) == granted
            reply = await fetch(server.port, CHAT, chat(), {"origin": origin, "x-api-key": KEY})
            for response in preflight, reply:
                allowed = response.headers.get("access-control-allow-origin")
                assert allowed == (origin if granted else None)
