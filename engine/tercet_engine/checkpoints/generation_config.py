"""Reads a checkpoint's `generation_config.json`: what changes a reply is applied, or refused."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from tercet_engine.types.errors import InvalidRequestError
from tercet_engine.types.options import RequestDefaults, first_problem
from tercet_engine.types.sampling import BANNED, Sampling, TokenRules

_SAMPLERS = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "repeat_last_n"),
)
# Each with its feature, and the values that turn it off. A setting that only tunes one of these,
# as `length_penalty` does beam search, has no effect of its own.
_UNSUPPORTED: Mapping[str, tuple[str, tuple[Any, ...]]] = {
    "num_beams": ("beam search", (0, 1)),
    "constraints": ("beam search", ([],)),
    "force_words_ids": ("beam search", ([],)),
    "penalty_alpha": ("contrastive search", (0,)),
    "dola_layers": ("DoLa decoding", ()),
    "guidance_scale": ("classifier-free guidance", (1,)),
    "typical_p": ("typical sampling", (1,)),
    "top_h": ("top-H sampling", (1,)),
    "epsilon_cutoff": ("epsilon sampling", (0,)),
    "eta_cutoff": ("eta sampling", (0,)),
    "encoder_repetition_penalty": ("a penalty for the prompt alone", (1,)),
    "encoder_no_repeat_ngram_size": ("a ban on the prompt's n-grams", (0,)),
    "exponential_decay_length_penalty": ("a length penalty", ()),
    "min_length": ("a minimum that counts the prompt", (0, 1)),
    "max_time": ("a model's own time limit", ()),
    "forced_bos_token_id": ("forcing a token", ()),
    "forced_eos_token_id": ("forcing a token", ([],)),
    "forced_decoder_ids": ("forcing a token", ([],)),
    "num_return_sequences": ("a default of several replies", (1,)),
    "token_healing": ("token healing", (False,)),
    "watermarking_config": ("watermarking", ()),
}
_ONLY_WHEN_SAMPLING = "typical_p", "top_h", "epsilon_cutoff", "eta_cutoff"
_UNSET_MAX_LENGTH = 20  # transformers' own default, which old versions wrote into every file

_TokenIds = Annotated[list[NonNegativeInt], Field(min_length=1)]


class _Settings(BaseModel):
    """Those that `Sampling` does not check under the same name."""

    max_new_tokens: PositiveInt | None = None
    max_length: NonNegativeInt | None = None
    min_new_tokens: NonNegativeInt = 0
    stop_strings: list[str] | str = []
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    bad_words_ids: list[_TokenIds] = []
    sequence_bias: list[tuple[_TokenIds, Annotated[float, Field(le=1e6)]]] = []
    no_repeat_ngram_size: NonNegativeInt = 0
    default_seed: int | None = None
    """Only Ollama's models have one."""

    def token_rules(self, end_tokens: list[Any]) -> TokenRules | None:
        biases = {tuple(sequence): max(bias, BANNED) for sequence, bias in self.sequence_bias}
        # As in transformers, a bad word cannot keep a reply from ending.
        bad_words = [word for word in self.bad_words_ids if word[1:] or word[0] not in end_tokens]
        banned = [*map(tuple, bad_words), *((t,) for t in self.suppress_tokens if t >= 0)]
        biases |= dict.fromkeys(banned, BANNED)
        rules = TokenRules(
            biases={tokens[0]: bias for tokens, bias in biases.items() if len(tokens) == 1},
            sequence_biases={tokens: bias for tokens, bias in biases.items() if len(tokens) > 1},
            begin_suppress_tokens=tuple(t for t in self.begin_suppress_tokens if t >= 0),
            no_repeat_ngram_size=self.no_repeat_ngram_size,
        )
        return None if rules == TokenRules() else rules


@dataclass(frozen=True, kw_only=True)
class ModelDefaults:
    sampling: Sampling = field(default_factory=Sampling)
    max_new_tokens: int | None = None
    max_length: int | None = None
    token_rules: TokenRules | None = None
    """These hold for every reply."""
    stop: Sequence[str] = ()
    """Unlike those of `sampling`, these are only for a request that has none."""

    def overridden_by(self, given: RequestDefaults) -> Self:
        samplers = given.model_dump(include={*_SAMPLERS, "seed"}, exclude_none=True)
        sampling = replace(
            self.sampling, **samplers, max_thinking_tokens=given.thinking_token_budget
        )
        limit = given.max_tokens or self.max_new_tokens
        return replace(self, sampling=sampling, max_new_tokens=limit, stop=given.stop)

    @property
    def samplers(self) -> dict[str, float]:
        """Those that are set."""
        return {name: v for name in _SAMPLERS if (v := getattr(self.sampling, name)) is not None}

    def fill(self, sampling: Sampling) -> Sampling:
        """A request's settings, with the model's for those that it leaves unset."""
        own = self.sampling
        unset = {
            name: getattr(own, name)
            for name in (*_SAMPLERS, "seed", "max_thinking_tokens")
            if getattr(sampling, name) is None
        }
        if sampling.min_tokens is None and own.min_tokens:
            most = own.min_tokens if sampling.max_tokens is None else sampling.max_tokens
            unset["min_tokens"] = min(own.min_tokens, most)
        stops = dict.fromkeys([*(sampling.stop_strings or self.stop), *own.stop_strings])
        return replace(sampling, **unset, stop=tuple(stops))

    def max_tokens(self, prompt_tokens: int) -> int | None:
        """For a request that sets none. A prompt past `max_length` shows that it does not apply."""
        room = (self.max_length or 0) - prompt_tokens
        return self.max_new_tokens or (room if room > 0 else None)


def model_defaults(generation_config: Mapping[str, Any]) -> ModelDefaults:
    """Raises an `InvalidRequestError` that names a setting which is wrong, or not supported."""
    given = {name: value for name, value in generation_config.items() if value is not None}
    is_greedy = given.get("do_sample") is False
    for name, (feature, neutral) in _UNSUPPORTED.items():
        is_used = name in given and not (is_greedy and name in _ONLY_WHEN_SAMPLING)
        if is_used and given[name] not in neutral:
            problem = f"{name} is {given[name]!r:.40}, but {feature} is not supported"
            raise InvalidRequestError(f"{problem}; remove it from a copy of the model", name)
    try:
        settings = _Settings.model_validate(given)
    except ValidationError as error:
        name, problem = first_problem(error)
        raise InvalidRequestError(f"{name} {problem}", name) from None
    samplers: dict[str, Any] = {name: given.get(name) for name in _SAMPLERS}
    if is_greedy:
        samplers["temperature"] = 0
    ends = given.get("eos_token_id")
    return ModelDefaults(
        sampling=Sampling(
            **samplers,
            seed=settings.default_seed,
            min_tokens=settings.min_new_tokens,
            stop=settings.stop_strings,
        ),
        max_new_tokens=settings.max_new_tokens,
        max_length=None if settings.max_length == _UNSET_MAX_LENGTH else settings.max_length,
        token_rules=settings.token_rules(ends if isinstance(ends, list) else [ends]),
    )
