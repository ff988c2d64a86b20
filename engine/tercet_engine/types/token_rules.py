"""The tokens that a checkpoint bans or biases, as transformers' logits processors would."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

BANNED = -2e30
"""A bias that no other outweighs. It is finite, as a grammar may allow no other token."""


@dataclass(frozen=True, kw_only=True, slots=True)
class TokenRules:
    biases: Mapping[int, float] = field(default_factory=dict)
    sequence_biases: Mapping[tuple[int, ...], float] = field(default_factory=dict)
    """Each is for the last token of its sequence, where the others have just come."""
    begin_suppress_tokens: Sequence[int] = ()
    no_repeat_ngram_size: int = 0
