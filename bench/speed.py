"""Compares Tercet with other servers ("peers") over HTTP, and with the machine's roofline limit.

Run it with `make bench`, and with nothing else running. Only ratios from one run mean anything.
"""

import argparse
import os
import platform
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import trio
from transformers import AutoTokenizer

from bench import variants
from bench.common import report
from bench.common.contenders import (
    Contender,
    ContenderError,
    installed_peers,
    open_contender,
    wait_until_quiet,
)
from bench.common.limit import Gauge, Limit, ModelCost
from bench.common.workloads import COPY, STANDARD, WARM_UP, Run, Workload, Writer
from tercet_engine import LoadError
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.checkpoints.sources import open_checkpoint
from tercet_engine.loading.machine import available_cores
from tercet_engine.types.options import EngineOptions
from tests.support.launch import DEFAULT_MODEL, SERVE

WORKLOADS = {workload.name: workload for workload in [*STANDARD, COPY]}


async def attempt(
    contender: Contender, load: Workload, write: Writer, options: argparse.Namespace
) -> Run | str:
    """Returns the run, or why it failed, so that one failure does not end the benchmark."""

    async def watch_memory() -> None:
        while True:
            contender.look_at_memory()
            await trio.sleep(1)

    outcome: Run | str = f"not done in {options.timeout} s"
    with trio.move_on_after(options.timeout) as scope:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch_memory)
            try:
                outcome = await load.run(contender.endpoint.complete, write)
            except Exception as error:
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                outcome = repr(error)
            scope.cancel()
    contender.look_at_memory()
    said = outcome if isinstance(outcome, str) else f"{outcome.speed:.1f} tokens/s"
    print(f"{load.name}, {contender.name}: {said}", flush=True)
    return outcome


async def measure(
    options: argparse.Namespace, contenders: Sequence[Contender], peers: Sequence[str], gauge: Gauge
) -> dict[str, Any]:
    checkpoint = Checkpoint(options.original or options.model)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder)
    model = ModelCost.read(checkpoint.folder)
    for contender in contenders:
        await attempt(contender, WARM_UP, WARM_UP.writer(tokenizer), options)

    runs = {name: {c.name: [] for c in contenders} for name in options.workloads}
    readings: dict[str, list[Limit]] = {name: [] for name in runs}
    for round_number in range(options.rounds):
        for name in runs:
            # Interleaved, and reversed every other round, so that noise affects all equally.
            for contender in contenders[:: -1 if round_number % 2 else 1]:
                if any(isinstance(earlier, str) for earlier in runs[name][contender.name]):
                    continue  # it has failed before, and would probably time out again
                await wait_until_quiet(options.settle)
                readings[name].append(gauge.measure())  # a shared host's speed keeps changing
                write = WORKLOADS[name].writer(tokenizer)
                outcome = await attempt(contender, WORKLOADS[name], write, options)
                runs[name][contender.name].append(outcome)

    await wait_until_quiet(options.settle)
    async with trio.open_nursery() as nursery:
        for contender in contenders:
            nursery.start_soon(contender.watch_idle)

    limits = {name: Limit.median(readings[name]).speed(WORKLOADS[name], model) for name in runs}
    limit = Limit.median([reading for name in runs for reading in readings[name]])
    uses = ("start_seconds", "peak_memory", "peak_anonymous", "idle_share")
    return {
        "model": options.model,
        "machine": {"processor": processor(), "cores": available_cores(), **asdict(limit)},
        "servers": {
            c.name: {"peer": c.name in peers, **{use: getattr(c, use) for use in uses}}
            for c in contenders
        },
        "workloads": {
            name: {"limit": speed, "servers": report.compare(runs[name], peers, speed)}
            for name, speed in limits.items()
        },
    }


async def run(options: argparse.Namespace) -> dict[str, Any]:
    serve = f"{shlex.join([*SERVE, options.model])} --port {{port}}"
    ours = {f"tercet {flags}".strip(): f"{serve} {flags}" for flags in options.tercet or [""]}
    # The installed peers serve the default model, so they cannot be compared on any other.
    peers = dict(options.peer or [])
    if options.peer is None and options.model == DEFAULT_MODEL:
        peers = installed_peers(options.peers_folder)
    if len(ours | peers) < len(ours) + len(options.peer or peers):
        raise ContenderError("two servers have the same name")
    gauge = Gauge()
    async with AsyncExitStack() as stack:
        contenders = []
        for name, source in (ours | peers).items():
            await wait_until_quiet(options.settle)
            print(f"starting {name}", flush=True)
            contenders.append(await stack.enter_async_context(open_contender(name, source)))
        return await measure(options, contenders, list(peers), gauge)


def processor() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def named(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"([\w .+-]+)=(.+)", text)):
        raise argparse.ArgumentTypeError("give NAME=URL, or NAME=COMMAND with {port} in it")
    return found[1].strip(), found[2].strip()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--original", help="for a GGUF model: its transformers checkpoint, to size the prompts")
    add("--workloads", nargs="+", choices=WORKLOADS, default=[load.name for load in STANDARD])
    add("--rounds", type=positive, default=3, help="the median is reported")
    add("--tercet", action="append", metavar="FLAGS", help="as in --tercet='--quantize int8'")
    add("--peer", nargs="*", action="extend", type=named, metavar="NAME=URL|COMMAND")
    add(
        "--peers-folder",
        type=Path,
        default=Path(os.environ.get("PEERS", "~/.cache/tercet-peers")).expanduser(),
        help="with no --peer, each executable here is one, and is given a port",
    )
    add("--timeout", type=positive, default=900, help="seconds for one run")
    add("--settle", type=float, default=120, help="the longest wait for a quiet machine")
    add("--no-variants", action="store_true", help="do not time the other kernel variants")
    add("--out", type=Path, default=Path("build/bench"), help="the folder for the results")
    options = parser.parse_args()
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        # So that the timed start finds them on disk.
        open_checkpoint(options.model, EngineOptions(), lambda: None).weight_files()
        results = trio.run(run, options)
    except (ContenderError, LoadError, OSError) as error:
        sys.exit(str(error))
    report.write(results, options.out)
    if not options.no_variants:
        print(variants.advice())


if __name__ == "__main__":
    main()
