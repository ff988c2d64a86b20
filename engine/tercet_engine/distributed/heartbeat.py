"""A child's heartbeat and log, on one socket. A beat is an empty line, and a record one of JSON."""

import json
import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import trio

from tercet_engine.distributed.children import exit_when_closed
from tercet_engine.types.errors import WorkersLostError

logger = logging.getLogger(__name__)

_BEAT_SECONDS = 0.5
_MIN_TIMEOUT = 4  # importing torch can hold up a heartbeat for seconds
_CHECKS_PER_TIMEOUT = 4


def start_beating(connection: socket.socket) -> None:
    """In the child, which from now on logs to its parent, and exits when the socket closes."""
    heartbeat = _Heartbeat(connection)
    threading.Thread(target=heartbeat.beat, daemon=True).start()
    threading.Thread(target=exit_when_closed, args=[connection], daemon=True).start()
    logging.basicConfig(handlers=[heartbeat], format="%(message)s", force=True)
    logging.getLogger("tercet_engine").setLevel(logging.INFO)


async def listen(
    name: str, connection: socket.socket, timeout: Callable[[], float], least_level: int
) -> NoReturn:
    """Forward the child's log, until it exits or is silent for `timeout()` seconds."""
    text = b""
    while data := await _receive(name, connection, max(timeout(), _MIN_TIMEOUT)):
        *lines, text = (text + data).split(b"\n")
        for level, message in map(json.loads, filter(None, lines)):
            if level >= least_level:
                logger.log(level, "%s: %s", name, message)
    raise WorkersLostError(f"{name} has ended")


async def _receive(name: str, connection: socket.socket, timeout: float) -> bytes:
    # It counts checks rather than seconds, so that a suspended server blames no child.
    for _ in range(_CHECKS_PER_TIMEOUT):
        with trio.move_on_after(timeout / _CHECKS_PER_TIMEOUT):
            await trio.lowlevel.wait_readable(connection)
            try:
                return connection.recv(2**16, socket.MSG_DONTWAIT)
            except OSError:
                return b""
    raise WorkersLostError(f"{name} has been silent for {timeout:g} s")


class _Heartbeat(logging.Handler):
    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self._connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        self._write(json.dumps([record.levelno, self.format(record)]))

    def beat(self) -> None:
        while True:
            self.acquire()
            self._write("")
            self.release()
            time.sleep(_BEAT_SECONDS)

    def _write(self, line: str) -> None:
        with suppress(OSError):
            self._connection.sendall(f"{line}\n".encode())
