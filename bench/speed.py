"""Compares Tercet over HTTP with other servers, and with the machine's roofline limit.

Run it with `make bench`, and with nothing else running. Only ratios from one run mean anything.
Another server is called a peer. It may be another checkout of Tercet:

--peer 'before=OTHER/.venv/bin/tercet serve MODEL --port {port}'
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


async def attempt(contender: Contender, load: Workload, write: Writer, timeout: int) -> Run | str:
    """Returns the run, or why it failed, so that one failure does not end the benchmark."""

    async def watch_memory() -> None:
        while True:
            contender.look_at_memory()
            await trio.sleep(1)

    outcome: Run | str = f"not done in {timeout} s"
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
    said = outcome if isinstance(outcome, str) else f"{outcome.speed:.1f} tokens/s"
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

    runs = {name: {c.name: [] for c in contenders} for name in schedule.workloads}
    readings: dict[str, list[Limit]] = {name: [] for name in runs}
    for round_number in range(schedule.rounds):
        for name in runs:
            # Interleaved, and reversed every other round, so that noise affects all equally.
            for contender in contenders[:: -1 if round_number % 2 else 1]:
                if any(isinstance(earlier, str) for earlier in runs[name][contender.name]):
                    continue  # it has failed before, and would probably time out again
                await wait_until_quiet(schedule.settle)
                readings[name].append(gauge.measure())  # a shared host's speed keeps changing
                write = WORKLOADS[name].writer(tokenizer)
                outcome = await attempt(contender, WORKLOADS[name], write, schedule.timeout)
                runs[name][contender.name].append(outcome)

    await wait_until_quiet(schedule.settle)
    async with trio.open_nursery() as nursery:
        for contender in contenders:
            nursery.start_soon(contender.watch_idle)

    limits = {name: Limit.median(readings[name]).speed(WORKLOADS[name], model) for name in runs}
    limit = Limit.median([reading for name in runs for reading in readings[name]])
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


def name_and_source(peer: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"([\w .+-]+)=(.+)", peer)):
        raise BadParameter("give NAME=URL, or NAME=COMMAND with {port} in it", param_hint="--peer")
    return found[1].strip(), found[2].strip()


def main(
    model: str = DEFAULT_MODEL,
    original: Annotated[str, Option(help="For a GGUF model: its transformers checkpoint.")] = "",
    workloads: list[WorkloadName] = tuple(load.name for load in STANDARD),
    rounds: cli.Rounds = 3,
    tercet: Annotated[
        list[str], Option(metavar="FLAGS", help="Adds a server, as in --tercet='--quantize int8'.")
    ] = ("",),
    peer: Annotated[list[str] | None, Option(metavar="NAME=URL|COMMAND")] = None,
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
    peers = [name_and_source(each) for each in peer or () if each]
    # The installed peers serve the default model, so they cannot be compared on any other.
    if peer is None and model == DEFAULT_MODEL:
        peers = [*installed_peers(peers_folder.expanduser()).items()]
    if len(ours | dict(peers)) < len(ours) + len(peers):
        raise BadParameter("two servers have the same name")
    schedule = Schedule(workloads, rounds, timeout, settle)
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
