"""The sampling parameters, and the range of each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tercet_engine.types.constraints import Constraint, OneOf
from tercet_engine.types.errors import InvalidRequestError

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_BIASES = 4096
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
BANNED = -2e30
"""A bias that no other outweighs. It is finite, as a grammar may allow no other token."""

_RANGES: Mapping[str, tuple[type, float, float]] = {
    "max_tokens": (int, 0, math.inf),
    "max_thinking_tokens": (int, -1, math.inf),
    "min_tokens": (int, 0, math.inf),
    "temperature": (float, 0, math.inf),
    "top_k": (int, -1, math.inf),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, 0.001, 1000),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "repeat_last_n": (int, -1, math.inf),
    "seed": (int, -math.inf, math.inf),
    "n": (int, 1, MAX_CHOICES),
    "logprobs": (int, 0, MAX_LOGPROBS),
}
_MIN_TEMPERATURE = 1e-5  # below it, a float32 would overflow, and sampling is already greedy


@dataclass(frozen=True, kw_only=True, slots=True)
class Sampling:
    """How to choose a reply's tokens, and when to end it.

    `temperature`, `top_k`, `top_p`, `min_p`, the penalties and `min_tokens` default to the
    engine's `defaults`, then to the model's `generation_config.json`, or else to having no effect.

    Raises:
        InvalidRequestError: if a setting is out of range.
    """

    max_tokens: int | None = None
    """None means the engine's `default_max_tokens`, or the model's own limit if that is lower. It
    also ends a reply that is stuck in a loop.

    A reply also ends at a full context.
    """
    min_tokens: int | None = None
    """End tokens and stop strings take effect only after this many tokens."""
    temperature: float | None = None
    """0 always picks the likeliest token."""
    top_k: int | None = None
    """0 and -1 keep every token."""
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    """Scales down the logits of tokens in the prompt or the reply."""
    presence_penalty: float | None = None
    """Taken off the logit of each token in the reply."""
    frequency_penalty: float | None = None
    """Taken off the logit of a token each time that it is in the reply."""
    repeat_last_n: int | None = None
    """The three penalties count only this many of the last tokens. -1 is all of them."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    n: int = 1
    """How many replies to sample. They share the prompt's work."""
    logprobs: int | None = None
    """Report each token's logprob, and this many top logprobs at its position."""
    stop: str | Sequence[str] = ()
    """The reply ends before the first of these texts, or of the model's `stop_strings`."""
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    """Keep the stop string, or the token that ends the reply, in its text."""
    skip_special_tokens: bool = True
    """False leaves special tokens in the text, except a chat's markup for reasoning and calls."""
    include_reasoning: bool = True
    """False leaves the reasoning out of the pieces. The model reasons all the same."""
    add_special_tokens: bool | None = None
    """Begin with the tokenizer's BOS token. By default a text does; a chat's template decides."""
    ignore_eos: bool = False
    """Continue past the model's own end tokens."""
    constraint: Constraint | None = None
    """Structured output. The finish reason is `stop` only if the answer is complete and valid."""
    max_thinking_tokens: int | None = None
    """A model that is still reasoning after this many tokens is made to answer. -1 is no limit."""
    echo: bool = False
    """Begin each reply with the prompt's text and, with `logprobs`, those of the prompt's tokens.

    `max_tokens` may then be 0.
    """
    resume_token_ids: Sequence[int] = ()
    """The first tokens of this same request's reply. The stream holds only what follows them.

    It needs the first stream's `seed`, unless sampling is greedy. `max_tokens` counts these tokens
    too.
    """
    resumable: bool = False
    """If the reply is cut, its held-back text goes to `Piece.held_back`, as resuming sends it."""

    def __post_init__(self) -> None:
        if not self.echo and self.max_tokens is not None:
            _check_number("max_tokens", self.max_tokens, int, 1, math.inf)
        if isinstance(self.constraint, OneOf) and not self.constraint.texts:
            raise InvalidRequestError("a choice needs at least one text", "constraint")
        for name, (kind, low, high) in _RANGES.items():
            if (value := getattr(self, name)) is not None:
                _check_number(name, value, kind, low, high)
        # Each of these is scanned for every token, which slows the whole batch.
        for name, entries, limit in [
            ("logit_bias", self.logit_bias, MAX_BIASES),
            ("stop", self.stop_strings, MAX_STOPS),
            ("stop_token_ids", self.stop_token_ids, MAX_STOPS),
        ]:
            if len(entries) > limit:
                raise InvalidRequestError(f"{name} may hold at most {limit} entries", name)
        for bias in self.logit_bias.values():
            _check_number("logit_bias", bias, float, -math.inf, math.inf)
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise InvalidRequestError(
                f"min_tokens is {self.min_tokens}, more than max_tokens ({self.max_tokens})",
                "min_tokens",
            )
        if len(self.resume_token_ids) and self.n > 1:
            raise InvalidRequestError("resume_token_ids needs n to be 1", "resume_token_ids")
        if any(len(stop) > MAX_STOP_LENGTH for stop in self.stop_strings):
            raise InvalidRequestError(
                f"a stop string may have at most {MAX_STOP_LENGTH} characters", "stop"
            )

    @property
    def is_greedy(self) -> bool:
        is_cold = self.temperature is not None and self.temperature < _MIN_TEMPERATURE
        return is_cold or self.top_k == 1 or self.top_p == 0

    @property
    def is_penalized(self) -> bool:
        subtracts = bool(self.presence_penalty or self.frequency_penalty)
        return (subtracts or self.repetition_penalty not in (None, 1)) and self.repeat_last_n != 0

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None

    @property
    def stop_strings(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return [stop for stop in stops if stop]


def _check_number(name: str, value: object, kind: type, low: float, high: float) -> None:
    if not isinstance(value, int | float) or (kind is int and not isinstance(value, int)):
        wanted = "an integer" if kind is int else "a number"
    elif value != value:
        wanted = "a number"
    elif not low <= value <= high:
        wanted = f"at least {low}" if high == math.inf else f"from {low} to {high}"
    else:
        return
    raise InvalidRequestError(f"{name} must be {wanted}, not {value!r:.40}", name)


@dataclass(frozen=True, kw_only=True, slots=True)
class TokenRules:
    """The tokens that a checkpoint bans or biases, as transformers' logits processors would."""

    biases: Mapping[int, float] = field(default_factory=dict)
    sequence_biases: Mapping[tuple[int, ...], float] = field(default_factory=dict)
    """Each is for the last token of its sequence, where the others have just come."""
    begin_suppress_tokens: Sequence[int] = ()
    no_repeat_ngram_size: int = 0

    @property
    def needs_history(self) -> bool:
        return bool(self.sequence_biases or self.no_repeat_ngram_size)
