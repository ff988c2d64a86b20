"""Measures a worker process's overhead, crash recovery time, and two models sharing the cores."""

import argparse
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial

import psutil
import trio

from tercet_engine import Engine, Sampling, open_engine
from tests.support.launch import DEFAULT_MODEL

_SAMPLING = Sampling(max_tokens=128, ignore_eos=True)


async def reply(engine: Engine, halfway: Callable[[], object] = bool) -> None:
    async with engine.generate("The sky is", _SAMPLING) as stream:
        async for _ in stream:
            if stream.usage.completion_tokens >= 64:
                halfway()
                halfway = bool


async def seconds(*work: Callable[[], Awaitable[None]]) -> float:
    began = time.perf_counter()
    async with trio.open_nursery() as nursery:
        for each in work:
            nursery.start_soon(each)
    return time.perf_counter() - began


def kill_a_worker() -> None:
    psutil.Process().children()[0].kill()


async def one_round(in_process: Engine, second_model: Engine, isolated: Engine) -> dict[str, float]:
    in_process_seconds = await seconds(partial(reply, in_process))
    isolated_seconds = await seconds(partial(reply, isolated))
    both_seconds = await seconds(partial(reply, in_process), partial(reply, second_model))
    killed_seconds = await seconds(partial(reply, isolated, kill_a_worker))
    return {
        "speed with --isolate, to that without": in_process_seconds / isolated_seconds,
        "speed of two models at once, to that of one": 2 * in_process_seconds / both_seconds,
        "seconds that a killed worker costs a stream": killed_seconds - isolated_seconds,
    }


async def main(model: str, rounds: int) -> None:
    opened = partial(open_engine, model, kv_cache_tokens=4096)
    async with opened() as in_process, opened() as second_model, opened(isolate=True) as isolated:
        results = [await one_round(in_process, second_model, isolated) for _ in range(rounds)]
    for name in results[0]:
        values = [result[name] for result in results]
        print(f"{name}: {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    trio.run(main, *vars(parser.parse_args()).values())
