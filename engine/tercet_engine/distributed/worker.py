"""A worker process. It takes calls on one socket, and sends heartbeats and logs on another.

A heartbeat is an empty line, and a log record a line of JSON. It exits when either socket closes.
"""

import gc
import json
import logging
import os
import socket
import threading
import time
from contextlib import suppress
from operator import attrgetter
from typing import NoReturn

from tercet_engine.distributed import wire
from tercet_engine.distributed.children import exit_when_closed, inherit
from tercet_engine.types.errors import (
    DeviceLostError,
    LoadError,
    MtpHeadError,
    NotEnoughMemoryError,
    one_line,
)

logger = logging.getLogger("tercet_engine.distributed.worker")

_HEARTBEAT_SECONDS = 0.5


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
            time.sleep(_HEARTBEAT_SECONDS)

    def _write(self, line: str) -> None:
        with suppress(OSError):
            self._connection.sendall(f"{line}\n".encode())


def work(calls: socket.socket, reports: socket.socket) -> NoReturn:
    heartbeat = _Heartbeat(reports)
    threading.Thread(target=heartbeat.beat, daemon=True).start()
    threading.Thread(target=exit_when_closed, args=[reports], daemon=True).start()
    logging.basicConfig(handlers=[heartbeat], format="%(message)s", force=True)
    logging.getLogger("tercet_engine").setLevel(logging.INFO)
    try:
        _serve_calls(calls)
    except ConnectionError:
        pass  # the supervisor has closed the group
    except DeviceLostError as error:
        logger.error("%s", error)
    except BaseException:
        logger.exception("it failed")
    os._exit(1)


def _serve_calls(calls: socket.socket) -> None:
    gc.disable()  # requests may be waiting, and collections would take a fifth of this import
    from tercet_engine.distributed.rank import Rank  # takes seconds, so heartbeats start first

    gc.freeze()
    gc.enable()
    rank = Rank()
    while True:
        method, arguments, answered = wire.receive(calls)
        try:
            result = attrgetter(method)(rank)(*arguments)
        except Exception as error:
            if isinstance(error, DeviceLostError) or not answered:
                raise
            result = _picklable(error)
        if answered:
            calls.sendall(wire.frame(result))


def _picklable(error: Exception) -> Exception:
    """Another library's error may not pickle."""
    if isinstance(error, NotEnoughMemoryError | MtpHeadError):
        return error
    for kind in LoadError, MemoryError:
        if isinstance(error, kind):
            return kind(one_line(error))
    logger.error("a call failed", exc_info=error)
    return RuntimeError(one_line(error))


if __name__ == "__main__":
    work(*inherit())
