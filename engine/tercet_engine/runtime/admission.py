"""Limits the replies that are being prepared, waiting or running. It lives on Trio's thread."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import trio

from tercet_engine.fair_limiter import on_behalf_of
from tercet_engine.runtime.lease import Lease
from tercet_engine.types.client import Client
from tercet_engine.types.errors import OverloadedError

K = TypeVar("K")

_DISPLACED = "too many requests: the queue is full, and this client had more than its share of it"


class Ticket:
    """One request's room in the queue. Until its first step, another client may take it."""

    def __init__(self, admission: "Admission", client: Client) -> None:
        self.client = client
        self.replies = 0
        self._admission = admission
        self._preparation = trio.CancelScope()
        self._lease: Lease | None = None

    @property
    def is_waiting(self) -> bool:
        return self._lease is None or self._lease.queue_seconds is None

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """For the work before the lease. It raises `OverloadedError` if the room is taken."""
        with self._preparation, on_behalf_of(self.client):
            yield
        self._check()

    def attach(self, lease: Lease) -> None:
        """From now on, each reply gives its room back when it ends."""
        self._check()
        self._lease = lease
        lease.on_reply_freed = lambda: self._admission.resize(self, max(self.replies - 1, 0))

    def displace(self) -> None:
        self._admission.resize(self, 0)
        self._preparation.cancel()
        if self._lease:
            self._lease.refuse(_DISPLACED)

    def close(self) -> None:
        self._admission.resize(self, 0)
        self._lease = None  # it refers back to this

    def _check(self) -> None:
        if self._preparation.cancel_called:
            raise OverloadedError(_DISPLACED)


class Admission:
    """When it is full, the client with the most in it is refused, whoever has just arrived."""

    def __init__(self, limit: int) -> None:
        self.taken = 0
        self._limit = limit
        self._tickets: dict[Ticket, None] = {}  # oldest first
        self._by_tenant = Counter[str]()
        self._by_user = Counter[tuple[str, str]]()

    @contextmanager
    def admit(self, client: Client, replies: int) -> Iterator[Ticket]:
        """Count a request from now until the block exits, or raise `OverloadedError`."""
        # An idle engine takes any request, or one with many replies could never run.
        if self.taken and (excess := self.taken + replies - self._limit) > 0:
            for other in self._to_displace(client, replies, excess):
                other.displace()
        self.resize(ticket := Ticket(self, client), replies)
        try:
            yield ticket
        finally:
            ticket.close()

    def resize(self, ticket: Ticket, replies: int) -> None:
        change, ticket.replies = replies - ticket.replies, replies
        self.taken += change
        _add(self._by_tenant, ticket.client.tenant, change)
        _add(self._by_user, ticket.client.id, change)
        if replies:
            self._tickets.setdefault(ticket)
        else:
            self._tickets.pop(ticket, None)

    def _to_displace(self, client: Client, replies: int, excess: int) -> list[Ticket]:
        """The newest waiting requests of those who have more than this client would."""
        by_tenant, by_user = self._by_tenant.copy(), self._by_user.copy()
        own_tenant = (by_tenant[client.tenant] + replies) / client.weight
        own_user = by_user[client.id] + replies

        def surplus(ticket: Ticket) -> tuple[float, int]:
            other, of_user = ticket.client, by_user[ticket.client.id]
            if other.tenant == client.tenant:
                return 0, of_user - own_user
            # With no more than this tenant, another one's users are safe however much they have.
            of_tenant = by_tenant[other.tenant] / other.weight - own_tenant
            return of_tenant, of_user if of_tenant > 0 else 0

        is_alone = by_user[client.id] == self.taken  # spares a flood from the search
        waiting = [] if is_alone else [each for each in reversed(self._tickets) if each.is_waiting]
        chosen: list[Ticket] = []
        while excess > 0:
            ticket = max(waiting, key=surplus, default=None)
            if ticket is None or surplus(ticket) <= (0, 0):
                limit = f"the limit is {self._limit} replies, running and waiting"
                raise OverloadedError(f"too many requests: {limit}")
            waiting.remove(ticket)
            chosen.append(ticket)
            excess -= ticket.replies
            by_tenant[ticket.client.tenant] -= ticket.replies
            by_user[ticket.client.id] -= ticket.replies
        return chosen


def _add(counts: Counter[K], key: K, change: int) -> None:
    counts[key] += change
    if not counts[key]:
        del counts[key]
