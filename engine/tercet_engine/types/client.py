"""Whom a request is for, which decides its share of the engine and of the prefix cache."""

import math
from dataclasses import dataclass

from tercet_engine.types.errors import InvalidRequestError


@dataclass(frozen=True, kw_only=True, slots=True)
class Client:
    """Tenants share an engine by their weights, and a tenant's users share its part equally.

    Raises:
        InvalidRequestError: if a setting is out of range.
    """

    tenant: str = ""
    """Such as the name of an API key. Tenants share no cached prefixes."""
    user: str = ""
    weight: float = 1
    """The tenant's."""
    max_running: int | None = None
    """The most replies that the tenant may generate at once. Its others wait."""
    priority: int = 0
    """Among one user's waiting requests, the lowest goes first."""
    cache_salt: str = ""
    """Requests share cached prefixes only if their salts agree."""

    def __post_init__(self) -> None:
        # A wrong type would otherwise fail on the step thread, and end the engine.
        for name in "tenant", "user", "cache_salt":
            _require(isinstance(getattr(self, name), str), name, "a string")
        weight, limit = self.weight, self.max_running
        _require(isinstance(weight, int | float) and 0 < weight < math.inf, "weight", "above 0")
        _require(limit is None or (isinstance(limit, int) and limit > 0), "max_running", "above 0")
        _require(isinstance(self.priority, int), "priority", "an integer")

    @property
    def id(self) -> tuple[str, str]:
        return self.tenant, self.user


def _require(holds: bool, name: str, wanted: str) -> None:
    if not holds:
        raise InvalidRequestError(f"{name} must be {wanted}", name)


ANONYMOUS = Client()
