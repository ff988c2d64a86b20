"""The tags around a model's reasoning and its answer, and the budget that ends reasoning early."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class ReasoningTags(NamedTuple):
    """Reasoning may only come at the start of a reply."""

    opening: str
    closing: str
    begun: bool = False
    """Whether the prompt already ends with the opening tag."""


class AnswerTags(NamedTuple):
    """Either may be empty."""

    opening: str
    closing: str


class ThinkingBudget(NamedTuple):
    """Forces the closing tag on a model that is still reasoning after `budget` tokens."""

    tags: ReasoningTags
    budget: int
    closing_ids: Sequence[int]
    token_bytes: Callable[[int], bytes]
