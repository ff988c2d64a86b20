"""The servers in a benchmark: how each is started, and what its processes use."""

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

import psutil
import trio

from bench.completions import Endpoint
from bench.launch import kill_tree

_START_SECONDS = 900
_IDLE_SECONDS = 5


class ContenderError(Exception):
    """A server that cannot take part."""


@dataclass
class Contender:
    name: str
    endpoint: Endpoint
    process: psutil.Process | None = None
    """None for a server that was given as a URL, of which only the speed is known."""
    start_seconds: float | None = None
    peak_memory: int | None = None
    peak_anonymous: int | None = None
    """Leaves out mapped files, where some servers keep their weights."""
    idle_share: float | None = None
    """Of one core."""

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
    """Each executable in the folder is a peer, which takes a port as its argument."""
    programs = [p for p in sorted(folder.glob("*")) if p.is_file() and os.access(p, os.X_OK)]
    return {program.name: f"{shlex.quote(str(program))} {{port}}" for program in programs}


@asynccontextmanager
async def open_contender(name: str, source: str) -> AsyncIterator[Contender]:
    """`source` is an http URL, or a command in which `{port}` stands for a loopback port."""
    if source.startswith("http://"):
        try:
            endpoint = await Endpoint.find(source)
        except OSError as error:
            raise ContenderError(f"cannot reach {name}: {error}") from error
        yield Contender(name, endpoint)
        return
    if "{port}" not in source:
        raise ContenderError(f"{name} needs an http:// URL, or a command with {{port}} in it")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [os.path.expanduser(part) for part in shlex.split(source)]  # noqa: ASYNC240, PTH111
    command = [part.replace("{port}", str(port)) for part in command]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            process = subprocess.Popen(command, stdout=log, stderr=log)  # noqa: ASYNC220
        except OSError as error:
            raise ContenderError(f"cannot start {name}: {error}") from error
        try:
            contender = Contender(name, Endpoint(port), psutil.Process(process.pid))
            if not await _wait_until_ready(contender, process):
                log.seek(0)
                raise ContenderError(f"{name} did not start:\n{log.read()[-2000:]}")
            yield contender
        finally:
            kill_tree(process)


async def _wait_until_ready(contender: Contender, process: subprocess.Popen[bytes]) -> bool:
    """A server is ready when it has generated a token."""
    began = time.perf_counter()
    with trio.move_on_after(_START_SECONDS):
        while process.poll() is None:
            contender.look_at_memory()
            with suppress(OSError):
                endpoint = await Endpoint.find(f"http://127.0.0.1:{contender.endpoint.port}")
                await endpoint.complete({"prompt": "Hello", "max_tokens": 1, "stream": False})
                contender.endpoint, contender.start_seconds = endpoint, time.perf_counter() - began
                return True
            await trio.sleep(0.2)
    return False


async def wait_until_quiet(seconds: float) -> None:
    """A server may work on for clients who have left, and would slow the next one's run."""
    with trio.move_on_after(seconds):
        while True:
            psutil.cpu_percent(percpu=True)
            await trio.sleep(0.2)
            if sum(psutil.cpu_percent(percpu=True)) < 30:
                return
    print("warning: the machine was not seen to be quiet", flush=True)
