"""Who has sent a request, as far as its connection and its headers say."""

import re
from dataclasses import dataclass
from typing import Self

from werkzeug.datastructures import Headers

from tercet_engine import Client
from tercet_server.http.keys import Key

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")
_MAX_LENGTH = 256


@dataclass(frozen=True)
class Caller:
    key: Key
    address: str = ""
    request_id: str | None = None
    """Its own, from `X-Request-Id`."""
    traceparent: str | None = None

    @classmethod
    def from_headers(cls, key: Key, address: str, headers: Headers) -> Self:
        parent = _TRACEPARENT.match(headers.get("traceparent", "").lower())
        request_id = headers.get("x-request-id", "")[:_MAX_LENGTH]
        return cls(key, address, request_id or None, parent[0] if parent else None)

    @property
    def trace_id(self) -> str | None:
        return self.traceparent and self.traceparent.split("-")[1]

    def client(self, user: str = "", priority: int = 0, cache_salt: str = "") -> Client:
        """Clients are told apart by key, then by `user`, and without that by address."""
        return Client(
            tenant=self.key.tenant,
            user=f"user {user[:_MAX_LENGTH]}" if user else self.address,
            weight=self.key.settings.weight,
            max_running=self.key.settings.max_running,
            priority=priority,
            cache_salt=cache_salt,
        )
