"""Makes clients take turns at the work that comes before a request is queued."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TypeVar, cast
from weakref import WeakValueDictionary

import trio

from tercet_engine.types.client import ANONYMOUS, Client

T = TypeVar("T")

_client = ContextVar("client", default=ANONYMOUS)


@contextmanager
def on_behalf_of(client: Client) -> Iterator[None]:
    """In the block, this task waits at each `FairLimiter` as this client."""
    token = _client.set(client)
    try:
        yield
    finally:
        _client.reset(token)


def current_client() -> Client:
    """That of the innermost `on_behalf_of`, also in the worker threads that its block starts."""
    return _client.get()


class FairLimiter:
    """A `trio.CapacityLimiter` at which nobody waits behind another client's backlog.

    A task passes its user's limiter, its tenant's, and then the common one. All have the same size,
    so a client alone can take every place, but its backlog waits in its own queue.
    """

    def __init__(self, total: int) -> None:
        self._total = total
        self._limiters = WeakValueDictionary[tuple[str, ...], trio.CapacityLimiter]()
        self._held: dict[object, ExitStack] = {}

    async def run_sync(self, work: Callable[..., T], *arguments: object) -> T:
        """In a worker thread. A cancel abandons it, and it keeps its place until it ends."""
        limiter = cast(trio.CapacityLimiter, self)  # Trio needs only the next two methods
        return await trio.to_thread.run_sync(
            work, *arguments, limiter=limiter, abandon_on_cancel=True
        )

    async def acquire_on_behalf_of(self, borrower: object) -> None:
        client = _client.get()
        with ExitStack() as held:
            for name in client.id, (client.tenant,), ():
                limiter = self._limiters.setdefault(name, trio.CapacityLimiter(self._total))
                try:
                    limiter.acquire_on_behalf_of_nowait(borrower)
                except trio.WouldBlock:
                    await limiter.acquire_on_behalf_of(borrower)
                held.callback(limiter.release_on_behalf_of, borrower)
            self._held[borrower] = held.pop_all()

    def release_on_behalf_of(self, borrower: object) -> None:
        self._held.pop(borrower).close()

    async def __aenter__(self) -> None:
        await self.acquire_on_behalf_of(trio.lowlevel.current_task())

    async def __aexit__(self, *exception: object) -> None:
        self.release_on_behalf_of(trio.lowlevel.current_task())
