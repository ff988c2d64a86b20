"""The request fields that every generating API shares: sampling and structured output."""

import json
import re
import sys
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import AliasPath, Field, ModelWrapValidatorHandler, PrivateAttr, model_validator

from tercet_engine import Constraint, JsonSchema, OneOf, Prompt, Regex, Sampling
from tercet_server.api.common.fields import (
    AlsoAccepts,
    AnyCase,
    DropNulls,
    Integer,
    Many,
    NullsAsAbsent,
    OneOrMany,
    UnknownField,
    aliased,
    known_fields,
    unwrapped,
    validated,
)
from tercet_server.api.common.foreign import LIMITS, check_count, check_nested, translate
from tercet_server.http.errors import invalid, unsupported
from tercet_server.requests.scope import CommonFields, GenerationInput

MAX_REPLIES = 1024
_ENVELOPE = "type", "id", "stream_id"  # of a WebSocket's message
_MAX_IGNORED = 64
_INDEX = re.compile(r"\[\d+\]")
_ANY_OBJECT = JsonSchema({"type": "object"})


def _parsed(value: Any) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


Schema = Annotated[dict[str, Any], AlsoAccepts(_parsed)]


class _Format(NullsAsAbsent):
    refused = dict.fromkeys(("value", "properties"), ("a schema outside the field schema", ()))

    type: Annotated[str, AnyCase] = "text"
    name: str | None = None
    strict: bool | None = None
    given_schema: Schema | None = Field(default=None, alias="schema")

    def constraint(self, param: str) -> Constraint | None:
        if self.type not in ("text", "json_object", "json_schema"):
            raise unsupported(f"the format {self.type!r:.40}", param)
        if self.type == "text" and "type" in self.model_fields_set:
            return None
        if self.given_schema is not None:
            return JsonSchema(self.given_schema, strict=self.strict is not False)
        if self.type == "json_schema":
            raise invalid(f"{param}: the type json_schema needs a schema", param)
        return _ANY_OBJECT if self.type == "json_object" else None


Format = Annotated[_Format, unwrapped("json_schema")]


class _StructuredOutputs(NullsAsAbsent):
    refused = dict.fromkeys(("grammar", "structural_tag"), ("a grammar of your own", ()))

    given_schema: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Many[str] | None = None


class StreamOptions(NullsAsAbsent):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ModelRequest(NullsAsAbsent):
    model: str | None = None
    deadline_seconds: float | None = Field(None, gt=0)
    user: Any = aliased("user", "safety_identifier", AliasPath("metadata", "user_id"), default="")
    priority: Integer = 0
    cache_salt: str = Field("", max_length=1024)

    _ignored: Sequence[str] = PrivateAttr(())

    @property
    def common(self) -> CommonFields:
        whose = str(self.user), self.priority, self.cache_salt
        return CommonFields(self.model, self.deadline_seconds, *whose, self._ignored)

    @model_validator(mode="wrap")
    @classmethod
    def _note_ignored(cls, body: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        request = validate(body)
        paths: dict[str, None] = {}  # a field that every message has counts once
        for field in request.unknown_fields():
            paths[_INDEX.sub("[]", field.param)] = None
            check_count(paths)
        request._ignored = [path for path in paths if path not in _ENVELOPE][:_MAX_IGNORED]
        return request


class GenerationRequest(ModelRequest):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    max_tokens: Integer | None = None
    max_completion_tokens: Integer | None = None
    thinking_token_budget: Integer | None = Field(None, ge=-1)
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: Integer | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_last_n: Integer | None = None
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True), DropNulls] = {}
    seed: Integer | None = None
    n: int = 1
    best_of: int | None = None
    prompt_logprobs: int | None = None
    stop: Annotated[Many[str], OneOrMany] = []
    stop_token_ids: Annotated[Many[int], OneOrMany] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    # As with vLLM's fast tokenizers, neither value puts a space between them.
    spaces_between_special_tokens: bool = True
    include_reasoning: bool = True
    add_special_tokens: bool | None = None
    resume_token_ids: Many[int] = []

    # Structured output, as OpenAI, vLLM and SGLang spell it.
    response_format: Format = _Format()
    structured_outputs: _StructuredOutputs = _StructuredOutputs()
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None
    json_schema: Schema | None = None
    regex: str | None = None

    @model_validator(mode="wrap")  # "before" would run after the bases have checked the names
    @classmethod
    def _translate(cls, body: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        return validate(translate(body, known_fields(cls)) if isinstance(body, dict) else body)

    def unknown_fields(self, within: str = "") -> Iterator[UnknownField]:
        """Raises at a nested one that would change the reply on another server."""
        for field in super().unknown_fields(within):
            if field.within:
                check_nested(field, known_fields(type(self)))
            yield field

    @classmethod
    def parse(cls, body: dict[str, Any]) -> tuple[Self, GenerationInput]:
        request = validated(cls, body)
        return request, request.to_input()

    @abstractmethod
    def to_input(self) -> GenerationInput: ...

    def _to_input(self, prompts: Sequence[Prompt], **own: Any) -> GenerationInput:
        """`own` has the fields of `Sampling` that this API names or computes in its own way."""
        constraint_param, constraint = self.constraint()
        settings: dict[str, Any] = {
            **{name: getattr(self, name) for name in _SAME_AS_IN_SAMPLING},
            "max_tokens": self._max_tokens(least=0 if own.get("echo") else 1),
            "max_thinking_tokens": self.thinking_token_budget,
            "constraint": constraint,
            "resumable": self.return_token_ids,
        }
        sampling = Sampling(**settings | {k: v for k, v in own.items() if v is not None})
        if (self.best_of or 0) > self.n:
            raise unsupported("choosing among replies", "best_of")
        if self.prompt_logprobs is not None:
            raise unsupported("scoring the prompt other than by echo", "prompt_logprobs")
        if len(prompts) * self.n > MAX_REPLIES:
            raise invalid(f"the prompts times n may be at most {MAX_REPLIES}", "prompt")
        return GenerationInput(
            common=self.common,
            prompts=prompts,
            sampling=sampling,
            params={"constraint": constraint_param, "max_thinking_tokens": "thinking_token_budget"},
        )

    def formats(self) -> dict[str, _Format | None]:
        return {"response_format": self.response_format}

    def constraint(self) -> tuple[str, Constraint | None]:
        """The field that asks for structured output, and its constraint, if there is one."""
        outputs = self.structured_outputs
        asked = {param: each.constraint(param) for param, each in self.formats().items() if each}
        asked["structured_outputs.json_object"] = _ANY_OBJECT if outputs.json_object else None
        fields: list[tuple[str, Any, Any]] = [
            ("structured_outputs.json", JsonSchema, outputs.given_schema),
            ("structured_outputs.regex", Regex, outputs.regex),
            ("structured_outputs.choice", OneOf, outputs.choice),
            ("guided_json", JsonSchema, self.guided_json),
            ("guided_regex", Regex, self.guided_regex),
            ("guided_choice", OneOf, self.guided_choice),
            ("json_schema", JsonSchema, self.json_schema),
            ("regex", Regex, self.regex),
        ]
        asked |= {param: kind(value) for param, kind, value in fields if value not in (None, "")}
        given = [param for param, constraint in asked.items() if constraint]
        if len(given) > 1:
            raise invalid(f"{given[0]} and {given[1]} cannot be used together", given[1])
        param = next(iter(given), "response_format")
        if asked[param] == OneOf([]):
            raise invalid(f"{param}: Input should have at least 1 item", param)
        return param, asked[param]

    def _max_tokens(self, least: int) -> int | None:
        for name in LIMITS:
            if (cap := getattr(self, name, None)) == -1:
                return sys.maxsize
            if cap is not None and cap < least:
                problem = "Input should be at least 1, or -1 for all the room that is left"
                raise invalid(f"{name}: {problem}", name)
            if cap is not None:
                return int(cap)
        return None


_SAME_AS_IN_SAMPLING = GenerationRequest.model_fields.keys() & Sampling.__dataclass_fields__
