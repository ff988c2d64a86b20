"""Runs a real server process, and reads its log."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

SERVE = (sys.executable, "-m", "tercet_server", "serve", "--port", "0")
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"  # of every benchmark, and of the peers


class Server:
    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self.process = process
        self.port = 0
        self._log = log

    @property
    def output(self) -> str:
        return self._log.read_text()

    def events(self, name: str) -> list[dict[str, Any]]:
        lines = self.output.split("\n")[:-1]  # the last may be half written
        events = [json.loads(line) for line in lines if line.startswith("{")]
        return [event for event in events if event["event"].startswith(name)]

    def wait_for(self, name: str, seconds: float = 180, count: int = 1) -> dict[str, Any]:
        """The first event in the log whose text begins so, once there are `count` of them."""
        give_up = time.monotonic() + seconds
        while True:
            gone = self.process.poll() is not None
            if len(events := self.events(name)) >= count:
                return events[0]
            if gone or time.monotonic() > give_up:
                raise RuntimeError(f"the server never logged {name!r}:\n{self.output}")
            time.sleep(0.02)


@contextmanager
def launch(
    command: Sequence[object],
    variables: Mapping[str, str] | None = None,
    *,
    until: str = "ready",
    folder: Path | None = None,
) -> Iterator[Server]:
    """Start a server, wait for an event in its log, and kill it when the block exits."""
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [str(part) for part in command],
            stdout=log,
            stderr=log,
            env=plain_environment() | dict(variables or {}),
            cwd=folder,
        )
        try:
            server = Server(process, Path(log.name))
            server.port = int(server.wait_for("loading")["url"].rpartition(":")[2])
            server.wait_for(until)
            yield server
        finally:
            kill_tree(process)


def plain_environment() -> dict[str, str]:
    """Without any settings of Tercet's that the caller has exported."""
    return {
        name: value
        for name, value in os.environ.items()
        if "TERCET_" not in name or name == "TERCET_CACHE_DIR"
    }


def kill_tree(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        for worker in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                worker.kill()
        process.kill()
    process.wait()
