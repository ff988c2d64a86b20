"""Keeps responses in memory for a while, so that a later request can continue from one."""

from collections import OrderedDict
from typing import NamedTuple

import trio

_OVERHEAD_BYTES = 512  # of an entry, beside its JSON


class StoredResponse(NamedTuple):
    """As JSON, whose size is exact and which the garbage collector need not walk."""

    conversation: bytes
    """All the messages before the reply. So it does not depend on any other entry."""
    response: bytes

    @property
    def size(self) -> int:
        return len(self.conversation) + len(self.response) + _OVERHEAD_BYTES


class _Entry(NamedTuple):
    stored: StoredResponse
    owner: object
    expires: float


class ResponseStore:
    """When it is full, the oldest are evicted.

    An entry is only for the `tenant` that made it, and if it has an `owner`, for that alone.
    """

    def __init__(self, capacity: int, seconds: float) -> None:
        self._capacity = capacity
        self._seconds = seconds
        self._size = 0
        self._entries: OrderedDict[tuple[str, str], _Entry] = OrderedDict()

    def put(self, tenant: str, key: str, stored: StoredResponse, owner: object = None) -> None:
        if stored.size <= self._capacity:
            self._entries[tenant, key] = _Entry(stored, owner, trio.current_time() + self._seconds)
            self._size += stored.size
        self._evict()

    def get(self, tenant: str, key: str, owner: object = None) -> StoredResponse | None:
        self._evict()
        entry = self._entries.get((tenant, key))
        return entry.stored if entry and entry.owner in (None, owner) else None

    def remove(self, tenant: str, key: str) -> None:
        self._size -= self._entries.pop((tenant, key)).stored.size

    def remove_owned(self, owner: object) -> None:
        for key in [key for key, entry in self._entries.items() if entry.owner is owner]:
            self.remove(*key)

    def _evict(self) -> None:
        while self._entries:
            key, oldest = next(iter(self._entries.items()))
            if self._size <= self._capacity and oldest.expires > trio.current_time():
                return
            self.remove(*key)
