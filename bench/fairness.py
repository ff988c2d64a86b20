"""What a newcomer waits beside another client's backlog, and what fair sharing costs."""

import argparse
import random
import statistics
import time
from collections.abc import Iterator
from typing import Any

import trio

from tests.support.client import fetch, idle, metrics_reach, open_request
from tests.support.launch import SERVE, launch
from tests.support.transports import TEXT


def request(chance: random.Random, user: str) -> dict[str, Any]:
    prompt = [chance.randrange(100, 10_000) for _ in range(32)]
    length = chance.randint(16, 64)
    return {"prompt": prompt, "max_tokens": length, "ignore_eos": True, "user": user}


async def send_each(port: int, bodies: Iterator[dict[str, Any]]) -> None:
    for body in bodies:
        assert (await fetch(port, TEXT, body)).status == 200


async def first_token_seconds(port: int, places: int, backlog: int, trials: int) -> list[float]:
    chance, seconds = random.Random(backlog), []
    endless = iter(lambda: request(chance, "hog"), None)
    async with trio.open_nursery() as nursery:
        for _ in range(places + backlog):
            nursery.start_soon(send_each, port, endless)
        await metrics_reach(port, lambda m: m["requests_waiting"] >= backlog * 0.95)
        await trio.sleep(2)  # until the first replies no longer end together
        for _ in range(trials):
            await trio.sleep(chance.uniform(0.1, 0.3))
            body, began = request(chance, "newcomer"), time.perf_counter()
            body |= {"stream": True, "return_token_ids": True}
            async with open_request(port, TEXT, body) as response:
                await anext(response)
                seconds.append(time.perf_counter() - began)
        nursery.cancel_scope.cancel()
    await metrics_reach(port, idle)
    return seconds


async def drain(port: int, count: int, users: int, salt: str) -> tuple[float, float]:
    """The seconds and the steps for one set of requests, divided among so many users."""
    chance = random.Random(0)
    bodies = [request(chance, str(i % users)) | {"cache_salt": salt} for i in range(count)]
    before, began = await metrics_reach(port, idle), time.perf_counter()
    async with trio.open_nursery() as nursery:
        for body in bodies:
            nursery.start_soon(send_each, port, iter([body]))
    seconds, after = time.perf_counter() - began, await metrics_reach(port, idle)
    return seconds, after["steps_total"] - before["steps_total"]


async def measure(port: int, options: argparse.Namespace) -> None:
    waits = []
    for backlog in 0, options.backlog:
        seconds = await first_token_seconds(port, options.places, backlog, options.trials)
        waits.append(statistics.median(seconds))
        print(f"first token beside {backlog} waiting: {waits[-1]:.3f} s, worst {max(seconds):.3f}")
    print(f"ratio of the medians: {waits[1] / waits[0]:.2f}", flush=True)
    for number in range(options.rounds):
        runs = {
            users: await drain(port, 4 * options.places, users, f"{number} {users}")
            for users in (1, 8)[:: -1 if number % 2 else 1]
        }
        (alone, its_steps), (shared, their_steps) = runs[1], runs[8]
        ratios = f"{alone / shared:.3f} by time, {its_steps / their_steps:.3f} by steps"
        print(f"throughput of 8 clients, relative to one: {ratios}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--places", type=int, default=16, help="the server's --max-running")
    parser.add_argument("--backlog", type=int, default=500)
    parser.add_argument("--trials", type=int, default=25, help="of the first token")
    parser.add_argument("--rounds", type=int, default=6, help="of the throughput")
    options = parser.parse_args()
    with launch([*SERVE, options.model, "--max-running", options.places]) as server:
        trio.run(measure, server.port, options)


if __name__ == "__main__":
    main()
