"""Chooses a model's context length, and says why if that is less than was asked for."""

import logging
from collections.abc import Mapping

logger = logging.getLogger(__name__)


def choose_context(max_context: int | None, limits: Mapping[str, int | None]) -> int:
    """The least of `--max-context` and the limits. Each of those is under the name of its cause."""
    stated = {cause: limit for cause, limit in limits.items() if limit and limit > 0}
    cause = min(stated, key=stated.__getitem__)
    if max_context and max_context > stated[cause]:
        log_cap(max_context, stated[cause], cause)
    return min(max_context or stated[cause], stated[cause])


def log_cap(max_context: int | None, context: int, cause: str) -> None:
    """It is a warning only if more was asked for."""
    asked = f"--max-context {max_context}" if max_context else "the context"
    level = logging.WARNING if max_context else logging.INFO
    logger.log(level, "%s is capped at %d tokens by %s", asked, context, cause)
