"""Checks a caller's prompt and settings against the model. It blocks, so a worker runs it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tercet_engine.chat import Chat
from tercet_engine.errors import ContextLengthError, InvalidRequestError
from tercet_engine.sampling import Sampling, with_defaults
from tercet_engine.tokenizer import Tokenizer

Prompt: TypeAlias = str | Sequence[int] | Chat

_MAX_BIAS = 1e6  # the effect is complete long before, and a float32 cannot overflow


@dataclass(frozen=True)
class ModelText:
    """What a model can read and how it ends its replies."""

    tokenizer: Tokenizer
    vocabulary: int
    context: int
    end_tokens: frozenset[int]
    defaults: Sampling

    def encode(self, prompt: Prompt) -> tuple[int, ...]:
        """The prompt's tokens, which are in the vocabulary and leave room for a reply."""
        param = "messages" if isinstance(prompt, Chat) else "prompt"
        source = self.tokenizer.render(prompt) if isinstance(prompt, Chat) else prompt
        if len(source) == 0:
            raise InvalidRequestError(f"{param} is empty", param)
        if isinstance(source, str):
            self._check_length(len(source) // self.tokenizer.longest_token, param, "at least ")
            # A template writes its own special tokens.
            source = self.tokenizer.encode(source, add_special_tokens=not isinstance(prompt, Chat))
            if not source:
                raise InvalidRequestError(f"{param} has no tokens", param)
        self._check_length(len(source), param)
        self._check_ids(source, param)
        return tuple(source)

    def resolve(self, sampling: Sampling) -> Sampling:
        """A checked copy with the model's defaults, which the caller can no longer change."""
        self._check_ids(sampling.logit_bias, "logit_bias")
        self._check_ids(sampling.stop_token_ids, "stop_token_ids")
        return replace(
            with_defaults(sampling, self.defaults),
            logit_bias={
                token: max(-_MAX_BIAS, min(bias, _MAX_BIAS))
                for token, bias in sampling.logit_bias.items()
            },
            stop_token_ids=tuple(set(sampling.stop_token_ids)),
        )

    def _check_length(self, tokens: int, param: str, qualifier: str = "") -> None:
        if tokens >= self.context:
            # Client libraries recognise an overflow by these very phrases.
            raise ContextLengthError(
                f"The prompt is too long: it has {qualifier}{tokens} tokens, which with a reply "
                f"exceeds the context window. This model's maximum context length is "
                f"{self.context} tokens.",
                param,
            )

    def _check_ids(self, token_ids: Collection[int], param: str) -> None:
        for token in token_ids:
            if not isinstance(token, int) or not 0 <= token < self.vocabulary:
                raise InvalidRequestError(
                    f"{param} holds {token!r:.40}, but token ids run from 0 to "
                    f"{self.vocabulary - 1}",
                    param,
                )
