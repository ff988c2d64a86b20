"""Keeps the number of open connections within a limit. Idle ones make room for new ones."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import trio

_GRACE_SECONDS = 0.25  # for a new connection to send its request
_MAX_CLOSING = 16
_MIN_PROGRESS_BYTES = 1024  # less than a full packet, but more than a trickle


class ConnectionLimit:
    """A connection is idle unless it is in `keep_connection`. So is one whose request dawdles."""

    def __init__(self, limit: int) -> None:
        self.open = 0
        self._limit = limit
        self._starting = self._closing = 0
        # The idle ones, oldest first. The longer queue gives way, or a flood of connections that
        # send nothing would close a WebSocket between its handshake and its first message.
        self._unused: dict[_Connection, float] = {}
        self._used: dict[_Connection, float] = {}

    async def admit(self) -> bool:
        """Count one more connection, until its `hold` exits. False if all are busy."""
        arrived = trio.current_time()
        while self.open - self._closing >= self._limit:
            unused = len(self._unused) + self._starting
            if not (unused or self._used):
                return False
            idle = self._unused if unused >= len(self._used) else self._used
            connection, since = next(iter(idle.items()), (None, arrived))
            in_grace = trio.current_time() < min(since, arrived) + _GRACE_SECONDS
            if connection is None or in_grace or self._closing >= _MAX_CLOSING:
                await trio.sleep(0.005)
            elif since < arrived and connection.has_input():  # it is the server that is behind
                del idle[connection]
                idle[connection] = trio.current_time()
            else:
                self._closing += 1
                connection.scope.cancel()
                self.update(connection)
        self.open += 1
        self._starting += 1
        return True

    @contextmanager
    def hold(self, has_input: Callable[[], bool]) -> Iterator[None]:
        """Around a connection's whole life. The block is cancelled if it must make room."""
        _current.set(connection := _Connection(self, has_input))
        self._starting -= 1
        self._unused[connection] = trio.current_time()
        try:
            with connection.scope:
                yield
        finally:
            self.open -= 1
            self._closing -= connection.scope.cancel_called
            connection.scope.cancel()
            self.update(connection)

    def update(self, connection: "_Connection", users: int = 0) -> None:
        """It has just been used or closed, or has gained or lost users."""
        connection.users += users
        self._unused.pop(connection, None)
        self._used.pop(connection, None)
        if not (connection.users or connection.scope.cancel_called):
            self._used[connection] = trio.current_time()


@dataclass(eq=False)
class _Connection:
    limit: ConnectionLimit
    has_input: Callable[[], bool]
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    users: int = 0


# ASGI does not give an application its connection, but a request's task inherits this from it.
_current = ContextVar[_Connection | None]("connection", default=None)


def has_unread_input() -> bool:
    """If so, it is the server that is slow, and not this task's client."""
    return bool((connection := _current.get()) and connection.has_input())


def note_progress(size: float = math.inf) -> None:
    """A connection whose request is arriving is the last of the idle ones to be closed."""
    if size >= _MIN_PROGRESS_BYTES and (connection := _current.get()):
        connection.limit.update(connection)


@contextmanager
def keep_connection() -> Iterator[None]:
    """In the block, this task's connection is not closed to make room."""
    if connection := _current.get():
        connection.limit.update(connection, +1)
    try:
        yield
    finally:
        if connection:
            connection.limit.update(connection, -1)
