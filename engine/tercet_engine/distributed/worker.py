"""A worker process. It takes calls on one socket, and sends heartbeats and logs on another.

It exits when either socket closes.
"""

import gc
import logging
import os
import socket
from operator import attrgetter
from typing import NoReturn

from tercet_engine.distributed import wire
from tercet_engine.distributed.children import inherit
from tercet_engine.distributed.heartbeat import start_beating
from tercet_engine.types.errors import (
    DeviceLostError,
    LoadError,
    MtpHeadError,
    NotEnoughMemoryError,
    one_line,
)

logger = logging.getLogger("tercet_engine.distributed.worker")


def work(calls: socket.socket, reports: socket.socket) -> NoReturn:
    start_beating(reports)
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
