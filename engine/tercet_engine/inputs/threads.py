"""The worker threads that render and tokenize prompts."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from tercet_engine.fair_limiter import FairLimiter
from tercet_engine.formats.chat import Chat, Infill

T = TypeVar("T")

_LARGE_CHARACTERS = 2**16


class TokenizerThreads:
    """Large inputs have two threads of their own.

    So a small one never waits behind them, and the memory that tokenizing takes is bounded.
    """

    def __init__(self) -> None:
        self._small, self._large = FairLimiter(4), FairLimiter(2)

    async def run(self, work: Callable[[], T], inputs: Iterable[object] = ()) -> T:
        is_large = sum(map(_size, inputs)) > _LARGE_CHARACTERS
        return await (self._large if is_large else self._small).run_sync(work)


def _size(prompt: object) -> int:
    """Anything else is not valid, which the work will report."""
    match prompt:
        case Chat(messages=[*messages]):
            return sum(_size(m.get("content")) for m in messages if isinstance(m, dict))
        case Infill(prefix, suffix):
            return _size(prefix) + _size(suffix)
        case str() | list() | tuple():
            return len(prompt)
    return 0
