"""Measures the processor time of a server's step on `triton`, with kernels that do nothing.

It counts the whole process: scheduling, packing, sampling's inputs, detokenizing and HTTP. If that
is longer than the GPU's own step, the GPU waits.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import psutil
import trio
from typer import Option

from bench.common import cli
from bench.common.workloads import SAMPLING
from bench.gpu.serving import REHEARSAL
from tests.support.client import open_request, read_metrics
from tests.support.launch import SERVE, Server, launch

_PROMPT_TOKENS, _CONTEXT = 1000, 8192


def serve_with_no_kernels(step_seconds: float) -> None:
    from tercet_kernels.gpu import backend, sampling, sampling_kernels
    from tercet_server.cli import main

    def program(step: Any, buffers: Any) -> Any:
        logits = buffers.samples.new_empty(buffers.capacity.spans, REHEARSAL["vocab_size"])
        return lambda batch: (buffers.load(batch), logits)[1]

    def launch_sampling(sampler: Any, logits: Any, packed: Any, results: Any) -> None:
        sampler._uploads.upload(packed, results.new_empty(len(packed)))
        results[sampling_kernels.TOKEN.value], results[sampling_kernels.FINITE.value] = 299, 1
        time.sleep(step_seconds)

    backend.eager_program, sampling.Sampler._launch = program, launch_sampling
    main()


async def seconds_a_step(server: Server, streams: int, seconds: float, fields: str = "{}") -> float:
    process, started = psutil.Process(server.process.pid), set()

    async def read(index: int) -> None:
        while True:
            body = {"prompt": random.choices(range(256), k=_PROMPT_TOKENS), **SAMPLING}
            body |= {"max_tokens": _CONTEXT - _PROMPT_TOKENS, "ignore_eos": True, "stream": True}
            body |= json.loads(fields)
            async with open_request(server.port, "/v1/completions", body) as response:
                assert await response.head() == 200
                async for _ in response:
                    started.add(index)

    async def counters() -> tuple[float, float]:
        metrics = await read_metrics(server.port)
        return metrics["generated_tokens_total"], sum(process.cpu_times()[:2])

    async with trio.open_nursery() as nursery:
        for index in range(streams):
            nursery.start_soon(read, index)
        while len(started) < streams:  # noqa: ASYNC110
            await trio.sleep(0.05)
        before = await counters()
        await trio.sleep(seconds)
        after = await counters()
        nursery.cancel_scope.cancel()
    return (after[1] - before[1]) / ((after[0] - before[0]) / streams)


def main(
    streams: Annotated[int, Option(min=1)] = 256,
    step_ms: Annotated[float, Option(help="How long the GPU seems to take.")] = 0,
    seconds: Annotated[float, Option(help="The length of a round.")] = 4,
    fields: Annotated[str, Option(help="More fields for each request, in JSON.")] = "{}",
    rounds: cli.Rounds = 3,
) -> None:
    start = f"from bench.host_time import *; serve_with_no_kernels({step_ms / 1000})"
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(REHEARSAL))
        command = [sys.executable, "-c", start, *SERVE[3:], folder, "--random-weights"]
        command += ["--backend", "triton", "--device", "cpu", "--dtype", "float16"]
        command += ["--threads", 1, "--max-running", streams, "--step-tokens", 2048]
        command += ["--kv-cache-tokens", streams * _CONTEXT]
        with launch(command, {"TRITON_INTERPRET": "1"}) as server:
            times = [
                trio.run(seconds_a_step, server, streams, seconds, fields) for _ in range(rounds)
            ]
    print(f"{streams} streams: {statistics.median(times) * 1000:.2f} ms a step")


if __name__ == "__main__":
    cli.run(main)
