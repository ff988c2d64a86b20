"""The request fields that every generating API shares. The engine checks most ranges."""

import sys
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field

from tercet_engine import Chat, Sampling
from tercet_server.api.common.constraints import ConstraintFields
from tercet_server.api.common.fields import DropNulls, Integer, NullsAsAbsent, OneOrMany, Refusals
from tercet_server.http.errors import invalid, unsupported
from tercet_server.requests.generation import GenerationInput

MAX_REPLIES = 1024
MAX_LOGPROBS = 20


class StreamOptions(NullsAsAbsent):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ModelRequest(NullsAsAbsent):
    model: str | None = None
    deadline_seconds: float | None = Field(None, gt=0)


class GenerationRequest(ModelRequest, ConstraintFields):
    refused: ClassVar[Refusals] = {
        "functions": ("the older form of tool calling", ()),
        "function_call": ("the older form of tool calling", ("none", "auto")),
        "guided_grammar": ("a grammar of your own", ()),
        "grammar": ("a grammar of your own", ()),
        "ebnf": ("a grammar of your own", ()),
        "modalities": ("output other than text", (["text"],)),
        "audio": ("output other than text", ()),
        "web_search_options": ("web search", ()),
        "moderation": ("moderation", ()),
        "use_beam_search": ("beam search", ()),
        "bad_words": ("banning words", ()),
        "allowed_token_ids": ("a list of allowed tokens", ()),
        "truncate_prompt_tokens": ("cutting the prompt", ()),
        "suffix": ("filling in the middle", ()),
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    max_tokens: Integer | None = None
    max_completion_tokens: Integer | None = None
    thinking_token_budget: Integer | None = Field(None, ge=-1)
    min_tokens: int = 0
    temperature: float | None = None
    top_k: Integer | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True), DropNulls] = {}
    seed: Integer | None = None
    n: int = 1
    best_of: int | None = None
    prompt_logprobs: int | None = None
    stop: Annotated[list[str], Field(fail_fast=True), OneOrMany] = []
    stop_token_ids: Annotated[list[int], Field(fail_fast=True), OneOrMany] = []
    ignore_eos: bool = False

    @abstractmethod
    def job(self) -> GenerationInput: ...

    def _job(self, prompts: Sequence[str | Sequence[int] | Chat], **own: Any) -> GenerationInput:
        """`own` has the settings of `Sampling` that this API spells its own way."""
        constraint_param, constraint = self.constraint()
        budget = self.thinking_token_budget
        settings: dict[str, Any] = {
            "max_tokens": self._cap(least=0 if own.get("echo") else 1),
            "max_thinking_tokens": None if budget == -1 else budget,
            "constraint": constraint,
            "min_tokens": self.min_tokens,
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "logit_bias": self.logit_bias,
            "seed": self.seed,
            "n": self.n,
            "stop": self.stop,
            "stop_token_ids": self.stop_token_ids,
            "ignore_eos": self.ignore_eos,
        }
        sampling = Sampling(**settings | {k: v for k, v in own.items() if v is not None})
        if (self.best_of or 0) > self.n:
            raise unsupported("choosing among replies", "best_of")
        if self.prompt_logprobs is not None:
            raise unsupported("scoring the prompt other than by echo", "prompt_logprobs")
        if len(prompts) * self.n > MAX_REPLIES:
            raise invalid(f"the prompts times n may be at most {MAX_REPLIES}", "prompt")
        return GenerationInput(
            model=self.model,
            prompts=prompts,
            sampling=sampling,
            deadline_seconds=self.deadline_seconds,
            params={"constraint": constraint_param, "max_thinking_tokens": "thinking_token_budget"},
        )

    def _cap(self, least: int) -> int | None:
        for name in "max_output_tokens", "max_completion_tokens", "max_tokens":
            if (cap := getattr(self, name, None)) == -1:
                return sys.maxsize
            if cap is not None and cap < least:
                problem = "Input should be at least 1, or -1 for all the room that is left"
                raise invalid(f"{name}: {problem}", name)
            if cap is not None:
                return int(cap)
        return None
