"""A worker process. It obeys the calls on one socket, and reports on another that it is alive.

Each line of that report is empty, or a record for the server's log. It ends with either socket.
"""

import gc
import json
import logging
import os
import socket
import threading
import time
from contextlib import suppress
from typing import NoReturn

from tercet_engine.distributed import wire
from tercet_engine.distributed.children import exit_when_closed, inherit
from tercet_engine.types.errors import DeviceLostError, LoadError, one_line

logger = logging.getLogger("tercet_engine.distributed.worker")

_PULSE_SECONDS = 0.5


class _Pulse(logging.Handler):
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
            time.sleep(_PULSE_SECONDS)

    def _write(self, line: str) -> None:
        with suppress(OSError):
            self._connection.sendall(f"{line}\n".encode())


def work(calls: socket.socket, reports: socket.socket) -> NoReturn:
    pulse = _Pulse(reports)
    threading.Thread(target=pulse.beat, daemon=True).start()
    threading.Thread(target=exit_when_closed, args=[reports], daemon=True).start()
    logging.basicConfig(handlers=[pulse], format="%(message)s", force=True)
    logging.getLogger("tercet_engine").setLevel(logging.INFO)
    try:
        _obey(calls)
    except ConnectionError:
        pass  # the group has been given up
    except DeviceLostError as error:
        logger.error("%s", error)
    except BaseException:
        logger.exception("it failed")
    os._exit(1)


def _obey(calls: socket.socket) -> None:
    gc.disable()  # streams may be waiting, and collections would be a fifth of this import
    from tercet_engine.distributed.rank import Rank  # torch takes seconds, so the pulse comes first

    gc.freeze()
    gc.enable()
    rank = Rank()
    while True:
        method, arguments, answered = wire.receive(calls)
        try:
            result = getattr(rank, method)(*arguments)
        except Exception as error:
            if isinstance(error, DeviceLostError) or not answered:
                raise
            result = _portable(error)
        if answered:
            calls.sendall(wire.frame(result))


def _portable(error: Exception) -> Exception:
    """Another library's error may not pickle."""
    for kind in LoadError, MemoryError:
        if isinstance(error, kind):
            return kind(one_line(error))
    logger.error("a call failed", exc_info=error)
    return RuntimeError(one_line(error))


if __name__ == "__main__":
    work(*inherit())
