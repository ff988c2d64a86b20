"""Finds a request that brings the workers down, before it has taken the model with it."""

from collections import Counter
from collections.abc import Collection, Iterable

STRIKES = 3


class CrashTracker:
    """A request gets a strike for being in a step that loses the workers. A token clears them."""

    def __init__(self) -> None:
        self._strikes = Counter[int]()

    def __bool__(self) -> bool:
        return bool(self._strikes)

    def doubted(self) -> list[int]:
        """Those that are to have steps of their own, so that the last strike is theirs alone."""
        return [each for each, count in self._strikes.items() if count >= STRIKES - 1]

    def strike(self, request_ids: Collection[int]) -> list[int]:
        """The request that is at fault, if that is now clear."""
        self._strikes.update(request_ids)
        return [
            each for each in request_ids if len(request_ids) == 1 and self._strikes[each] >= STRIKES
        ]

    def clear(self, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            self._strikes.pop(request_id, None)
