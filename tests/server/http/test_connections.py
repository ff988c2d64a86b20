"""Nothing on one connection reaches another, under `tercet serve` and under `hypercorn`."""

import json
import random
import ssl
from contextlib import suppress

import pytest
import trio
import trustme

from tests.server.harness import HYPERCORN, answer, busy, chat, endless, read_to_end, serving
from tests.support.client import Response, connect, fetch, idle, metrics_reach, request_bytes
from tests.support.launch import launch
from tests.support.transports import CHAT, HANDSHAKE, SOCKET, frame, open_socket, pending

HTTP2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes.fromhex("000000040000000000")
H2C = {"connection": "upgrade, http2-settings", "upgrade": "h2c", "http2-settings": "!\xff"}
HOSTILE = {
    "a subprotocol that is not ASCII": request_bytes(
        SOCKET, None, HANDSHAKE | {"sec-websocket-protocol": "caf\xe9"}
    ),
    "a frame in the handshake's packet": request_bytes(SOCKET, None, HANDSHAKE) + frame(b"{}"),
    "a handshake of another version": request_bytes(
        SOCKET, None, HANDSHAKE | {"sec-websocket-version": "1"}
    ),
    "a handshake on no route": request_bytes("/nowhere", None, HANDSHAKE),
    "HTTP/2 with a path that is not ASCII": HTTP2
    + bytes.fromhex("000006 01 05 00000001 8286 0402fffe"),
    "a bad chunk": b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\n"
    b"transfer-encoding: chunked\r\n\r\nzz\r\n",
    "endless headers": b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 20_000,
    "TLS": bytes.fromhex("160301") + bytes(200),
}


@pytest.mark.parametrize("name", HOSTILE)
async def test_a_broken_client_costs_only_its_connection(process, name):
    async with open_socket(process.port) as bystander:
        async with await connect(process.port) as stream:
            await stream.send_all(HOSTILE[name])
            assert not (await read_to_end(stream)).startswith((b"HTTP/1.1 2", b"HTTP/1.1 5"))
        await bystander.send("a", chat())
        assert (await bystander.ending())[1]["type"] == "done"


async def test_mangled_requests_never_get_a_500_or_end_the_process(process):
    pick = random.Random(0)
    originals = [
        request_bytes(CHAT + "?a=b", chat(), {"content-type": "application/json; charset=utf-8"}),
        request_bytes("http://localhost/v1/models/a%20b", None, {"origin": "http://localhost"}),
        request_bytes("/metrics", None, {"accept": "application/openmetrics-text; version=1.0.0"}),
        request_bytes(SOCKET, None, HANDSHAKE | {"sec-websocket-protocol": "tercet"}),
        HTTP2,
    ]
    for _ in range(500):
        data = bytearray(pick.choice(originals))
        for _ in range(pick.randint(1, 3)):
            at = pick.randrange(len(data))
            data[at : at + pick.randint(0, 2)] = [pick.choice(b'\xff\x00[]%:/?.;,"\\ 9\r\n')]
        async with await connect(process.port) as stream:
            await stream.send_all(data)
            with trio.move_on_after(0.02), suppress(trio.BrokenResourceError):
                assert not (await stream.receive_some()).startswith(b"HTTP/1.1 500"), data
    await answer(process.port, chat())


async def test_an_upgrade_to_http2_is_declined(process):
    assert (await fetch(process.port, "/health", None, H2C)).status == 200


@pytest.mark.parametrize("behind", [b"\r\n", request_bytes("/health"), b"x" * 300_000], ids=len)
async def test_a_hang_up_is_seen_behind_unread_bytes(process, behind):
    start = await metrics_reach(process.port, idle)
    async with pending(process.port, "whole", endless()) as stream:
        await stream.send_all(behind)
        await metrics_reach(process.port, busy)
    end = await metrics_reach(process.port, idle)
    assert end["generated_tokens_total"] - start["generated_tokens_total"] < 20_000


async def test_a_hang_up_is_seen_behind_unread_websocket_messages(process):
    start = await metrics_reach(process.port, idle)
    async with pending(process.port, "websocket", endless(), small_window=True) as stream:
        await metrics_reach(process.port, busy)
        await stream.send_all(frame(b"not JSON") * 3000)  # their errors are never read
        await stream.send_eof()
        end = await metrics_reach(process.port, idle)
    assert end["generated_tokens_total"] - start["generated_tokens_total"] < 20_000


async def test_one_connection_carries_pipelined_requests_and_stray_line_breaks(process):
    requests = [request_bytes(CHAT, chat()), b"\r\n", request_bytes(CHAT, chat(stream=True))]
    last = request_bytes("/health", None, {"connection": "close"})
    async with await connect(process.port) as stream:
        await stream.send_all(b"".join([*requests, b"\r\n", last]))
        assert (await read_to_end(stream)).count(b"HTTP/1.1 200") == 3


@pytest.mark.parametrize("old", [False, True])
async def test_a_connection_that_is_not_kept_alive_is_closed(process, old):
    request = request_bytes(CHAT, chat(stream=True), {} if old else {"connection": "close"})
    for _ in range(10):
        async with await connect(process.port) as stream:
            await stream.send_all(request.replace(b"HTTP/1.1", b"HTTP/1.0") if old else request)
            with trio.fail_after(4):  # before any idle timeout
                assert b"[DONE]" in await read_to_end(stream)


async def test_an_oversize_websocket_message_closes_the_socket(process):
    async with pending(process.port, "websocket", endless()) as stream:
        await metrics_reach(process.port, busy)
        await stream.send_all(frame(b" " * 2**20)[:300_000])
        assert (await read_to_end(stream)).endswith(b"\x88\x02" + (1009).to_bytes(2))
        await metrics_reach(process.port, idle)


async def test_websocket_compression_is_declined(process):
    offer = HANDSHAKE | {"sec-websocket-extensions": "permessage-deflate"}
    async with await connect(process.port) as stream:
        await stream.send_all(request_bytes(SOCKET, None, offer))
        head = await stream.receive_some()
    assert head.startswith(b"HTTP/1.1 101")
    assert b"deflate" not in head


@pytest.mark.parametrize("chunked", [False, True])
async def test_a_client_that_sends_all_of_an_oversize_body_still_reads_its_413(process, chunked):
    body = json.dumps(chat("x" * 10_000_000)).encode()
    request = request_bytes(CHAT, body)
    if chunked:
        head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n"
        request = b"%s%x\r\n%s\r\n0\r\n\r\n" % (head.encode(), len(body), body)
    async with await connect(process.port) as stream:
        await stream.send_all(request)
        response = Response(stream)
        assert "limit of 200000 bytes" in (await response.json())["error"]["message"]
        assert response.status == 413


@pytest.fixture
async def impatient(tiny):
    async with serving(tiny, stall_timeout=0.5) as server:
        yield server


@pytest.mark.parametrize(
    ("opening", "trickle", "expected"),
    [
        (b"", b"", b""),
        (request_bytes("/health"), b"", b"HTTP/1.1 200"),
        (b"GET /health HTTP/1.1\r\nx: ", b"y", b""),
        (request_bytes(CHAT, b"{", {"content-length": "9999"}), b" ", b"HTTP/1.1 408"),
        (request_bytes(SOCKET, None, HANDSHAKE), b"", b"HTTP/1.1 101"),
    ],
    ids=["silent", "idle", "slow headers", "slow body", "dead WebSocket peer"],
)
async def test_a_client_that_dawdles_is_closed(impatient, opening, trickle, expected):
    async def keep_trickling():
        while trickle:
            await trio.sleep(0.1)
            await stream.send_all(trickle)

    async with await connect(impatient.port) as stream, trio.open_nursery() as nursery:
        await stream.send_all(opening)
        nursery.start_soon(keep_trickling)
        assert (await read_to_end(stream))[:12] == expected
        nursery.cancel_scope.cancel()


async def test_clients_that_wait_for_the_server_are_not_taken_for_stalled(impatient, steps):
    async with open_socket(impatient.port) as socket, await connect(impatient.port) as stream:
        with steps.held():
            await stream.send_all(request_bytes(CHAT, chat()))
            await socket.send("a", chat())
            await trio.sleep(1.5)
        assert await Response(stream).head() == 200
        assert (await socket.ending())[1]["type"] == "done"


@pytest.mark.parametrize("transport", ["stream", "websocket"])
async def test_a_reader_that_stalls_is_paused_then_dropped(impatient, transport):
    async def keep_sending():  # so that it is not taken for a dead peer
        with suppress(trio.BrokenResourceError):
            while transport == "websocket":
                await stream.send_all(frame(b"", opcode=10))
                await trio.sleep(0.05)

    alone = await answer(impatient.port, chat())
    opening = pending(impatient.port, transport, endless(), small_window=True)
    async with opening as stream, trio.open_nursery() as nursery:
        nursery.start_soon(keep_sending)
        await metrics_reach(impatient.port, busy)
        assert await answer(impatient.port, chat()) == alone
        end = await metrics_reach(impatient.port, idle)
        nursery.cancel_scope.cancel()
    assert end["generated_tokens_total"] < 10_000


async def test_tls_speaks_only_http1_and_sees_a_hang_up(tiny, tmp_path):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
    context = ssl.create_default_context()
    authority.configure_trust(context)
    context.set_alpn_protocols(["h2", "http/1.1"])
    command = [*HYPERCORN, "--bind", "127.0.0.1:0", "--certfile", pem, "--keyfile", pem]
    with launch(command, {"TERCET_MODEL": str(tiny)}) as server:
        raw = await connect(server.port)
        stream = trio.SSLStream(raw, context, server_hostname="localhost", https_compatible=True)
        async with stream:
            await stream.send_all(request_bytes(CHAT, endless(stream=True)) + b"\r\n")
            assert await anext(Response(stream))
            assert stream.selected_alpn_protocol() == "http/1.1"
        assert server.wait_for("request")["outcome"] == "disconnected"
        # With Hypercorn's default of a worker process, too, a signal ends everything.
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.output
