"""Starts the servers that a benchmark compares, and tracks their memory and CPU use."""

import os
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil
import trio

from bench.common.completions import Endpoint, RefusedError
from tests.support.launch import kill_tree, plain_environment

_START_SECONDS = 900
_ANSWER_SECONDS = 30
_IDLE_SECONDS = 3


class ContenderError(Exception):
    """A server could not be started or reached."""


@dataclass
class Contender:
    name: str
    endpoint: Endpoint
    process: psutil.Process | None = None
    """None for a server given as a URL. Only its speed can be measured."""
    start_seconds: float | None = None
    peak_memory: int | None = None
    peak_anonymous: int | None = None
    """Excludes memory-mapped files, where some servers keep their weights."""
    idle_share: float | None = None
    """CPU use while idle, as a fraction of one core."""

    def look_at_memory(self) -> None:
        resident = anonymous = 0
        for process in self._processes():
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                resident += memory.rss
                anonymous += memory.rss - getattr(memory, "shared", 0)
        if resident:
            self.peak_memory = max(self.peak_memory or 0, resident)
            self.peak_anonymous = max(self.peak_anonymous or 0, anonymous)

    async def watch_idle(self) -> None:
        def used() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in self._processes())

        if self.process:
            before = used()
            await trio.sleep(_IDLE_SECONDS)
            self.idle_share = (used() - before) / _IDLE_SECONDS

    def _processes(self) -> Iterator[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            yield from [self.process, *self.process.children(True)] if self.process else []


def installed_peers(folder: Path) -> dict[str, str]:
    """A command for each executable in the folder. Each starts a server on the port it is given."""
    programs = [p for p in sorted(folder.glob("*")) if p.is_file() and os.access(p, os.X_OK)]
    return {program.name: f"{shlex.quote(str(program))} {{port}}" for program in programs}


@asynccontextmanager
async def open_contender(name: str, source: str) -> AsyncIterator[Contender]:
    """`source` is an http URL, or a command in which `{port}` stands for a loopback port."""
    if source.startswith("http://"):
        try:
            with trio.fail_after(_ANSWER_SECONDS):
                endpoint = await Endpoint.find(source)
        except (OSError, ValueError, trio.TooSlowError) as error:
            raise ContenderError(f"cannot use {name}: {str(error) or 'no answer'}") from error
        yield Contender(name, endpoint)
        return
    if "{port}" not in source:
        raise ContenderError(f"{name} needs an http:// URL, or a command with {{port}} in it")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = _start(name, source.replace("{port}", str(port)), log)
        try:
            contender = Contender(name, Endpoint(port), psutil.Process(process.pid))
            if problem := await _wait_until_ready(contender, process):
                log.seek(0)
                raise ContenderError(f"{log.read()[-2000:]}{name} did not start: {problem}")
            yield contender
        finally:
            kill_tree(process)


def _start(name: str, command: str, log: IO[str]) -> subprocess.Popen[bytes]:
    try:
        parts = [str(Path(p).expanduser()) if p[:2] == "~/" else p for p in shlex.split(command)]
        return subprocess.Popen(parts, stdout=log, stderr=log, env=plain_environment())
    except (OSError, ValueError) as error:
        raise ContenderError(f"cannot start {name}: {error}") from error


async def _wait_until_ready(contender: Contender, process: subprocess.Popen[bytes]) -> str | None:
    """Wait until the server generates a token. Returns None, or the reason that it never did."""
    began, problem = time.perf_counter(), "no answer"
    with trio.move_on_after(_START_SECONDS):
        while process.poll() is None:
            contender.look_at_memory()
            try:
                endpoint = await Endpoint.find(f"http://127.0.0.1:{contender.endpoint.port}")
                await endpoint.complete({"prompt": "Hello", "max_tokens": 1, "stream": False})
            except RefusedError as error:
                return str(error)
            except OSError as error:
                problem = str(error)
                await trio.sleep(0.2)
            else:
                contender.endpoint, contender.start_seconds = endpoint, time.perf_counter() - began
                return None
        return f"it exited with {process.returncode}"
    return problem


async def wait_until_quiet(seconds: float) -> None:
    """Wait for idle CPUs. A server may still be generating for clients that have disconnected."""
    with trio.move_on_after(seconds):
        while True:
            psutil.cpu_percent(percpu=True)
            await trio.sleep(0.2)
            if sum(psutil.cpu_percent(percpu=True)) < 30:
                return
    print("warning: the machine was not seen to be quiet", flush=True)
