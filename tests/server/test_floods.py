"""No client, and no fault of the host, stops the server or a bystander."""

import gc
import json
import tracemalloc
from contextlib import AsyncExitStack

import psutil
import pytest
import trio
import trio.testing

from bench import floods
from bench.client import connect, fetch, open_request, read_metrics
from bench.launch import SERVE, launch
from bench.transports import CHAT, TRANSPORTS, ending, open_socket, pending
from tercet_engine import Client
from tercet_server.http import connection
from tercet_server.http.errors import ApiError
from tercet_server.requests.body_budget import BodyBudget
from tests.helpers import until
from tests.server.harness import answer, chat, endless, post, read_to_end, serving


async def test_idle_connections_past_the_descriptor_limit_give_way(tiny):
    with launch(floods.with_descriptors(1024, [*SERVE, tiny])) as server:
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
    with floods.with_log_fault(fault, [*SERVE, tiny]) as (process, port):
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
        await until(lambda: not server.tracker.bodies._held)
        await answer(server.port, large)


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
        await until(lambda: not server.tracker._live)

    def held():
        ours = [tracemalloc.Filter(False, f"*/{name}/*") for name in ("bench", "trio_websocket")]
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
