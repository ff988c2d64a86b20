"""Starting, draining and exiting."""

import os
import resource
import signal
import socket
import sys

import pytest
import trio
import trio_websocket

from tests import forking
from tests.helpers import together
from tests.server.harness import HYPERCORN, chat, endless, post, serving
from tests.support.client import fetch, metrics_reach, open_request
from tests.support.launch import SERVE, launch
from tests.support.tiny_model import write_tiny_model
from tests.support.transports import CHAT, TRANSPORTS, ending, open_socket, pending

OWN_PROCESS = (*HYPERCORN, "--bind", "127.0.0.1:0", "--workers", "0")
BOTH = pytest.mark.parametrize("command", [SERVE, OWN_PROCESS], ids=["tercet serve", "hypercorn"])


def failure(command, **variables):
    """The last line of a command that must fail with no traceback."""
    done = forking.run(command, env=os.environ | variables)
    assert done.returncode != 0
    assert "Traceback" not in done.stderr
    return done.stderr.splitlines()[-1]


def test_a_busy_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in failure([*SERVE, "--port", str(port)])


def test_a_bad_setting_is_named_as_it_was_given():
    assert "--max-running is '0'" in failure([*SERVE, "--max-running", "0"])
    assert "--quantize is 'int3': input should be 'none', 'int8' or 'int4'" in failure(
        [*SERVE, "--quantize", "int3"]
    )
    assert "--api-key is ''" in failure([*SERVE, "--api-key", ""])
    assert "cannot read the chat template" in failure([*SERVE, "--chat-template", "missing.jinja"])
    assert "TERCET_MAX_CONTEXT is 'big'" in failure(OWN_PROCESS, TERCET_MAX_CONTEXT="big")


def test_a_misspelt_variable_does_not_start_a_server_with_no_key():
    assert "did you mean TERCET_API_KEY?" in failure(SERVE, TERCET_APIKEY="secret")


def test_the_asyncio_worker_is_told_to_use_trio():
    assert "use -k trio" in failure([*OWN_PROCESS, "-k", "asyncio"])


@BOTH
def test_a_model_that_cannot_load_is_one_line(command, tmp_path):
    assert "has no config.json" in failure(command, TERCET_MODEL=str(tmp_path))


async def test_while_loading_health_says_so_and_a_signal_exits(tmp_path):
    os.mkfifo(tmp_path / "generation_config.json")  # reading it never ends
    for name in "config.json", "tokenizer.json":
        (tmp_path / name).write_text("{}")
    with launch([*SERVE, tmp_path, "--host", "0.0.0.0"], until="anyone who can reach") as server:
        health = await fetch(server.port, "/health")
        assert (health.status, (await health.json())["status"]) == (503, "loading")
        assert (await fetch(server.port, "/health/live")).status == 200
        assert await ending(server.port, "stream", chat()) == ("", "model_loading")
        server.process.send_signal(signal.SIGHUP)
        server.wait_for("ignored SIGHUP")
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0


@BOTH
async def test_sigterm_drains_to_the_deadline_and_ends_the_rest_with_an_error(command, tmp_path):
    model = write_tiny_model(tmp_path, max_position_embeddings=2**18)
    settings = {"TERCET_MODEL": str(model), "TERCET_DRAIN_TIMEOUT": "4", "TERCET_STEP_TOKENS": "16"}

    async def idle_socket():
        async with open_socket(server.port) as socket:
            with pytest.raises(trio_websocket.ConnectionClosed) as closed:
                await socket.receive()
        return closed.value.reason.code

    async def terminate():
        await metrics_reach(server.port, lambda metrics: metrics["requests_running"] == 6)
        server.process.terminate()
        await trio.to_thread.run_sync(server.wait_for, "draining")
        health = await fetch(server.port, "/health")
        return (await health.json())["status"], health.status, (await post(server.port, chat()))[0]

    with forking.launch(command, settings) as server:
        async with pending(server.port, "stream", endless(), small_window=True):
            *endings, prefill, short, closed, refusals = await together(
                *(lambda t=t: ending(server.port, t, endless()) for t in TRANSPORTS),
                lambda: ending(server.port, "stream", endless("x" * 200_000)),
                lambda: ending(server.port, "stream", endless(deadline_seconds=3)),
                idle_socket,
                terminate,
            )
            assert server.process.wait(30) == 0
        assert "Traceback" not in server.output
    assert [reason for _, reason in (*endings, prefill)] == ["shutting_down"] * 4
    assert short[1] == "deadline"  # the drain let it run until its own deadline
    assert (closed, refusals) == (1001, ("draining", 503, 503))


async def test_a_drain_ends_as_soon_as_the_replies_have(tiny, steps):
    async with serving(tiny) as server, open_socket(server.port) as socket:
        async with trio.open_nursery() as nursery:
            with steps.held():
                await socket.send("a", chat())
                await steps.begun(1)
                nursery.start_soon(server.state.drain, 10**6)
                await server.state.draining.wait()
                await socket.send("late", chat())
                assert (await socket.receive())["error"]["code"] == "shutting_down"
            assert (await socket.ending())[1]["finish_reason"] == "length"


async def test_sighup_without_a_config_cuts_no_reply(tiny):
    with forking.launch([*SERVE, tiny]) as server:
        async with open_request(server.port, CHAT, chat(stream=True, max_tokens=2000)) as reply:
            await anext(reply)
            server.process.send_signal(signal.SIGHUP)
            assert [chunk async for chunk in reply][-1]["choices"][0]["finish_reason"] == "length"
        server.wait_for("ignored SIGHUP")
        assert (await post(server.port, chat()))[0] == 200


async def test_a_second_signal_exits_at_once(tiny):
    with forking.launch([*SERVE, tiny, "--drain-timeout", "999"]) as server:
        async with open_request(
            server.port, CHAT, endless(stream=True), small_window=True
        ) as reply:
            await anext(reply)
            server.process.terminate()
            server.wait_for("draining")
            server.process.terminate()
            assert server.process.wait(30) == 128 + signal.SIGTERM


DELAYED = """
import runpy, sys, time
from tercet_engine.runtime.runner import ModelRunner

launch = ModelRunner.launch

def launch_late(runner, plan):
    if {condition}:
        time.sleep({seconds})
    launch(runner, plan)

ModelRunner.launch = launch_late
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__")
"""


def delayed(command, folder, seconds, condition):
    """The command, with a wait before each step whose `plan` meets the condition."""
    (script := folder / "delayed.py").write_text(
        DELAYED.format(seconds=seconds, condition=condition)
    )
    return [sys.executable, script, *command[2:]]


@BOTH
async def test_a_hung_step_gives_every_request_an_error_and_a_failing_exit(command, tiny, tmp_path):
    command = delayed(command, tmp_path, 999, "len(plan) == 3 and all(c.output for c in plan)")
    settings = {"TERCET_MODEL": str(tiny), "TERCET_STEP_TIMEOUT": "1"}
    with forking.launch(command, settings) as server:
        endings = await together(
            *(lambda t=t: ending(server.port, t, endless()) for t in TRANSPORTS)
        )
        assert server.process.wait(30) == 1
        assert server.wait_for("the engine failed: a step took over 1 s")
    assert [reason for _, reason in endings] == ["engine_stopped"] * 3


async def test_a_thousand_streams_hold_under_a_low_descriptor_limit(tmp_path):
    model = write_tiny_model(tmp_path, max_position_embeddings=2**18)
    limits = 256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    # The long prompt is only to hold the one place, and need not keep the cores busy meanwhile.
    command = delayed(SERVE, tmp_path, 0.2, "plan[0].request.max_tokens > 2")
    with forking.launch([*command, model, "--max-running", "1"], max_descriptors=limits) as server:
        async with trio.open_nursery() as nursery:
            finished = []

            async def client():
                body = chat(stream=True, max_tokens=2)
                async with open_request(server.port, CHAT, body) as response:
                    finished.append([chunk async for chunk in response][-1]["choices"][0])

            async with pending(server.port, "whole", endless("x" * 200_000)):
                await metrics_reach(server.port, lambda m: m["requests_running"])
                for _ in range(1000):
                    nursery.start_soon(client)
                await metrics_reach(server.port, lambda m: m["requests_waiting"] == 1000)
                assert (await fetch(server.port, "/health")).status == 200
    assert [choice["finish_reason"] for choice in finished] == ["length"] * 1000


async def test_a_prompt_is_saved_before_the_process_exits(tiny, tmp_path):
    command, cached = [*SERVE, tiny, "--cache-dir", tmp_path, "--kv-disk-bytes", "99000000"], []
    body = {"prompt": [5, 6, 7] * 2000, "max_tokens": 1}
    for _ in range(2):
        with forking.launch(command) as server:
            _, reply = await post(server.port, body, "/v1/completions")
            server.process.terminate()
            assert server.process.wait(30) == 0
        cached.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert cached == [0, 5984]
