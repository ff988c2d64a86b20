"""The engine's options, which are both the arguments of `open_engine` and the server's flags."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tercet_engine.types.sampling import Sampling

Quantization = Literal["int8", "int4"]
KVCacheDtype = Literal["auto", "int8", "fp8"]
Speculate = Literal["auto", "ngram", "mtp", "off"]
SpecialTokens = Literal["auto", "parse", "text"]
"""What becomes of a special token's text in a chat.

With "text" it stays text, and with "parse" it is that token. "auto" is like "text", but system and
assistant messages may use tags that open and end no turn, such as `<think>`.
"""


def normalize_keyword(value: object) -> object:
    """For a field that takes one of a few words, which people also type as " Auto"."""
    return value.strip().lower() if isinstance(value, str) else value


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


_PathOrId = Annotated[str | None, BeforeValidator(_path_as_text)]


class StrictNumbers(BaseModel):
    """Refuses a boolean for a number, which pydantic would read as 0 or 1.

    Its own strict mode would also refuse the strings that flags and variables give.
    """

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans(cls, value: object, info: ValidationInfo) -> object:
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and {int, float} & {kind, *get_args(kind)}:
            raise ValueError("Input should be a number, not a boolean")
        return value


class RequestDefaults(StrictNumbers):
    """For a request that leaves them unset, under the names that it would have."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_last_n: int | None = None
    seed: int | None = None
    max_tokens: int | None = None
    stop: Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = []
    enable_thinking: bool | None = None
    reasoning_effort: Annotated[str | None, BeforeValidator(normalize_keyword)] = None
    thinking_token_budget: int | None = Field(default=None, ge=-1)
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        Sampling(**self.model_dump(include={*Sampling.__dataclass_fields__}))
        return self

    @property
    def template_kwargs(self) -> dict[str, Any]:
        effort, thinks = self.reasoning_effort, self.enable_thinking
        thinks = effort != "none" if effort and thinks is None else thinks
        hints = {"enable_thinking": thinks, "reasoning_effort": effort if thinks else None}
        return {name: v for name, v in hints.items() if v is not None} | self.chat_template_kwargs


def _from_json(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


class CommonOptions(StrictNumbers):
    """Those that have the same form as arguments and as flags."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    revision: str | None = Field(default=None, min_length=1)
    """The first model's branch, tag or commit on the Hub."""
    mmproj: _PathOrId = Field(default=None, min_length=1)
    """The first model's vision projector in GGUF, or `none`. By default, the one beside it."""
    allow_pickle: bool = False
    """Read `.bin` weights, if there are no others. No code in them is run."""
    random_weights: bool = False
    """Build the model from its config.json alone, for benchmarks."""
    backend: str = "auto"
    """`cpu`, `triton`, `reference`, or a variant such as `cpu-avx2`."""
    device: str = "auto"
    """`cpu`, `cuda` or `cuda:N`."""
    dtype: str = "auto"
    """`bfloat16`, `float16` or `float32`."""
    kv_cache_dtype: Annotated[KVCacheDtype, BeforeValidator(normalize_keyword)] = "auto"
    """`int8` on `cpu`, or `fp8` on `triton`, halves the KV cache, with some loss of quality."""
    exact: bool = False
    """On `triton`, make a reply independent of whatever else is running, as it is on `cpu`."""
    speculate: Annotated[Speculate, BeforeValidator(normalize_keyword)] = "auto"
    """Speculative decoding. `auto` uses every source of drafts that pays, where drafts cannot
    change a reply. `ngram` uses only text and grammars, and `mtp` always the checkpoint's head."""
    draft_model: _PathOrId = Field(default=None, min_length=1)
    """Speculative decoding with a smaller model of the same vocabulary, for the first model."""
    chat_format: Annotated[str, BeforeValidator(normalize_keyword)] = "auto"
    """The first model's format of tool calls, such as `hermes`, in place of the detected one."""
    special_tokens: Annotated[SpecialTokens, BeforeValidator(normalize_keyword)] = "auto"
    """`parse` lets a message's text become any special token, and `text` lets it become none."""
    defaults: Annotated[RequestDefaults, BeforeValidator(_from_json)] = RequestDefaults()
    """Sampling, thinking and `chat_template_kwargs`, for requests that do not set them."""
    truncate_inputs: bool = False
    """Have an embedder cut long inputs to its limit, unless the request says otherwise."""
    threads: int | None = Field(default=None, gt=0, le=1024)
    """Threads for the kernels, in each worker. By default, one for each physical core."""
    overlap: bool | None = None
    """Launch each step before the previous one is collected. By default, only on `triton`."""

    max_context: int | None = Field(default=None, gt=0)
    """The most tokens in a prompt and its reply together."""
    kv_cache_tokens: int | None = Field(default=None, gt=0)
    """The KV cache's size. By default, a share of the memory that the models leave."""
    step_tokens: int | None = Field(default=None, gt=0)
    """A step's token budget. By default 256, or 2,048 on a GPU; less for a slow fallback."""
    max_running: int | None = Field(default=None, gt=0)
    """Replies generated at once. By default 64, or 256 on a GPU."""
    max_waiting: int = Field(default=2048, ge=0)
    """Replies that may queue before a 429."""
    default_max_tokens: int = Field(default=8192, gt=0)
    """`max_tokens` for a request that sets none."""
    max_audio_seconds: float = Field(default=14400, gt=0, allow_inf_nan=False)
    """The longest recording that a speech model takes."""
    step_timeout: float = Field(default=120, gt=0)
    """Seconds after which a step counts as hung."""

    cache_dir: Path | None = None
    """Where packed weights and prefixes are kept. By default, `~/.cache/tercet`."""
    cache_bytes: int = Field(default=32 * 2**30, ge=0)
    """The room there for packed weights, which make the next start quick. 0 keeps none."""
    kv_disk_bytes: int = Field(default=0, ge=0)
    """The room there for prompts' KV blocks, which then outlive a restart. They reveal prompts."""

    tp: int = Field(default=1, gt=0, le=1024)
    """Tensor parallelism: how many workers."""
    isolate: bool = False
    """Run even one device in a worker, which is replaced if it fails."""
    replicas: int | None = Field(default=None, gt=0, le=1024)
    """Data parallelism: how many engines, each in its own process, serve the model as one."""
    ray: str | None = None
    """The address of a Ray cluster to place the workers or replicas on."""

    @property
    def cache_path(self) -> Path:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tercet")
        chosen = self.cache_dir or os.environ.get("TERCET_CACHE_DIR") or usual
        return Path(os.path.expanduser(chosen)).absolute()  # noqa: PTH111 (that raises with no home)

    @property
    def has_workers(self) -> bool:
        return self.tp > 1 or self.isolate or bool(self.ray or self.replicas)


class EngineOptions(CommonOptions):
    """The arguments of `open_engine`. As flags, these three are a word, a path and a list."""

    quantize: Quantization | None = None
    chat_template: str | None = None
    lora: Mapping[str, str | os.PathLike[str]] | None = None

    @property
    def weight_bits(self) -> int | None:
        return int(self.quantize.removeprefix("int")) if self.quantize else None


def first_problem(error: ValidationError) -> tuple[str, str]:
    """The name of an option that is not valid, and the rest of a sentence about it."""
    first = error.errors()[0]
    problem = first["msg"].removeprefix("Value error, ")
    name, *within = first["loc"]
    if first["type"] == "extra_forbidden" and within:
        return str(name), f"has {within[0]}, which is not a setting"
    verb = (
        f"has {within[0]} as"
        if within and isinstance(within[0], str) and name == "defaults"
        else "is"
    )
    return str(name), f"{verb} {first['input']!r}: {problem[0].lower()}{problem[1:]}"
