"""What the engine reports of its queues, its KV cache and its totals."""

from dataclasses import dataclass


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
