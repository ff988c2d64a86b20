"""Compares Tercet over HTTP with other servers, and with the machine's roofline limit.

Run it with `make bench`, and with nothing else running. Only ratios from one run mean anything.
Another server is called a peer. It may be another checkout of Tercet:

--peer 'before=OTHER/.venv/bin/tercet serve MODEL --port {port}'

No one set-up of a peer is its fastest on all workloads, so each may name its own:

--peer 'one slot@single,long=llama-server -m F16.gguf -np 1 --port {port}'
"""

import platform
import re
import shlex
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import trio
from transformers import AutoTokenizer
from typer import BadParameter, Option

from bench import variants
from bench.common import cli, report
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
WorkloadName = cli.one_of(WORKLOADS)


@dataclass(frozen=True)
class Schedule:
    workloads: Sequence[str]
    rounds: int
    timeout: int
    settle: float
    only: Mapping[str, Collection[str]]
    """The workloads of each peer that does not run them all."""


async def attempt(
    contender: Contender, load: Workload, write: Writer, timeout: int
) -> list[Run] | str:
    """Returns its runs, or why it failed, so that one failure does not end the benchmark."""

    async def watch_memory() -> None:
        while True:
            contender.look_at_memory()
            await trio.sleep(1)

    outcome: list[Run] | str = f"not done in {timeout} s"
    with trio.move_on_after(timeout) as scope:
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
    said = (
        outcome
        if isinstance(outcome, str)
        else ", ".join(f"{r.speed:.1f} tokens/s" for r in outcome)
    )
    print(f"{load.name}, {contender.name}: {said}", flush=True)
    return outcome


async def measure(
    schedule: Schedule,
    folder: Path,
    contenders: Sequence[Contender],
    peers: Collection[str],
    gauge: Gauge,
) -> dict[str, Any]:
    tokenizer, model = AutoTokenizer.from_pretrained(folder), ModelCost.read(folder)
    for contender in contenders:
        await attempt(contender, WARM_UP, WARM_UP.writer(tokenizer), schedule.timeout)

    loads = [WORKLOADS[name] for name in schedule.workloads]
    runs: dict[str, dict[str, list[Run | str]]] = {t: {} for load in loads for t in load.titles}
    readings: dict[str, list[Limit]] = {load.name: [] for load in loads}
    for round_number in range(schedule.rounds):
        for load in loads:
            # Interleaved, and reversed every other round, so that noise affects all equally.
            for contender in contenders[:: -1 if round_number % 2 else 1]:
                if load.name not in schedule.only.get(contender.name, WORKLOADS):
                    continue
                so_far = [runs[title].setdefault(contender.name, []) for title in load.titles]
                if any(isinstance(earlier, str) for earlier in so_far[0]):
                    continue  # it has failed before, and would probably time out again
                await wait_until_quiet(schedule.settle)
                readings[load.name].append(gauge.measure())  # a shared host's speed keeps changing
                outcome = await attempt(contender, load, load.writer(tokenizer), schedule.timeout)
                for index, its_runs in enumerate(so_far):
                    its_runs.append(outcome if isinstance(outcome, str) else outcome[index])

    await wait_until_quiet(schedule.settle)
    async with trio.open_nursery() as nursery:
        for contender in contenders:
            nursery.start_soon(contender.watch_idle)

    speeds = [each for w in loads for each in Limit.median(readings[w.name]).speeds(w, model)]
    limits = dict(zip(runs, speeds, strict=True))
    limit = Limit.median([reading for its in readings.values() for reading in its])
    uses = ("start_seconds", "peak_memory", "peak_anonymous", "idle_share")
    return {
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


async def start_and_measure(
    schedule: Schedule, folder: Path, ours: Mapping[str, str], peers: Mapping[str, str]
) -> dict[str, Any]:
    """`folder` has the model's tokenizer and config. A server is given as a command or a URL."""
    gauge = Gauge()
    async with AsyncExitStack() as stack:
        contenders = []
        for name, source in {**ours, **peers}.items():
            await wait_until_quiet(schedule.settle)
            print(f"starting {name}", flush=True)
            contenders.append(await stack.enter_async_context(open_contender(name, source)))
        return await measure(schedule, folder, contenders, peers, gauge)


def processor() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def parse_peer(peer: str) -> tuple[str, str, list[str]]:
    """Its name, its source and its workloads."""
    if not (found := re.fullmatch(r"([\w .+-]+)(?:@([\w,]+))?=(.+)", peer)):
        raise BadParameter("give NAME=URL, or NAME=COMMAND with {port} in it", param_hint="--peer")
    workloads = found[2].split(",") if found[2] else [*WORKLOADS]
    if unknown := [name for name in workloads if name not in WORKLOADS]:
        raise BadParameter(f"there is no workload {unknown[0]!r}", param_hint="--peer")
    return found[1].strip(), found[3].strip(), workloads


def main(
    model: str = DEFAULT_MODEL,
    original: Annotated[str, Option(help="For a GGUF model: its transformers checkpoint.")] = "",
    workloads: list[WorkloadName] = tuple(load.name for load in STANDARD),
    rounds: cli.Rounds = 3,
    tercet: Annotated[
        list[str], Option(metavar="FLAGS", help="Adds a server, as in --tercet='--quantize int8'.")
    ] = ("",),
    peer: Annotated[list[str] | None, Option(metavar="NAME[@WORKLOADS]=URL|COMMAND")] = None,
    peers_folder: Annotated[
        Path, Option(envvar="PEERS", help="With no --peer, each program here is run with a port.")
    ] = Path("~/.cache/tercet-peers"),
    timeout: Annotated[int, Option(min=1, help="Seconds for one run.")] = 900,
    settle: Annotated[float, Option(help="The longest wait for a quiet machine.")] = 120,
    no_variants: Annotated[bool, Option("--no-variants", help="Skip `bench variants`.")] = False,
    out: Annotated[Path, Option(help="The folder for the results.")] = Path("build/bench"),
) -> None:
    serve = f"{shlex.join([*SERVE, model])} --port {{port}}"
    ours = {f"tercet {flags}".strip(): f"{serve} {flags}" for flags in tercet}
    given = [parse_peer(each) for each in peer or () if each]
    peers = [(name, source) for name, source, _ in given]
    # The installed peers serve the default model, so they cannot be compared on any other.
    if peer is None and model == DEFAULT_MODEL:
        peers = [*installed_peers(peers_folder.expanduser()).items()]
    if len(ours | dict(peers)) < len(ours) + len(peers):
        raise BadParameter("two servers have the same name")
    schedule = Schedule(workloads, rounds, timeout, settle, {name: its for name, _, its in given})
    try:
        out.mkdir(parents=True, exist_ok=True)
        # Download the weights now, so that the timed start finds them on disk.
        open_checkpoint(model, EngineOptions(), lambda: None).weight_files()
        folder = Checkpoint(original or model).folder
        results = trio.run(start_and_measure, schedule, folder, ours, dict(peers))
    except (ContenderError, LoadError, OSError) as error:
        sys.exit(str(error))
    report.write({"model": model, **results}, out)
    if not no_variants:
        variants.main()


if __name__ == "__main__":
    cli.run(main)
