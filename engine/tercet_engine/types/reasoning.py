"""How a model marks its reasoning, and how that is cut short."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_PATIENCE = 16  # tokens past the budget, for an opening tag or a character to be completed


class ReasoningTags(NamedTuple):
    """The tags around reasoning, which may only come at the start of a reply."""

    opening: str
    closing: str
    begun: bool = False
    """Whether the prompt has written the opening."""

    def is_open_after(self, reply: str) -> bool:
        opened = self.begun or reply.lstrip().startswith(self.opening)
        return opened and self.closing not in reply


@dataclass(frozen=True, slots=True)
class ThinkingBudget:
    """Writes the closing tag for a model that is still thinking after `budget` tokens."""

    thought: ReasoningTags
    budget: int
    closing_ids: Sequence[int]
    spell: Callable[[int], bytes]

    def forced_token(self, output: Sequence[int]) -> int | None:
        """It depends on the reply alone, so there is nothing to undo after a failed step."""
        last_start = self.budget + _PATIENCE
        if not self.budget <= len(output) < last_start + len(self.closing_ids):
            return None
        reply = b"".join(map(self.spell, output[: self.budget]))
        for start in range(self.budget, min(len(output), last_start) + 1):
            text = reply.decode(errors="replace")
            whole = start == last_start or not text.endswith("\ufffd")
            if whole and self.thought.is_open_after(text):
                return next(iter(self.closing_ids[len(output) - start :]), None)
            reply += b"".join(map(self.spell, output[start : start + 1]))
        return None
