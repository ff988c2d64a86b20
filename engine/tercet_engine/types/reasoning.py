"""The tags around a model's reasoning and its answer, and the budget that ends reasoning early."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_GRACE_TOKENS = 16  # past the budget and the opening tag, so that a character can be completed


class ReasoningTags(NamedTuple):
    """Reasoning may only come at the start of a reply."""

    opening: str
    closing: str
    begun: bool = False
    """Whether the prompt already ends with the opening tag."""

    def is_open_after(self, reply: str) -> bool:
        opened = self.begun or reply.lstrip().startswith(self.opening.lstrip())
        return opened and self.closing not in reply


class AnswerTags(NamedTuple):
    """Either may be empty."""

    opening: str
    closing: str


@dataclass(frozen=True, slots=True)
class ThinkingBudget:
    """Forces the closing tag on a model that is still reasoning after `budget` tokens."""

    tags: ReasoningTags
    budget: int
    closing_ids: Sequence[int]
    token_bytes: Callable[[int], bytes]

    @property
    def _last_start(self) -> int:
        return self.budget + len(self.tags.opening) + _GRACE_TOKENS

    def may_force(self, length: int) -> bool:
        return self.budget <= length < self._last_start + len(self.closing_ids)

    def forced_token(self, output: Sequence[int]) -> int | None:
        """It depends on the reply alone, so there is nothing to undo after a failed step."""
        last_start = self._last_start
        reply = b"".join(map(self.token_bytes, output[: self.budget]))
        for start in range(self.budget, min(len(output), last_start) + 1):
            text = reply.decode(errors="replace")
            whole = start == last_start or not text.endswith("\ufffd")
            if whole and self.tags.is_open_after(text):
                return next(iter(self.closing_ids[len(output) - start :]), None)
            reply += b"".join(map(self.token_bytes, output[start : start + 1]))
        return None
