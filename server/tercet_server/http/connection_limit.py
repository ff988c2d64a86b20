"""Keeps the number of open connections within a limit. Idle ones make room for new ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import trio

_GRACE_SECONDS = 0.25  # for a new connection to send its request
_MAX_CLOSING = 16
_MIN_PROGRESS_BYTES = 1024  # less than a full packet, but more than a trickle


class ConnectionLimit:
    """A connection is idle unless it is in `keep_connection`. So is one whose request dawdles."""

    def __init__(self, limit: int) -> None:
        self.idle: dict[trio.CancelScope, float] = {}
        """Since when, oldest first."""
        self._limit = limit
        self._open = self._closing = 0

    async def admit(self) -> bool:
        """Count one more connection, until its `hold` exits. False if all are busy."""
        arrived = trio.current_time()
        while self._open - self._closing >= self._limit:
            if not self.idle:
                return False
            scope, since = next(iter(self.idle.items()))
            in_grace = trio.current_time() < min(since, arrived) + _GRACE_SECONDS
            if in_grace or self._closing >= _MAX_CLOSING:
                await trio.sleep(0.005)
            else:
                self._closing += 1
                del self.idle[scope]
                scope.cancel()
        self._open += 1
        return True

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Around a connection's whole life. The block is cancelled if it must make room."""
        scope = trio.CancelScope()
        _current.set(connection := _Connection(self, scope))
        connection.add_users(0)
        try:
            with scope:
                yield
        finally:
            self.idle.pop(scope, None)
            self._open -= 1
            self._closing -= scope.cancel_called


class _Connection:
    def __init__(self, limit: ConnectionLimit, scope: trio.CancelScope) -> None:
        self._idle, self._scope, self._users = limit.idle, scope, 0

    def add_users(self, count: int) -> None:
        self._users += count
        self._idle.pop(self._scope, None)
        if not (self._users or self._scope.cancel_called):
            self._idle[self._scope] = trio.current_time()


# ASGI does not give an application its connection, but a request's task inherits this from it.
_current = ContextVar[_Connection | None]("connection", default=None)


def note_received(size: int) -> None:
    """A connection whose upload is under way is the last of the idle ones to be closed."""
    if size >= _MIN_PROGRESS_BYTES and (connection := _current.get()):
        connection.add_users(0)


@contextmanager
def keep_connection() -> Iterator[None]:
    """In the block, this task's connection is not closed to make room."""
    if connection := _current.get():
        connection.add_users(1)
    try:
        yield
    finally:
        if connection:
            connection.add_users(-1)
