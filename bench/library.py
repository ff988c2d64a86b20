"""Compares Tercet over HTTP with transformers' `generate` and with Tercet's own Python API.

Run it with nothing else running. Only ratios from one run mean anything.
"""

import argparse
import json
import statistics
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import trio
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.common.completions import Endpoint
from bench.common.workloads import (
    BATCH,
    SAMPLING,
    SINGLE,
    WARM_UP,
    Complete,
    Reply,
    Workload,
    random_words,
)
from tercet_engine import Engine, Sampling, open_engine
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tests.support.launch import DEFAULT_MODEL, SERVE, launch

# Short prompts, so that nearly all the time is decode, where the event loop must send every token.
STREAMS = Workload("64 streams", 64, 1, 8, 64)


async def in_process(engine: Engine, body: Mapping[str, Any]) -> Reply:
    sampling = Sampling(**{key: body[key] for key in body.keys() - {"prompt", "stream"}})
    async with engine.generate(body["prompt"], sampling) as stream:
        return Reply(tokens=sum([len(piece.token_ids) async for piece in stream]))


async def with_transformers(model: Any, tokenizer: Any, load: Workload) -> float:
    """Tokens per second with static batches of all clients, the best case for `generate`."""
    write, generated, began = random_words(tokenizer), 0, time.perf_counter()
    for _ in range(load.requests_each):
        batch = [write(load.tokens_in) for _ in range(load.clients)]
        inputs = tokenizer(batch, return_tensors="pt", padding=True)
        lengths = {"min_new_tokens": load.tokens_out, "max_new_tokens": load.tokens_out}
        output = model.generate(**inputs, **lengths, do_sample=True, **SAMPLING)
        generated += output[:, inputs["input_ids"].shape[1] :].numel()
    return generated / (time.perf_counter() - began)


async def measure(options: argparse.Namespace, port: int) -> list[dict[str, Any]]:
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    async def speed(complete: Complete, workload: Workload) -> float:
        return (await workload.run(complete, random_words(tokenizer))).speed

    async with open_engine(options.model, backend=options.backend) as engine:
        contenders = {
            "HTTP": partial(speed, Endpoint(port).complete),
            "Python API": partial(speed, partial(in_process, engine)),
        }
        for dtype in options.transformers:
            model = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, dtype))
            contenders[f"transformers {dtype}"] = partial(with_transformers, model, tokenizer)
        for contender in contenders.values():
            await contender(WARM_UP)

        peers = [name for name in contenders if name.startswith("transformers")]
        rows = []
        for workload, others in (SINGLE, peers), (BATCH, peers), (STREAMS, ["Python API"]):
            runs: dict[str, list[float]] = {name: [] for name in ("HTTP", *others)}
            for _ in range(options.rounds):  # interleaved, so that noise affects all equally
                for name, speeds in runs.items():
                    speeds.append(await contenders[name](workload))
                    print(f"{workload.name}, {name}: {speeds[-1]:.1f} tokens/s", flush=True)
            medians = {name: statistics.median(speeds) for name, speeds in runs.items()}
            rows.append({"workload": workload.name, "tokens_a_second": medians, "runs": runs})
    return rows


def show(report: dict[str, Any]) -> None:
    title = f"{report['model']} on {report['backend']}, ready in {report['ready_seconds']:.1f} s"
    table = Table("workload", "tokens/s over HTTP", "beside", "its tokens/s", "ratio", title=title)
    for row in report["workloads"]:
        (_, ours), *others = row["tokens_a_second"].items()
        for name, theirs in others or [("", 0)]:
            beside = [name, f"{theirs:.1f}", f"{ours / theirs:.2f}"] if name else []
            table.add_row(row["workload"], f"{ours:.1f}", *beside)
    Console().print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    parser.add_argument(
        "--transformers",
        nargs="*",
        default=["bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"],
        choices=["bfloat16", "float32"],
        help="its dtypes; by default bfloat16, or float32 where the processor makes that faster",
    )
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args()

    command = [*SERVE, options.model, "--backend", options.backend]
    Checkpoint(options.model).weight_files()  # so that the timed start finds the model on disk
    began = time.perf_counter()
    with launch(command) as server:
        report = {
            "model": options.model,
            "ready_seconds": time.perf_counter() - began,
            "backend": server.wait_for("ready")["backend"],
            "workloads": trio.run(measure, options, server.port),
        }
    show(report)
    if options.json:
        options.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
