"""A replica's process: it runs a `Relay`, and exits when the front does."""

import logging
import os
import socket
from typing import NoReturn

import trio

from tercet_engine.distributed.children import inherit
from tercet_engine.distributed.heartbeat import start_beating
from tercet_engine.types.errors import leaves, one_line

logger = logging.getLogger("tercet_engine.replica")


def work(calls: socket.socket, reports: socket.socket) -> NoReturn:
    start_beating(reports)
    try:
        from tercet_engine.relay import Relay  # takes seconds, so heartbeats start first

        trio.run(Relay(calls).run)
    except BaseException as error:
        logger.error("it failed: %s", "; ".join(map(one_line, leaves(error))))
    os._exit(1)


if __name__ == "__main__":
    work(*inherit())
