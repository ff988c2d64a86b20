"""The tokens that a checkpoint bans or biases, as transformers' logits processors would."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

BANNED = -2e30
"""A bias that no other outweighs. It is finite, as a grammar may allow no other token."""


@dataclass(frozen=True, kw_only=True, slots=True)
class TokenRules:
    biases: Mapping[int, float] = field(default_factory=dict)
    sequence_biases: Mapping[tuple[int, ...], float] = field(default_factory=dict)
    """Each is for the last token of its sequence, where the others have just come."""
    begin_suppress_tokens: Sequence[int] = ()
    no_repeat_ngram_size: int = 0

    def within(self, vocabulary: int) -> Self:
        """Without the tokens that the model cannot sample."""
        return replace(
            self,
            biases={token: bias for token, bias in self.biases.items() if token < vocabulary},
            sequence_biases={s: b for s, b in self.sequence_biases.items() if s[-1] < vocabulary},
            begin_suppress_tokens=[t for t in self.begin_suppress_tokens if t < vocabulary],
        )

    @property
    def read_history(self) -> bool:
        return bool(self.sequence_biases or self.no_repeat_ngram_size)

    def added_to(
        self, logit_bias: Mapping[int, float], history: Sequence[int], *, is_first: bool
    ) -> dict[int, float]:
        """The biases for the token after `history`, which is the prompt and the reply so far."""
        biases, added = dict(self.biases), [*logit_bias.items()]
        for sequence, bias in self.sequence_biases.items():
            if tuple(history[1 - len(sequence) :]) == sequence[:-1]:
                added.append((sequence[-1], bias))
        for token, bias in added:
            biases[token] = max(biases.get(token, 0.0) + bias, BANNED)
        if is_first:
            biases |= dict.fromkeys(self.begin_suppress_tokens, BANNED)
        if self.no_repeat_ngram_size:
            biases |= dict.fromkeys(_repeating(history, self.no_repeat_ngram_size - 1), BANNED)
        return biases


def _repeating(history: Sequence[int], length: int) -> Iterator[int]:
    """The tokens that followed the last `length` tokens, wherever those came before."""
    if not length:
        yield from history
        return
    last, end = history[-length:], length - 1
    with suppress(ValueError):  # `index` is much quicker than a loop, and raises at the end
        while True:
            end = history.index(last[-1], end, len(history) - 1) + 1
            if history[end - length : end] == last:
                yield history[end]
