"""What a route gets besides Quart's request: above all, the nursery that owns its work."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import trio
from quart import has_request_context, request, websocket

from tercet_engine import Engine
from tercet_server.requests.generation import Generation, GenerationInput
from tercet_server.requests.stats import RequestStats
from tercet_server.requests.tracker import Service

SCOPE_KEY = "tercet.call"


@dataclass(frozen=True, kw_only=True)
class Call:
    """One HTTP request or one WebSocket. Its nursery is cancelled when it ends, however it ends."""

    service: Service
    nursery: trio.Nursery
    record: RequestStats
    path: str
    body: bytes

    def generate(self, job: GenerationInput) -> Generation:
        return self.service.generate(job, self.nursery, self.record)

    def engine(
        self,
        model: str | None,
        seconds: float | None,
        params: Mapping[str, str] | None = None,
        *,
        embeds: bool = False,
    ) -> AbstractContextManager[Engine]:
        return self.service.engine(model, self.record, seconds, params or {}, embeds)


def current_call() -> Call:
    scope: Any = request.scope if has_request_context() else websocket.scope
    call: Call = scope[SCOPE_KEY]
    return call
