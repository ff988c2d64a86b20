"""Keeps responses in memory for a while, so that a later request can continue from one."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import trio

_OVERHEAD_BYTES = 256  # of a link or a response, beside its JSON


class Link:
    """A conversation: what one step added to it, after the link of the step before.

    So a chain of responses holds each message once. Its data is JSON, whose size is exact and
    which the garbage collector need not walk.
    """

    __slots__ = "data", "earlier", "holders", "size"

    def __init__(self, earlier: "Link | None", data: bytes) -> None:
        self.earlier, self.data = earlier, data
        self.size: int = _size_of(data) + (earlier.size if earlier else 0)
        """Of the whole conversation."""
        self.holders = 0
        """How many stored responses and stored links point to it."""

    def __iter__(self) -> Iterator[bytes]:
        """The data of the whole conversation, oldest first."""
        steps = [(link := self).data]
        while link.earlier:
            steps.append((link := link.earlier).data)
        return reversed(steps)


class StoredResponse(NamedTuple):
    conversation: Link
    """Up to the end of the reply. It does not depend on any other response still being stored."""
    response: bytes

    @property
    def size(self) -> int:
        return self.conversation.size + _size_of(self.response)


class _Entry(NamedTuple):
    stored: StoredResponse
    owner: object
    expires: float


class _TenantStore:
    """One tenant's responses, oldest first. A link that several share is counted once."""

    def __init__(self) -> None:
        self.entries: OrderedDict[str, _Entry] = OrderedDict()
        self.size = 0

    def add(self, key: str, entry: _Entry) -> None:
        self.entries[key] = entry
        self._count(entry.stored, +1)

    def remove(self, key: str) -> None:
        self._count(self.entries.pop(key).stored, -1)

    def expire(self, now: float) -> None:
        while self.entries and self.entries[oldest := next(iter(self.entries))].expires <= now:
            self.remove(oldest)

    def _count(self, stored: StoredResponse, change: int) -> None:
        self.size += change * _size_of(stored.response)
        link: Link | None = stored.conversation
        while link:
            was_held, link.holders = bool(link.holders), link.holders + change
            if was_held and link.holders:  # it and all earlier links stay counted
                break
            self.size += change * _size_of(link.data)
            link = link.earlier


class ResponseStore:
    """When it is full, the tenant that holds the most loses its oldest. So each keeps its share.

    An entry is only for the `tenant` that made it, and if it has an `owner`, for that alone.
    """

    def __init__(self, capacity: int, seconds: float) -> None:
        self._capacity = capacity
        self._seconds = seconds
        self._tenants: dict[str, _TenantStore] = {}

    @property
    def size(self) -> int:
        return sum(each.size for each in self._tenants.values())

    def put(self, tenant: str, key: str, stored: StoredResponse, owner: object = None) -> None:
        self._expire()
        others = (each.size for name, each in self._tenants.items() if name != tenant)
        if stored.size + sum(min(size, stored.size) for size in others) > self._capacity:
            return  # it would evict all of its tenant's other responses, and then itself
        entry = _Entry(stored, owner, trio.current_time() + self._seconds)
        self._tenants.setdefault(tenant, _TenantStore()).add(key, entry)
        while self.size > self._capacity:
            largest = max(self._tenants.values(), key=lambda each: each.size)
            largest.remove(next(iter(largest.entries)))

    def get(self, tenant: str, key: str, owner: object = None) -> StoredResponse | None:
        entry = self._tenants[tenant].entries.get(key) if tenant in self._tenants else None
        is_live = entry and entry.expires > trio.current_time()
        return entry.stored if entry and is_live and entry.owner in (None, owner) else None

    def remove(self, tenant: str, key: str) -> None:
        self._tenants[tenant].remove(key)

    def remove_owned(self, tenant: str, owner: object) -> None:
        if own := self._tenants.get(tenant):
            for key in [key for key, entry in own.entries.items() if entry.owner is owner]:
                own.remove(key)

    def _expire(self) -> None:
        for each in self._tenants.values():
            each.expire(trio.current_time())
        self._tenants = {name: each for name, each in self._tenants.items() if each.entries}


def _size_of(data: bytes) -> int:
    return len(data) + _OVERHEAD_BYTES
