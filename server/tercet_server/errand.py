"""Work that a model does for one request, and the ways that it is ended early."""

import math
from typing import Literal

import trio

from tercet_server.errors import ApiError
from tercet_server.record import Record
from tercet_server.registry import Registry, Served

Stop = Literal["cancelled", "shutdown", "too_many_logprobs"]


class Errand:
    """The work goes inside `scope`, which the nearest of the `limits`, in seconds, cancels."""

    def __init__(self, models: Registry, record: Record, *limits: float | None) -> None:
        self._models = models
        self._record = record
        self._seconds = min(limit or math.inf for limit in limits)
        self._stopped_by: Stop | None = None
        self.scope = trio.move_on_at(record.arrived + self._seconds)

    def stop(self, reason: Stop) -> None:
        """End the work where it stands. This is harmless once it has ended."""
        if not self.scope.cancel_called:
            self._stopped_by = reason
            self.scope.cancel()

    def resolve(self, name: str | None) -> Served:
        served = self._models.resolve(name)
        self._record.model = served.id
        return served

    def interruption(self, missed: str) -> ApiError:
        """The error for work that a shutdown or a deadline ended, before what it `missed`."""
        if self._stopped_by == "shutdown":
            return ApiError(503, "shutting_down", "the server is shutting down")
        message = f"the deadline of {self._seconds:g} s passed before {missed}"
        return ApiError(504, "deadline_exceeded", message)
