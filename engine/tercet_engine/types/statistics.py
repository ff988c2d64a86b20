"""What the engine reports of its queues, its KV cache and its totals."""

from dataclasses import astuple, dataclass, replace
from operator import add
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Statistics:
    """The engine between two steps. Each of a request's `n` replies counts by itself."""

    running: int = 0
    waiting: int = 0
    blocks_total: int = 0
    blocks_held: int = 0
    """Blocks that live requests hold, of keys and values or of recurrent state."""
    blocks_cached: int = 0
    """Blocks that only the prefix cache holds. They are evicted on demand."""
    steps: int = 0
    prompt_tokens: int = 0
    """Prompt tokens taken in so far, computed or found in the prefix cache."""
    cached_tokens: int = 0
    """The part of `prompt_tokens` that was found in the prefix cache."""
    generated_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    """Draft tokens that speculative decoding has proposed."""
    accepted_tokens: int = 0
    """The part of `drafted_tokens` that was accepted."""

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(*map(add, astuple(self), astuple(other)))

    def totals(self) -> "Statistics":
        """Only the counts that never go down."""
        return replace(self, running=0, waiting=0, blocks_total=0, blocks_held=0, blocks_cached=0)


class ReplicaStatus(NamedTuple):
    name: str
    """With its process, and under Ray its host."""
    state: str
    """`loading`, `ready` or `leaving`."""
    replies: int
