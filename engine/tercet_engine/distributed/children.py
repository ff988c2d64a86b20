"""Child processes that outlive neither their block nor this process."""

import ctypes
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

import trio

logger = logging.getLogger(__name__)

_REAP_SECONDS = 30
_PR_SET_PDEATHSIG = 1


class Children:
    def __init__(self) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []
        self.sockets: list[socket.socket] = []

    def start(self, module: str, connections: int) -> tuple[int, Sequence[socket.socket]]:
        """Returns its pid, and our ends of the sockets that it gets from `inherit`."""
        ours, theirs = zip(*(socket.socketpair() for _ in range(connections)), strict=True)
        self.sockets += ours
        try:
            descriptors = [end.fileno() for end in theirs]
            # Trio would spawn it from a short-lived thread, whose exit would trigger PDEATHSIG.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # out of the reach of a Ctrl-C that is meant for the server
            )
        finally:
            for end in theirs:
                end.close()
        self.processes.append(process)
        return process.pid, ours


@asynccontextmanager
async def open_children() -> AsyncIterator[Children]:
    """When the block exits, they have been killed and reaped, and their sockets closed."""
    children = Children()
    try:
        yield children
    finally:
        for process in children.processes:
            process.kill()
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(_reap, children.processes)
        for end in children.sockets:
            end.close()


def _reap(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        try:
            process.wait(_REAP_SECONDS)
        except subprocess.TimeoutExpired:  # a GPU driver can keep a killed process alive
            logger.error("the process %d was killed, but has not ended", process.pid)


def inherit() -> list[socket.socket]:
    """A child's sockets. On Linux the child now dies with its parent, even while it is stopped."""
    with suppress(AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    return [socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:]]


def exit_when_closed(connection: socket.socket) -> None:
    """A child runs this in a thread, so that it exits even if its main thread is busy."""
    with suppress(OSError):
        connection.recv(1)
    os._exit(0)
