"""Limits the replies that are being prepared, waiting or running. It lives on Trio's thread."""

import heapq
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import trio

from tercet_engine.fair_limiter import on_behalf_of
from tercet_engine.runtime.lease import Lease
from tercet_engine.types.client import Client
from tercet_engine.types.errors import OverloadedError

_DISPLACED = "too many requests: the queue is full, and this client had more than its share of it"


class Ticket:
    """One request's room in the queue, and its account. It can still be read after the request.

    Until the request's first step, another client may take the room.
    """

    def __init__(self, admission: "Admission", client: Client) -> None:
        self.client = client
        self.replies = 0
        self.prompt_tokens = 0
        """Known once its inputs are prepared."""
        self._admission = admission
        self._preparation = trio.CancelScope()
        self._lease: Lease | None = None
        self._queue_seconds: float | None = None  # of an earlier lease

    @property
    def queue_seconds(self) -> float | None:
        """How long it waited for its first step, or None while it still does."""
        if self._queue_seconds is None and self._lease:
            return self._lease.queue_seconds
        return self._queue_seconds

    @property
    def state(self) -> Literal["waiting", "running"]:
        is_preempted = self._lease and self._lease.is_preempted
        return "waiting" if self.queue_seconds is None or is_preempted else "running"

    @property
    def blocks_held(self) -> int:
        return (self._lease and self._lease.blocks) or 0

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """For the work before the lease. It raises `OverloadedError` if the room is taken."""
        with self._preparation, on_behalf_of(self.client):
            yield
        self._check()

    def attach(self, lease: Lease) -> None:
        """An embedding or a rerank takes one lease after another, each for a step's worth."""
        self._check()
        self._queue_seconds, self._lease = self.queue_seconds, lease

    def end_reply(self) -> None:
        self._admission.resize(self, max(self.replies - 1, 0))

    def displace(self) -> None:
        self._admission.resize(self, 0)
        self._preparation.cancel()
        if self._lease:
            self._lease.refuse(_DISPLACED)

    def close(self) -> None:
        self._admission.resize(self, 0)
        self._queue_seconds, self._lease = self.queue_seconds, None  # the lease refers back to this

    def _check(self) -> None:
        if self._preparation.cancel_called:
            raise OverloadedError(_DISPLACED)


class _Tenant:
    """What one tenant has in the queue."""

    def __init__(self) -> None:
        self.weight = 1.0
        self.replies = 0
        self.by_user: dict[str, int] = {}
        self.tickets: dict[str, dict[Ticket, None]] = {}  # by user, oldest first

    def add(self, ticket: Ticket, change: int) -> None:
        user, self.weight = ticket.client.user, ticket.client.weight
        self.replies += change
        self.by_user[user] = self.by_user.get(user, 0) + change
        self.tickets.setdefault(user, {})[ticket] = None
        if not ticket.replies:
            del self.tickets[user][ticket]
        if not self.by_user[user]:
            del self.by_user[user], self.tickets[user]

    def waiting(self, *, of_users_above: int) -> Iterator[Ticket]:
        """In the order that they are displaced: always the newest of the user who then has most."""
        left = {user: count for user, count in self.by_user.items() if count > of_users_above}
        heap = [(-count, -age, user) for age, (user, count) in enumerate(left.items())]
        heapq.heapify(heap)
        newest_first: dict[str, Iterator[Ticket]] = {}
        while heap:
            _, age, user = heapq.heappop(heap)
            tickets = newest_first.setdefault(user, reversed(self.tickets[user]))
            if ticket := next((each for each in tickets if each.queue_seconds is None), None):
                yield ticket
                left[user] -= ticket.replies
                if left[user] > of_users_above:
                    heapq.heappush(heap, (-left[user], age, user))


class Admission:
    """When it is full, the client with the most in it is refused, whoever has just arrived."""

    def __init__(self, limit: int) -> None:
        self.taken = 0
        self.limit = limit
        self._tenants: dict[str, _Tenant] = {}

    @contextmanager
    def admit(self, client: Client, replies: int) -> Iterator[Ticket]:
        """Count a request from now until the block exits, or raise `OverloadedError`."""
        # An idle engine takes any request, or one with many replies could never run.
        if self.taken and (excess := self.taken + replies - self.limit) > 0:
            for other in self._to_displace(client, replies, excess):
                other.displace()
        self.resize(ticket := Ticket(self, client), replies)
        try:
            yield ticket
        finally:
            ticket.close()

    def resize(self, ticket: Ticket, replies: int) -> None:
        change, ticket.replies = replies - ticket.replies, replies
        if change:
            self.taken += change
            tenant = self._tenants.setdefault(ticket.client.tenant, _Tenant())
            tenant.add(ticket, change)
            if not tenant.replies:
                del self._tenants[ticket.client.tenant]

    def _to_displace(self, client: Client, replies: int, excess: int) -> list[Ticket]:
        chosen = []
        for ticket in self._displaceable_by(client, replies):
            chosen.append(ticket)
            if (excess := excess - ticket.replies) <= 0:
                return chosen
        limit = f"the limit is {self.limit} replies, running and waiting"
        raise OverloadedError(f"too many requests: {limit}")

    def _displaceable_by(self, client: Client, replies: int) -> Iterator[Ticket]:
        """The waiting requests of tenants with more than this client's would have, and then those
        of its own tenant's users with more than it would. A burst runs this for every request."""
        own = self._tenants.get(client.tenant, _Tenant())
        own_share = (own.replies + replies) / client.weight
        left = {tenant: tenant.replies for tenant in self._tenants.values() if tenant is not own}
        waiting = {tenant: tenant.waiting(of_users_above=0) for tenant in left}
        while left:
            tenant = max(left, key=lambda each: left[each] / each.weight)
            if left[tenant] / tenant.weight <= own_share:
                break
            if ticket := next(waiting[tenant], None):
                yield ticket
                left[tenant] -= ticket.replies
            else:
                del left[tenant]
        yield from own.waiting(of_users_above=own.by_user.get(client.user, 0) + replies)
