"""No client, and no fault of the host, stops the server or a bystander."""

import gc
import gzip
import itertools
import json
import time
import tracemalloc
from contextlib import AsyncExitStack, nullcontext, suppress

import psutil
import pytest
import trio
import trio.testing
from hypercorn.protocol.ws_stream import WebsocketBuffer

from tercet_engine import Client
from tercet_server.http import connection
from tercet_server.http.body import BodyBudget
from tercet_server.http.connection_limit import ConnectionLimit
from tercet_server.http.errors import ApiError
from tests.forking import forks_in, launch
from tests.helpers import until
from tests.server.harness import answer, chat, endless, post, read_to_end, serving
from tests.support import floods
from tests.support.client import connect, fetch, open_request, read_metrics, request_bytes
from tests.support.launch import SERVE
from tests.support.transports import (
    CHAT,
    SOCKET,
    TRANSPORTS,
    ending,
    fragments,
    frame,
    open_raw_socket,
    open_socket,
    pending,
)


async def test_idle_connections_past_the_descriptor_limit_give_way(tiny):
    floods.allow_many_descriptors()
    with launch([*SERVE, tiny], max_descriptors=(1024, 1024)) as server:
        async with open_request(server.port, CHAT, endless(stream=True), small_window=True) as live:
            await anext(live)
            async with AsyncExitStack() as stack:
                idle = [
                    await stack.enter_async_context(await connect(server.port)) for _ in range(1100)
                ]
                await answer(server.port, chat(guided_regex="a+"))  # it starts a process
                assert await read_to_end(idle[0]) == b""
            # A closed connection would have ended its request, and freed the blocks.
            assert (await read_metrics(server.port))["kv_blocks_held"]
        assert "Traceback" not in server.output


async def test_idle_websockets_and_slow_bodies_give_way_but_busy_ones_never(tiny, steps):
    async with serving(tiny, max_connections=3) as server, AsyncExitStack() as stack:
        enter, port = stack.enter_async_context, server.port
        await enter(open_socket(port))
        slow = await enter(await connect(port))
        await slow.send_all(
            b"POST /tokenize HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n"
        )
        with steps.held():
            for count, transport in enumerate(TRANSPORTS, 1):
                await enter(pending(port, transport, endless()))
                await until(lambda count=count: len(server.live_requests) == count)
            assert await read_to_end(slow) == b""
            assert (await read_to_end(await enter(await connect(port)))).startswith(b"HTTP/1.1 503")
            assert len(server.live_requests) == 3


async def test_connections_that_send_nothing_do_not_close_a_websocket_about_to_be_used(tiny):
    async with serving(tiny, max_connections=4) as server, AsyncExitStack() as stack:
        socket = await stack.enter_async_context(open_socket(server.port))
        silent = [await stack.enter_async_context(await connect(server.port)) for _ in range(8)]
        assert await read_to_end(silent[4]) == b""
        await socket.send("a", chat())
        assert (await socket.ending())[1]["type"] == "done"


async def test_a_connection_whose_request_is_unread_does_not_give_way(autojump_clock):
    async def hold(name, task_status):
        assert await limit.admit()
        with limit.hold(lambda: name == "unread"):
            task_status.started()
            await trio.sleep_forever()
        closed.append(name)

    limit, closed = ConnectionLimit(2), []
    async with trio.open_nursery() as nursery:
        for name in "unread", "silent", "newcomer":
            await nursery.start(hold, name)
            await trio.sleep(1)
        assert closed == ["silent"]
        nursery.cancel_scope.cancel()


async def test_a_server_that_stood_still_does_not_take_a_websocket_for_dead(tiny, steps):
    async with serving(tiny, stall_timeout=0.6) as server, open_socket(server.port) as socket:
        with steps.held():
            await socket.send("a", chat())
            await steps.begun(1)
            time.sleep(0.8)  # noqa: ASYNC251 (no ping can be sent, or answered)
        assert (await socket.ending())[1]["type"] == "done"


def head_of_upload(size):
    head = f"POST /tokenize HTTP/1.1\r\nhost: localhost\r\ncontent-length: {size}\r\n"
    return f"{head}connection: close\r\n\r\n".encode()


async def test_an_upload_under_way_outlasts_idle_connections_that_are_newer(tiny):
    body = json.dumps({"prompt": "a", "padding": "x" * 40_000}).encode()
    async with serving(tiny, max_connections=2) as server, AsyncExitStack() as stack:
        upload = await stack.enter_async_context(await connect(server.port))
        await upload.send_all(head_of_upload(len(body)))
        idle = await stack.enter_async_context(await connect(server.port))
        await trio.testing.wait_all_tasks_blocked(0.05)
        await upload.send_all(body[:20_000])
        await trio.testing.wait_all_tasks_blocked(0.05)
        assert (await fetch(server.port, "/health")).status == 200
        await upload.send_all(body[20_000:])
        assert (await read_to_end(upload)).startswith(b"HTTP/1.1 200")
        assert await read_to_end(idle) == b""


async def test_a_refusal_reaches_a_client_that_is_slow_to_send_its_body(tiny, monkeypatch):
    monkeypatch.setattr(connection, "_LINGER_SECONDS", 0.5)
    async with serving(tiny, max_body_bytes=10_000) as server, await connect(server.port) as upload:
        await upload.send_all(head_of_upload(40 * 2000))
        for _ in range(40):  # a slow link: twice the time that a silent client is given
            await trio.sleep(0.025)
            await upload.send_all(b" " * 2000)
        assert (await read_to_end(upload)).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("fault", floods.LOG_FAULTS)
async def test_it_serves_and_stops_whatever_has_become_of_its_log(tiny, fault):
    # Python notes at its start that a stream is closed, which a fork would miss.
    starting = nullcontext() if fault == "closed" else forks_in(floods)
    with starting, floods.with_log_fault(fault, [*SERVE, tiny]) as (process, port):
        await floods.until_ready(port)
        async with open_socket(port) as socket:
            for _ in range(6000 if fault == "unread" else 1):  # each refusal is a line
                await socket.send("a", kind="wrong")
                await socket.receive()
        await answer(port, chat())
        assert bool((await read_metrics(port))["log_lines_dropped_total"]) == (fault != "closed")
        process.terminate()
        assert process.wait(30) == 0


def test_no_client_can_take_all_the_room_for_bodies():
    def claims(client, count):
        for taken in range(count):
            try:
                budget.claim((client, taken), client, 10**6)
            except ApiError:
                return taken
        return count

    budget, hog = BodyBudget(100 * 10**6), Client(user="hog")
    assert [claims(each, 200) for each in (hog, Client(user="b"), Client(user="c"))] == [75, 12, 0]
    assert claims(Client(tenant="other"), 2) == 2
    budget.claim("small", hog, 1000)
    for taken in range(75):
        budget.release((hog, taken))
    assert claims(Client(user="c"), 20) == 20


async def test_bodies_beyond_the_limit_are_refused_and_small_ones_pass(tiny, steps):
    large = chat(padding="x" * 400_000)
    async with serving(tiny, max_inflight_bytes=1_200_000) as server, AsyncExitStack() as stack:
        with steps.held():
            for count, transport in enumerate(["whole", "websocket"], 1):
                await stack.enter_async_context(pending(server.port, transport, large))
                await until(lambda count=count: len(server.live_requests) == count)
            for transport in TRANSPORTS:
                assert await ending(server.port, transport, large) == ("", "overloaded")
            assert (await post(server.port, {"prompt": "a"}, "/tokenize"))[0] == 200
        await until(lambda: not server.live_requests)
        await until(lambda: not server.state.bodies._held)
        await answer(server.port, large)


@pytest.mark.parametrize("path", [SOCKET, "/v1/responses"])
async def test_a_websocket_message_counts_from_its_first_byte(tiny, path):
    large = chat(input="a", max_tokens=1, padding="é" * 100_000)  # of 600 kB, as ASCII
    kind, last = ("chat", "done") if path == SOCKET else ("response.create", "response.incomplete")

    async def ask():
        await socket.send("a", {"stream_id": "a"} | large, kind)
        while (event := await socket.receive())["type"] not in ("error", last):
            pass
        return event

    async with serving(tiny, max_inflight_bytes=1_200_000) as server:
        async with open_socket(server.port, path) as socket:
            async with open_raw_socket(server.port, path) as upload:
                await upload.send_all(frame(b" " * 10**6)[:800_000])
                await until(lambda: server.state.bodies._held[None] > 790_000)
                refusal = await ask()
                assert refusal["error"]["code"] == "overloaded"
                assert refusal["id" if path == SOCKET else "stream_id"] == "a"
            await until(lambda: not server.state.bodies._held)
            assert (await ask())["type"] == last


async def test_a_message_in_tiny_fragments_is_read_whole_while_others_run(tiny, monkeypatch):
    async def watch():
        while True:
            between_turns.append(0)
            await trio.lowlevel.checkpoint()

    def extend(buffer, event):
        between_turns[-1] += 1
        stock(buffer, event)

    between_turns, stock = [], WebsocketBuffer.extend
    monkeypatch.setattr(WebsocketBuffer, "extend", extend)
    monkeypatch.setattr(connection, "_FRAMES_SECONDS", 0)  # as if each slice took its time
    message = json.dumps(chat("漢字 é", type="chat", id="a"), ensure_ascii=False).encode()
    async with serving(tiny) as server, trio.open_nursery() as nursery:
        expected = await ending(server.port, "whole", chat("漢字 é"))
        nursery.start_soon(watch)
        async with open_socket(server.port) as socket:
            await socket.connection._stream.send_all(fragments(message.rjust(20_000), 1))
            assert (await socket.ending())[0] == expected[0]
        nursery.cancel_scope.cancel()
    assert sum(between_turns) == 20_000
    assert max(between_turns) < 1000


async def test_a_websocket_message_that_trickles_closes_its_socket(tiny):
    async def trickle():
        with suppress(trio.BrokenResourceError):
            for opcode in itertools.chain([1], itertools.repeat(0)):
                await stream.send_all(frame(b" ", opcode, last=False))
                await trio.sleep(0.05)

    async with serving(tiny, stall_timeout=0.5) as server, open_raw_socket(server.port) as stream:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trickle)
            assert (await read_to_end(stream)).endswith((1008).to_bytes(2))
            nursery.cancel_scope.cancel()


async def test_uploads_that_are_cut_off_are_freed_with_no_garbage_collection(tiny, request):
    async with serving(tiny) as server:
        await floods.cut_uploads(server.port, 4, 1000)
        gc.disable()
        tracemalloc.start()
        request.addfinalizer(gc.enable)
        request.addfinalizer(tracemalloc.stop)
        await floods.cut_uploads(server.port, 12)
        async with await connect(server.port) as stream:
            zipped = gzip.compress(b" " * 6_000_000)
            await stream.send_all(request_bytes(CHAT, zipped, {"content-encoding": "gzip"})[:-1])
            await until(lambda: server.state.bodies._held[None] > 5_000_000)
        async with open_socket(server.port) as socket:  # nor does an open one keep its last
            await socket.send("a", chat(padding=" " * 6_000_000))
            await socket.ending()
            await until(lambda: len(server.state._live) == 1)
            ours = [tracemalloc.Filter(False, "*/trio_websocket/*")]
            traces = tracemalloc.take_snapshot().filter_traces(ours).traces
        assert sum(trace.size for trace in traces) < 5_000_000  # of the 84 MB sent


async def test_a_history_of_eight_screenshots_is_within_the_default_limit(server):
    image = {"type": "image_url", "image_url": {"url": "data:;base64," + "A" * 1_400_000}}
    turns = [{"role": "user", "content": [image]}, {"role": "assistant", "content": "Seen."}] * 8
    for transport in "whole", "websocket":
        body = chat(messages=[*turns, {"role": "user", "content": "And?"}])
        assert (await ending(server.port, transport, body))[1] is None


async def test_the_memory_of_a_burst_of_large_bodies_goes_back_to_the_system(tiny):
    with launch([*SERVE, tiny]) as server:
        await answer(server.port, chat())
        process = psutil.Process(server.process.pid)
        before = process.memory_info().rss
        assert (await floods.refused_bodies(server.port, 100)).keys() <= {400, 404, 429}
        await until(lambda: process.memory_info().rss < before + 60e6)  # of the 300 MB sent


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_a_large_request_is_freed_with_no_garbage_collection(tiny, request, transport):
    text = "x" * 3_000_000
    faults = {}, {"top_p": 2}, {"model": "x"}, {"stop": 5}, {"n": 2, "best_of": 9}
    bodies = [chat(text, **fault) for fault in faults]
    bodies += chat(padding=text), endless(padding=text, deadline_seconds=0.05)
    bodies += [chat(tools=[{"type": "function", "function": {"name": "f", "description": text}}])]

    async def send_all():
        for body in bodies:
            await ending(server.port, transport, body)
        async with pending(server.port, transport, endless(padding=text)):
            await until(lambda: server.live_requests)
        for path in "/v1/embeddings", "/v1/responses", "/v1/messages", "/tokenize", "/missing":
            await fetch(server.port, path, chat(text, input=text))
        await fetch(server.port, CHAT, f'{{"not json": "{text}'.encode())
        await until(lambda: not server.state._live)

    def held():
        ours = [tracemalloc.Filter(False, f"*/{name}/*") for name in ("support", "trio_websocket")]
        traces = tracemalloc.take_snapshot().filter_traces(ours).traces
        return [str(trace.traceback) for trace in traces if trace.size > 10**6]

    async with serving(tiny) as server:
        await answer(server.port, chat())
        gc.disable()
        tracemalloc.start()
        request.addfinalizer(gc.enable)
        request.addfinalizer(tracemalloc.stop)
        await send_all()
        await answer(server.port, chat())
        assert held() == []
