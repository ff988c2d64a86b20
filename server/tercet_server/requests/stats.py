"""One request's outcome, token counts and latencies, for the log and the metrics."""

import secrets
import time
from typing import Literal, Self

import structlog
import trio

from tercet_engine import Piece, Stream, Usage
from tercet_server.http.errors import ApiError
from tercet_server.telemetry.metrics import Metrics

logger = structlog.get_logger(__name__)

Outcome = Literal[
    "completed", "cancelled", "deadline", "disconnected", "rejected", "overloaded", "failed"
]


class RequestStats:
    """It is logged when its block exits, if the request reached a model or was refused.

    The log line has no prompt, no reply, and no error message, which may quote them.
    """

    def __init__(self, metrics: Metrics, route: str) -> None:
        self.id = secrets.token_hex(12)
        self.arrived = trio.current_time()
        self.created = int(time.time())
        self.model: str | None = None
        self.stream: Stream | None = None
        self.prompt_tokens: int | None = None
        """For work that has no stream."""
        self.outcome: Outcome = "disconnected"  # unless something else ends it first
        self._metrics = metrics
        self.route = route[:100]
        self.error: ApiError | None = None
        self._first_token_seconds: float | None = None
        self._last_token_at: dict[int, float] = {}  # by reply

    @property
    def usage(self) -> Usage:
        return self.stream.usage if self.stream else Usage()

    def observe(self, piece: Piece) -> Piece:
        """Record the latency of its tokens, and pass it on."""
        if not piece.token_ids:
            return piece
        now = trio.current_time()
        if self._first_token_seconds is None:
            self._first_token_seconds = now - self.arrived
            self._metrics.first_token.labels(self.model).observe(self._first_token_seconds)
        # Tokens that arrive together divide the wait. A reply's first token has no gap.
        last = self._last_token_at.get(piece.index)
        gaps = len(piece.token_ids) - (last is None)
        if gaps:
            self._metrics.token_gap.observe(str(self.model), (now - (last or now)) / gaps, gaps)
        self._last_token_at[piece.index] = now
        return piece

    def fail(self, error: ApiError) -> None:
        self.error = error
        special: dict[int, Outcome] = {429: "overloaded", 499: "cancelled", 504: "deadline"}
        self.outcome = special.get(error.status, "rejected" if error.status < 500 else "failed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.model is None and self.error is None:
            return
        self._metrics.requests.labels(self.model or "", self.outcome).inc()
        fields: dict[str, object] = {"route": self.route, "model": self.model}
        if self.error is not None:
            fields |= {"status": self.error.status, "code": self.error.code}
        fields["prompt_tokens"] = self.prompt_tokens
        if self.stream is not None:
            usage, queued = self.stream.usage, self.stream.queue_seconds
            if queued is not None:
                self._metrics.queue.labels(self.model).observe(queued)
            fields |= {
                "prompt_tokens": usage.prompt_tokens,
                "cached_tokens": usage.cached_tokens,
                "completion_tokens": usage.completion_tokens,
                "queue_seconds": queued,
                "first_token_seconds": self._first_token_seconds,
            }
        fields["seconds"] = trio.current_time() - self.arrived
        known = {
            name: round(value, 3) if isinstance(value, float) else value
            for name, value in fields.items()
            if value is not None
        }
        logger.info("request", id=self.id, outcome=self.outcome, **known)
