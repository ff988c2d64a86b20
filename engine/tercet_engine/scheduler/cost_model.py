"""Estimates how long a step takes, which sizes its prefill chunks and its drafts.

It is a roofline model whose unit of time is one multiply-add. No clock is read.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

# A step with a prefill may take the longer of: so many steps of one short reply, and so many of
# its own decodes alone. The second keeps prompts moving when a large batch is slow anyway.
_LONE_STEPS, _OWN_STEPS = 8, 3
_MIN_PREFILL_ROWS = 8  # fewer would spend their time reading the KV cache


class AttentionCost(NamedTuple):
    """Of all the layers with one window, for each key."""

    window: int
    per_query: float
    read: float


class CostModel(NamedTuple):
    overhead: float
    """The host's part of a step."""
    per_row: float
    read_dense: float
    """Reading the weights that every step uses."""
    read_experts: float = 0
    active_share: float = 0
    """The fraction of the experts that one row chooses."""
    attention: Sequence[AttentionCost] = ()
    per_sample: float = 0
    """The LM head's part of a row that needs logits."""
    per_draft: float = 0
    """Beside its arithmetic: the host's work, and a copy of any recurrent state."""

    def prefill_rows(self, decodes: Sequence[int], start: int, limit: int) -> int:
        """How many rows of prefill from `start` may go beside decodes at these positions."""
        keys = sum([self.attend(position, 1) for position in decodes])
        alone = self._products(len(decodes)) + keys
        allowed = max(_LONE_STEPS * self._products(1), _OWN_STEPS * alone)

        def cost(rows: int) -> float:
            return self._products(len(decodes) + rows) + keys + self.attend(start, rows)

        rows = bisect_right(range(1, limit + 1), allowed, key=cost)
        return min(max(rows, _MIN_PREFILL_ROWS), limit)

    def decode(self, rows: int) -> float:
        """A step in which every row samples, less its attention.

        Drafts take a step across the ridge, where the longer of reading and arithmetic hides only
        a part of the other. Their root sum of squares fits measured steps to within a fifth.
        """
        arithmetic = rows * (self.per_row + self.per_sample)
        return self.overhead + math.hypot(self._read(rows), arithmetic)

    def attend(self, start: int, rows: int) -> float:
        return sum(
            min(start + rows / 2, window) * max(read, rows * per_query)
            for window, per_query, read in self.attention
        )

    def _products(self, rows: int) -> float:
        return self.overhead + max(self._read(rows), rows * self.per_row)

    def _read(self, rows: int) -> float:
        return self.read_dense + self.read_experts * (1 - (1 - self.active_share) ** rows)
