"""Bounds the bytes of all the request bodies that the server holds at once."""

from collections import Counter
from collections.abc import Hashable

from tercet_engine import Client
from tercet_server.http.errors import ApiError

_SMALL_BYTES = 64 * 1024  # these always pass: the limit on connections bounds them
# Each may hold so many times what is still free, so that some is always left for the others.
_USER_FACTOR, _TENANT_FACTOR = 3, 7


class BodyBudget:
    def __init__(self, limit: int) -> None:
        self.freed_bytes = 0
        self._limit = limit
        self._claims: dict[object, tuple[Client, int]] = {}
        self._held = Counter[Hashable]()  # by user, by tenant, and under None by all

    def claim(self, owner: object, client: Client, size: int) -> None:
        """In place of the owner's last claim. Raises an `ApiError` if there is no room."""
        self.release(owner)
        if size <= _SMALL_BYTES:
            return
        held = self._held
        free = self._limit - held[None] - size
        shares = (client.id, _USER_FACTOR), (client.tenant, _TENANT_FACTOR)
        if held and any(held[name] + size > factor * free for name, factor in shares):
            problem = "too many large requests are in progress (--max-inflight-bytes)"
            raise ApiError(429, "overloaded", problem)
        self._claims[owner] = client, size
        self._held += dict.fromkeys([client.id, client.tenant, None], size)

    def release(self, owner: object) -> None:
        if claim := self._claims.pop(owner, None):
            client, size = claim
            self._held -= dict.fromkeys([client.id, client.tenant, None], size)
