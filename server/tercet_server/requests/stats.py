"""One request's outcome, token counts and latencies, for the log and the metrics."""

import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal

import structlog
import trio

from tercet_engine import Piece, Stream, Ticket, Usage
from tercet_server.http.access import Caller
from tercet_server.http.errors import ApiError
from tercet_server.telemetry.metrics import Metrics

logger = structlog.get_logger(__name__)

_MAX_NAME = 200

Outcome = Literal[
    "completed", "cancelled", "deadline", "disconnected", "rejected", "overloaded", "failed"
]
"""A deadline or a cancel outranks a disconnect in the same step."""
RecordSpan = Callable[[Mapping[str, Any], str | None], None]


class RequestStats(AbstractContextManager["RequestStats"]):
    """It is logged when its block exits, if the request reached a model or was refused.

    The log line has no prompt, no reply, and no error message, which may quote them.
    """

    def __init__(
        self, metrics: Metrics, route: str, caller: Caller, record_span: RecordSpan | None
    ) -> None:
        self.caller = caller
        self.id = secrets.token_hex(12)
        self.arrived = trio.current_time()
        self.created = int(time.time())
        self.model: str | None = None
        self.requested_model: str | None = None
        """As the client wrote it."""
        self.load_seconds = 0.0
        """From its arrival until its model was ready."""
        self.stream: Stream | None = None
        self.ticket: Ticket | None = None
        """The engine's live account of it, once it has been admitted."""
        self.outcome: Outcome = "disconnected"  # unless something else ends it first
        self._metrics = metrics
        self._record_span = record_span
        self.route = route[:100]
        self.error: ApiError | None = None
        self.first_token_seconds: float | None = None
        self._last_token_at: dict[int, float] = {}  # by reply

    @property
    def usage(self) -> Usage:
        return self.stream.usage if self.stream else Usage()

    def observe(self, piece: Piece) -> None:
        """Record the latency of its tokens."""
        if not piece.token_ids:
            return
        now = trio.current_time()
        if self.first_token_seconds is None:
            self.first_token_seconds = now - self.arrived
            self._metrics.first_token.labels(self.model).observe(self.first_token_seconds)
        # Tokens that arrive together divide the wait. A reply's first token has no gap.
        last = self._last_token_at.get(piece.index)
        gaps = len(piece.token_ids) - (last is None)
        if gaps:
            self._metrics.token_gap.observe(str(self.model), (now - (last or now)) / gaps, gaps)
        self._last_token_at[piece.index] = now

    def fail(self, error: ApiError) -> None:
        self.error = error
        special: dict[int, Outcome] = {429: "overloaded", 499: "cancelled", 504: "deadline"}
        self.outcome = special.get(error.status, "rejected" if error.status < 500 else "failed")

    def __exit__(self, *exception: object) -> None:
        if self.model is None and self.error is None:
            return
        self._metrics.requests.labels(self.model or "", self.outcome).inc()
        fields: dict[str, Any] = {
            "id": self.id,
            "outcome": self.outcome,
            "route": self.route,
            "model": self.model,
            "key": self.caller.key.name or None,
            "client_request_id": self.caller.request_id,
            "trace_id": self.caller.trace_id,
        }
        if error := self.error:
            asked = self.requested_model and self.requested_model[:_MAX_NAME]
            fields |= {"status": error.status, "code": error.code, "requested_model": asked}
            fields |= error.sizes
        if ticket := self.ticket:
            fields |= {"prompt_tokens": ticket.prompt_tokens, "queue_seconds": ticket.queue_seconds}
            if ticket.queue_seconds is not None:
                self._metrics.queue.labels(self.model).observe(ticket.queue_seconds)
        if self.stream is not None:
            usage = self.stream.usage
            fields |= {
                "cached_tokens": usage.cached_tokens,
                "completion_tokens": usage.completion_tokens,
                "first_token_seconds": self.first_token_seconds,
            }
        fields["seconds"] = trio.current_time() - self.arrived
        if ticket:
            self._metrics.whole.labels(self.model).observe(fields["seconds"])
            self._metrics.prompt_length.labels(self.model).observe(ticket.prompt_tokens)
        if self.stream is not None:
            self._metrics.output_length.labels(self.model).observe(fields["completion_tokens"])
        known = {
            name: round(value, 3) if isinstance(value, float) else value
            for name, value in fields.items()
            if value is not None
        }
        logger.info("request", **known)
        if key := known.get("key"):
            self._metrics.key_requests.labels(key, self.outcome).inc()
            for kind in "prompt", "cached", "completion":
                used = known.get(f"{kind}_tokens", 0) if ticket else 0
                self._metrics.key_tokens.labels(key, kind).inc(used)
        if self._record_span:
            self._record_span(known, self.caller.traceparent)
