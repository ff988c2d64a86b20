"""How many blocks one sequence needs, for sizing the pool and limiting the context."""

from bisect import bisect_right

from tercet_engine.types.plan import CacheGroups


def min_blocks(groups: CacheGroups, tokens: int, block_size: int, max_chunk: int) -> int:
    """The smallest pool in which a sequence of this length, reply included, is sure to finish.

    `max_chunk` is the step's token budget plus the longest atomic span.
    """
    full = -(-tokens // block_size)
    tables = sum(
        full if window is None else min(full, max_window_blocks(window, block_size, max_chunk))
        for window in groups.windows
    )
    return tables + 2 * groups.state_blocks  # a step reads one slot and writes another


def max_sequence_length(
    groups: CacheGroups, blocks: int, block_size: int, max_chunk: int
) -> int | None:
    """The inverse of `min_blocks`. None if there is no limit, and 0 if nothing fits."""

    def needed(full_blocks: int) -> int:
        return min_blocks(groups, full_blocks * block_size, block_size, max_chunk)

    # With more blocks' worth of tokens than the pool has, no table can still be growing.
    if needed(blocks + 1) <= blocks:
        return None
    return bisect_right(range(1, blocks + 1), blocks, key=needed) * block_size


def max_window_blocks(window: int, block_size: int, max_chunk: int) -> int:
    """The most blocks that a chunk and the window before it can touch, however they are aligned."""
    return -(-(window + max_chunk - 2) // block_size) + 1


def max_scored_span(logit_rows: int, max_running: int) -> int:
    """The longest atomic span of a prompt that is scored: all its rows need logits at once."""
    return max(logit_rows - max_running, 0) + 1
