"""Work that a model does for one request, and the ways that it is ended early."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import trio

from tercet_server.http.errors import ApiError
from tercet_server.models.registry import ModelRegistry, Served
from tercet_server.models.served import ServedModel
from tercet_server.requests.stats import Outcome, RequestStats

Stop = Literal["cancelled", "operator", "unloaded", "shutdown", "too_many_logprobs"]
_OUTCOMES: dict[Stop | None, Outcome] = {
    None: "deadline",
    "cancelled": "cancelled",
    "operator": "cancelled",
    "unloaded": "failed",
    "shutdown": "failed",
    "too_many_logprobs": "completed",
}


class RequestScope:
    """The work goes inside `working`, which the nearest of the `limits`, in seconds, cancels."""

    def __init__(self, models: ModelRegistry, record: RequestStats, *limits: float | None) -> None:
        self._models = models
        self.record = record
        self._seconds = min(limit or math.inf for limit in limits)
        self._stopped_by: Stop | None = None
        self._model: ServedModel | None = None
        self.ended = trio.Event()
        self.scope = trio.move_on_at(record.arrived + self._seconds)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Enter `scope`, and record how the work ended."""
        try:
            with self.scope:
                yield
        finally:
            # Even if a hang-up, while the blocks were being freed, has cancelled the caller too.
            if self.scope.cancel_called:
                self.record.outcome = _OUTCOMES[self._stopped_by]
        if not self.scope.cancelled_caught:
            self.record.outcome = "completed"

    def stop(self, reason: Stop) -> None:
        """End the work where it stands. This is harmless once it has ended."""
        if not self.scope.cancel_called:
            self._stopped_by = reason
            self.scope.cancel()

    def resolve(self, name: str | None, *, embeds: bool = False) -> Served:
        served = self._models.resolve(name, embeds=embeds)
        self._model, self.record.model = served.model, served.id
        return served

    def runs_on(self, model: ServedModel) -> bool:
        return self._model is model

    def interruption(self, missed: str) -> ApiError:
        """The error for work that was ended from outside, before what it `missed`."""
        match self._stopped_by:
            case "shutdown":
                return ApiError(503, "shutting_down", "the server is shutting down")
            case "unloaded":
                return ApiError(503, "model_unloaded", f"{self.record.model} has been unloaded")
            case "operator":
                return ApiError(499, "cancelled", f"an operator cancelled this before {missed}")
        message = f"the deadline of {self._seconds:g} s passed before {missed}"
        return ApiError(504, "deadline_exceeded", message)
