"""Soaks replicas while one is killed every few seconds, and measures the front's time a token.

The soak fails if a seeded reply differs, or if anything is held at the end. The front is timed over
HTTP streams, with replicas whose steps only sleep.
"""

import os
import random
import re
import signal
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import trio
from typer import Option

from bench.common import cli
from bench.host_time import seconds_a_step
from tests.support.client import fetch, idle, metrics_reach
from tests.support.launch import SERVE, Server, launch
from tests.support.tiny_model import write_tiny_model
from tests.support.transports import TRANSPORTS, ending, pending

_ADMIN = {"authorization": "Bearer root"}
_SCRIPTED = (
    "from tercet_engine.distributed import replica_link; from tercet_server.cli import main; "
    "replica_link.MODULE = 'tests.support.scripted_replica'; main()"
)


async def soak(server: Server, seconds: float, kill_every: float, clients: int) -> Counter[str]:
    pick, port, counts = random.Random(0), server.port, Counter[str]()
    bodies: list[dict[str, Any]] = [
        {"messages": [{"role": "user", "content": "the fox " * pick.randint(1, 99)}], "seed": seed}
        | {"max_tokens": pick.randint(20, 400), "ignore_eos": True}
        | ({"structured_outputs": {"regex": "[a-z ]{300}"}} if seed % 4 == 0 else {})
        for seed in range(16)
    ]
    alone = [await ending(port, "whole", body) for body in bodies]

    async def client() -> None:
        while trio.current_time() < end:
            index, transport = pick.randrange(len(bodies)), pick.choice(TRANSPORTS)
            if pick.random() < 0.2:
                async with pending(port, transport, bodies[index]):
                    await trio.sleep(pick.random() / 10)
                counts["hang-ups"] += 1
            else:
                is_same = await ending(port, transport, bodies[index]) == alone[index]
                counts["same" if is_same else "different"] += 1

    async def kill() -> None:
        while trio.current_time() + kill_every < end:
            await trio.sleep(kill_every)
            [model] = (await (await fetch(port, "/admin/models", None, _ADMIN)).json())["data"]
            if busy := [each["name"] for each in model["replicas"] if each["replies"]]:
                os.kill(int(re.findall(r"process (\d+)", pick.choice(busy))[0]), signal.SIGKILL)
                counts["kills"] += 1

    end = trio.current_time() + seconds
    async with trio.open_nursery() as nursery:
        for task in kill, *[client] * clients:
            nursery.start_soon(task)
    await metrics_reach(port, idle)  # it raises if anything stays held
    return counts


def main(
    replicas: Annotated[int, Option(min=1)] = 2,
    seconds: Annotated[float, Option(help="Of the soak; 0 skips it.")] = 120,
    kill_every: float = 5,
    clients: int = 16,
    ray: Annotated[str | None, Option(help="For the soak: a cluster on this machine.")] = None,
    streams: Annotated[int, Option(help="For the front's time; 0 skips it.")] = 512,
    step_ms: Annotated[float, Option(help="Short steps keep the front busy.")] = 1,
    rounds: cli.Rounds = 3,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(Path(folder))
        flags = [model, "--replicas", replicas, "--admin-key", "root"]
        if streams:
            command = [sys.executable, "-c", _SCRIPTED, *SERVE[3:], *flags, "--speculate", "off"]
            command += ["--max-running", streams, "--step-tokens", 8192]
            command += ["--kv-cache-tokens", streams * 8192]
            variables = {"SCRIPTED": "1", "STEP_SECONDS": str(step_ms / 1000), "PYTHONPATH": "."}
            with launch(command, variables) as server:
                times = [trio.run(seconds_a_step, server, streams, 4) for _ in range(rounds)]
            each = statistics.median(times) / streams
            print(f"the front: {each * 1e6:.1f} µs a token, or at most {1 / each:,.0f} tokens/s")
        if seconds:
            with launch([*SERVE, *flags, *(["--ray", ray] if ray else [])]) as server:
                counts = trio.run(soak, server, seconds, kill_every, clients)
                has_failed = counts["different"] or "Traceback" in server.output
            print(f"the soak: {dict(counts)}")
            sys.exit(bool(has_failed))


if __name__ == "__main__":
    cli.run(main)
