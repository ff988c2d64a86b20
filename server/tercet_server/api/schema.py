"""The request fields that chat and text completions share. The engine checks most ranges."""

import sys
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, field_validator, model_validator

from tercet_engine import Chat, Sampling
from tercet_server.errors import invalid, unsupported
from tercet_server.generation import Job

MAX_REPLIES = 1024
MAX_LOGPROBS = 20

# To ignore one of these would change the answer. Each has the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[str, Sequence[Any]]] = {
    "tools": ("tool calling", ()),
    "functions": ("tool calling", ()),
    "tool_choice": ("tool calling", ("none", "auto")),
    "function_call": ("tool calling", ("none", "auto")),
    "response_format": ("structured output", ({"type": "text"}, "text")),
    "structured_outputs": ("structured output", ()),
    "guided_json": ("structured output", ()),
    "guided_regex": ("structured output", ()),
    "guided_choice": ("structured output", ()),
    "guided_grammar": ("structured output", ()),
    "json_schema": ("structured output", ()),
    "grammar": ("structured output", ()),
    "modalities": ("output other than text", (["text"],)),
    "audio": ("output other than text", ()),
    "web_search_options": ("web search", ()),
    "use_beam_search": ("beam search", ()),
    "echo": ("echoing the prompt", ()),
    "prompt_logprobs": ("scoring the prompt", ()),
    "suffix": ("filling in the middle", ()),
}


def _as_list(value: Any) -> Any:
    return [item for item in value if item is not None] if isinstance(value, list) else [value]


def _without_nulls(value: Any) -> Any:
    if value == []:  # PHP and Lua cannot tell an empty list from an empty object
        return {}
    if not isinstance(value, dict):
        return value
    return {name: item for name, item in value.items() if item is not None}


def _whole_float_as_int(value: Any) -> Any:
    """JavaScript writes a large integer as 1e+21."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Object = BeforeValidator(_without_nulls)
Integer = Annotated[int, BeforeValidator(_whole_float_as_int)]


class Lenient(BaseModel):
    """A null is as if absent, and unknown fields are ignored."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        return _without_nulls(value)


class StreamOptions(Lenient):
    include_usage: bool = False


class GenerationRequest(Lenient):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    deadline_seconds: float | None = Field(None, gt=0)

    max_tokens: Integer | None = None
    max_completion_tokens: Integer | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_k: Integer | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True), Object] = {}
    seed: Integer | None = None
    n: int = 1
    best_of: int | None = None
    stop: Annotated[list[str], Field(fail_fast=True), BeforeValidator(_as_list)] = []
    stop_token_ids: Annotated[list[int], Field(fail_fast=True), BeforeValidator(_as_list)] = []
    ignore_eos: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_we_lack(cls, value: dict[str, Any]) -> dict[str, Any]:
        for name, (feature, harmless) in _UNSUPPORTED.items():
            if (asked := _without_nulls(value.get(name))) and asked not in harmless:
                raise unsupported(feature, name)
        return value

    @field_validator("max_tokens", "max_completion_tokens")
    @classmethod
    def _resolve_no_limit(cls, value: int) -> int:
        if value < 1 and value != -1:
            raise ValueError("Input should be at least 1, or -1 for all the room that is left")
        return sys.maxsize if value == -1 else value

    @abstractmethod
    def job(self) -> Job: ...

    def _job(self, prompts: Sequence[str | Sequence[int] | Chat], logprobs: int | None) -> Job:
        sampling = Sampling(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            min_tokens=self.min_tokens,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            seed=self.seed,
            n=self.n,
            logprobs=logprobs,
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
        )
        if (self.best_of or 0) > self.n:
            raise unsupported("choosing among replies", "best_of")
        if len(prompts) * self.n > MAX_REPLIES:
            raise invalid(f"the prompts times n may be at most {MAX_REPLIES}", "prompt")
        return Job(
            model=self.model,
            prompts=prompts,
            sampling=sampling,
            deadline_seconds=self.deadline_seconds,
        )
