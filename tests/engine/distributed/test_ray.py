"""Workers on a Ray cluster of two nodes, both on this machine's loopback."""

import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial

import psutil
import pytest
import trio

from tercet_engine import LoadError, open_engine
from tests.engine.distributed.workers import groups, is_gone, reaches, replies, replies_across
from tests.helpers import complete, extended, together, until
from tests.server.harness import serving
from tests.support.launch import kill_tree


class Cluster:
    def __init__(self, folder, cleanup):
        # Ray would swap 127.0.0.1 for the machine's outer address.
        self._hosts = (f"127.0.0.{number}" for number in range(2, 9))
        with socket.create_server(("127.0.0.2", 0)) as free:
            port = free.getsockname()[1]
        self.address, self._cleanup = f"127.0.0.2:{port}", cleanup
        head = "--head", "--no-monitor", "--include-dashboard=false"
        self._start(*head, f"--port={port}", f"--temp-dir={folder}")

    def add_node(self):
        return self._start(f"--address={self.address}")

    def _start(self, *options):
        command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block", *options]
        command += ["--num-cpus=1", "--num-gpus=0", "--object-store-memory=80000000"]
        command += [f"--node-ip-address={next(self._hosts)}", "--disable-usage-stats"]
        command += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        command += ["--include-log-monitor=false"]
        node = self._cleanup.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        )
        self._cleanup.callback(kill_tree, node)
        output = ""
        while "Ray runtime started" not in output:
            line = node.stdout.readline()
            assert line, output
            output += line
        return node


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    # Not under tmp_path, which is too long for the names of its sockets.
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        yield Cluster(folder, cleanup)


@pytest.mark.parametrize(
    "faults",
    [pytest.param([], id="node"), extended([signal.SIGKILL, signal.SIGSTOP], id="workers too")],
)
async def test_streams_carry_on_when_a_worker_or_its_node_is_lost(
    tiny, steps, cluster, caplog, faults
):
    caplog.set_level(logging.INFO, "tercet_engine")
    node = cluster.add_node()

    async def strike(fault, group=-1):
        await until(lambda: len(groups(caplog.text)) > group, 120)
        os.kill(groups(caplog.text)[group][1], fault)

    async def replace_node():
        kill_tree(node)
        nursery.start_soon(trio.to_thread.run_sync, cluster.add_node)

    async with trio.open_nursery() as nursery:
        for group, fault in enumerate(faults):
            nursery.start_soon(strike, fault, group)  # while they load
        async with serving(tiny, tp=2, ray=cluster.address, step_timeout=2) as server:
            undisturbed = await replies(server)
            assert all(text for text, _ in undisturbed)
            assert {psutil.Process(pid).nice() for pid in groups(caplog.text)[-1]} == {os.nice(0)}
            for fault in faults:
                await strike(fault)  # while they are idle
                assert await reaches(server, "recovering") == (503, 200, "recovering")
                await reaches(server, "ready")
                assert await replies_across(partial(strike, fault), server, steps) == undisturbed
            assert await replies_across(replace_node, server, steps) == undisturbed
    started = groups(caplog.text)
    assert len(started) >= 2 + 3 * len(faults)
    await until(lambda: all(is_gone(pid) for pids in started for pid in pids))


async def test_replicas_on_ray_lose_no_reply_with_a_node(tiny, cluster):
    node = cluster.add_node()
    long = {"max_tokens": 3000, "ignore_eos": True}

    async def replies_of(engine):
        asking = (partial(complete, engine, f"{n}", seed=n, **long) for n in range(4))
        return [reply.token_ids for reply in await together(*asking)]

    async def remove_node():
        await until(lambda: engine.statistics().generated_tokens > 40)
        assert [each.replies for each in engine.replicas] == [2, 2]
        kill_tree(node)

    async with open_engine(tiny, replicas=2, ray=cluster.address, threads=1) as engine:
        assert len({each.name.rpartition(" on ")[2] for each in engine.replicas}) == 2
        found, _ = await together(partial(replies_of, engine), remove_node)
        assert sorted(each.state for each in engine.replicas) == ["loading", "ready"]
        assert found == await replies_of(engine)
        assert engine.statistics().blocks_held == 0


async def test_a_cluster_that_is_not_there_is_one_line(tiny):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*closed.getsockname())
        with pytest.raises(LoadError, match=f"^cannot use Ray at {address}: .*refused"):
            async with open_engine(tiny, ray=address):
                pass
