"""Chooses a model's context length, and says why if that is less than was asked for."""

import logging
from collections.abc import Mapping

logger = logging.getLogger(__name__)


def choose_context(max_context: int | None, limits: Mapping[str, int | None]) -> int:
    """The least of `--max-context` and the limits. Each of those is under the name of its cause."""
    stated = {cause: limit for cause, limit in limits.items() if limit and limit > 0}
    cause = min(stated, key=stated.__getitem__)
    if max_context and max_context > stated[cause]:
        logger.warning(
            "--max-context %d is capped at %d tokens by %s", max_context, stated[cause], cause
        )
    return min(max_context or stated[cause], stated[cause])
