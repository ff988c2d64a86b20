"""Corrects a drafter's prior chances by how its drafts have fared in one reply."""

import math
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from tercet_engine.types.plan import Decode

MIN_CHANCE = 0.1
"""A draft that is less likely is not worth a look."""

_PRIOR_MISSES = 1.0  # how many observed misses the prior weighs as much as
_MEMORY = 0.99  # for each token
_USUAL_CHANCE = 0.8  # of a model's draft
_ROW_SHARE = 0.7  # of a draft's cost; the rest is its making
_TOLERATED_MISSES = 4  # in a row; after them, a model pauses for ever longer
_MAX_PAUSE = 256


class Calibration:
    """It scales the chance of a miss by the ratio of the recent misses to those expected."""

    def __init__(self) -> None:
        self._misses = self._expected = 0.0

    def chance(self, prior: float) -> float:
        ratio = (self._misses + _PRIOR_MISSES) / (self._expected + _PRIOR_MISSES)
        return max(1 - (1 - prior) * ratio, 0)

    def record(self, prior: float, *, hit: bool) -> None:
        self._misses += not hit
        self._expected += 1 - prior

    def age(self, tokens: int) -> None:
        """A reply changes as it goes on, so a drafter that failed is in time tried again."""
        kept = _MEMORY**tokens
        self._misses *= kept
        self._expected *= kept


class ModelDrafts:
    """The drafts that a model makes for one reply, a *round* before each step, and their fate."""

    def __init__(self) -> None:
        self.token_ids: list[int] = []
        """Of the last round."""
        self._priors: list[float] = []  # of those that are not yet judged
        self._chances: list[float] = []
        self._min_chance = 0.0
        self._length = 0  # of the output, when it was last followed
        self._misses = self._paused_until = 0
        self._on_average, self._by_confidence = Calibration(), Calibration()

    def follow(self, output: Sequence[int]) -> None:
        if not (new := output[self._length :]):
            return
        for calibration in self._on_average, self._by_confidence:
            calibration.age(len(new))
        for token_id, draft, prior in zip(new, self.token_ids, self._priors, strict=False):
            self._on_average.record(_USUAL_CHANCE, hit=token_id == draft)
            self._by_confidence.record(prior, hit=token_id == draft)
            self._misses = 0 if token_id == draft else self._misses + 1
            if (excess := self._misses - _TOLERATED_MISSES) > 0:
                self._paused_until = len(output) + min(2**excess, _MAX_PAUSE)
            if self._misses:
                break
        self._length, self._priors = len(output), []

    def expected_chances(self, count: int) -> list[float]:
        each = self._on_average.chance(_USUAL_CHANCE) if self._length >= self._paused_until else 0
        chances = [*accumulate([each] * count, mul)]
        return chances[:1] + [chance for chance in chances[1:] if chance >= MIN_CHANCE]

    def begin_round(self, decode: Decode) -> None:
        self.token_ids, self._priors, self._chances = [], [], []
        self._min_chance = decode.min_chance

    def add(self, token_id: int, logprob: float) -> bool:
        """Returns whether one more is worth making."""
        prior = 0.2 + 0.78 * math.exp(logprob)  # fitted to SmolLM2-135M's drafts for the 1.7B
        chance = self._by_confidence.chance(prior) * (self._chances[-1] if self._chances else 1)
        self.token_ids.append(token_id)
        self._priors.append(prior)
        self._chances.append(chance)
        return chance * self._on_average.chance(_USUAL_CHANCE) > self._min_chance

    def worth_verifying(self) -> list[int]:
        """Their making is paid for, so each has only to repay its row. The first always stays."""
        count = sum(chance > _ROW_SHARE * self._min_chance for chance in self._chances)
        return self.token_ids[: max(count, 1)]
