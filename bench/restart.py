"""Times what `--cache-dir` saves a restart: loading the model, and computing a long prefix."""

import random
import statistics
import subprocess
import sys
import tempfile
import time

import trio

from bench.common import cli
from bench.common.completions import Endpoint
from tests.support.launch import DEFAULT_MODEL, SERVE, launch

PREFIX_TOKENS = 1200


def import_seconds() -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    return time.perf_counter() - began


async def first_token_seconds(port: int, prompt: list[int]) -> float:
    endpoint = Endpoint(port)
    await endpoint.complete({"prompt": "Hello", "max_tokens": 1, "stream": False})
    began = time.perf_counter()
    await endpoint.complete({"prompt": prompt, "max_tokens": 1, "stream": False})
    return time.perf_counter() - began


def start(command: list[str], prompt: list[int]) -> tuple[float, float]:
    """Seconds until the server is ready, and then until this prompt's first token."""
    began = time.perf_counter()
    with launch(command) as server:
        ready = time.perf_counter() - began
        first_token = trio.run(first_token_seconds, server.port, prompt)
        server.process.terminate()
        server.process.wait()
    return ready, first_token


def main(flags: cli.ServerFlags = None, model: str = DEFAULT_MODEL, rounds: cli.Rounds = 3) -> None:
    prompt, times = random.Random(0).choices(range(100, 300), k=PREFIX_TOKENS), []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            caches = ["--cache-dir", folder, "--kv-disk-bytes", str(2**30)]
            command = [*SERVE, model, *caches, *(flags or ())]
            times.append((*start(command, prompt), *start(command, prompt), import_seconds()))
    cold, computed, warm, restored, imported = map(statistics.median, zip(*times, strict=True))
    print(f"import torch: {imported:.2f} s")
    for name, seconds in ("first", cold), ("second", warm):
        print(f"{name} start: {seconds:.2f} s, {seconds / imported:.1f} times that")
    print(f"{PREFIX_TOKENS} tokens: {computed:.2f} s to compute, and {restored:.3f} s from disk")
    print(f"from disk is {computed / restored:.1f} times sooner")


if __name__ == "__main__":
    cli.run(main, server_flags=True)
