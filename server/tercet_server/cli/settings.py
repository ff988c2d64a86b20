"""Every setting, once. The flags of `tercet serve` and the environment variables come from here."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict


def _split_commas(value: str | list[str]) -> list[str]:
    entries = [value] if isinstance(value, str) else value
    return [name.strip() for entry in entries for name in entry.split(",") if name.strip()]


def _as_models(value: str | list[str]) -> list[str]:
    """On a command line, a comma may be part of a folder's name."""
    names = _split_commas(value) if isinstance(value, str) else value
    if not (names and all(name.strip() for name in names)):
        raise ValueError("a model needs a name")
    return names


def _check_adapters(entries: list[str]) -> list[str]:
    adapters = _by_name(entries)
    if len(adapters) < len(entries) or not all([*adapters, *adapters.values()]):
        raise ValueError("each must be NAME=PATH, with a name of its own")
    return entries


def _by_name(entries: list[str]) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in entries)
    return {name.strip(): source.strip() for name, _, source in pairs}


Names = Annotated[list[str], NoDecode, BeforeValidator(_split_commas)]
_Word = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


class SettingsError(Exception):
    """The server cannot start as it was asked to. The message is one line."""


class ModelSettings(BaseModel):
    """What may differ from one model to the next."""

    model_config = ConfigDict(frozen=True, str_strip_whitespace=True)

    served_name: str | None = Field(
        None, min_length=1, description="The first model's id in the API, if not its name."
    )
    chat_template: Path | None = Field(
        None, description="A Jinja file to use in place of the first model's template."
    )
    lora: Annotated[Names, AfterValidator(_check_adapters)] = Field(
        [], description="The first model's LoRA adapters as `NAME=PATH`, each served by its name."
    )
    random_weights: bool = Field(
        False, description="Build the model from its config.json alone, for benchmarks."
    )

    backend: str = Field(
        "auto", description="`cpu`, `triton`, `reference`, or a variant such as `cpu-avx2`."
    )
    device: str = Field("auto", description="`cpu`, `cuda` or `cuda:N`.")
    dtype: str = Field("auto", description="`bfloat16`, `float16` or `float32`.")
    quantize: Annotated[Literal["none", "int8", "int4"], _Word] = Field(
        "none",
        description="`int8` or `int4`: round the weights as they load, for speed and memory.",
    )
    speculate: Annotated[Literal["off", "ngram"], _Word] = Field(
        "off", description="`ngram` guesses tokens from the prompt. Replies stay the same."
    )
    threads: int | None = Field(
        None,
        gt=0,
        le=1024,
        description="Threads for the kernels, in each worker. By default, one a core.",
    )
    overlap: bool | None = Field(
        None, description="Launch each step before the last is collected. By default, on `triton`."
    )

    max_context: int | None = Field(
        None, gt=1, description="The most tokens in a prompt and its reply together."
    )
    kv_cache_tokens: int | None = Field(
        None, gt=1, description="The KV cache's size. By default, it follows the free memory."
    )
    step_tokens: int | None = Field(
        None, gt=0, description="The most tokens in a step. By default 256, or 2,048 on a GPU."
    )
    max_running: int | None = Field(
        None, gt=0, description="Replies generated at once. By default 64, or 256 on a GPU."
    )
    max_waiting: int = Field(2048, ge=0, description="Replies that may queue. Past that, 429.")
    default_max_tokens: int = Field(8192, gt=0, description="The cap for a request that sets none.")
    step_timeout: float = Field(120, gt=0, description="Seconds after which a step counts as hung.")

    tp: int = Field(1, gt=0, le=1024, description="Shard the model over this many workers.")
    isolate: bool = Field(
        False, description="Run even one device in a worker, which is replaced if it fails."
    )
    ray: str | None = Field(
        None, min_length=1, description="The address of a Ray cluster to place the workers on."
    )

    @property
    def has_workers(self) -> bool:
        return self.tp > 1 or self.isolate or self.ray is not None

    def adapters(self) -> dict[str, str]:
        return _by_name(self.lora)

    def read_chat_template(self) -> str | None:
        if self.chat_template is None:
            return None
        try:
            return self.chat_template.expanduser().read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise SettingsError(f"cannot read the chat template: {error}") from error


class Settings(ModelSettings, BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TERCET_", env_ignore_empty=True, frozen=True)

    model: Annotated[list[str], NoDecode, BeforeValidator(_as_models)] = Field(
        ["HuggingFaceTB/SmolLM2-360M-Instruct"],
        description="Hugging Face ids or folders.",
    )

    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on; 0 picks one.")
    api_key: SecretStr | None = Field(
        None,
        min_length=1,
        description="Require this key on every route but the page and the health checks.",
    )
    admin_key: SecretStr | None = Field(
        None, min_length=1, description="Turn on `/admin`, for those who have this key."
    )
    allow_origin: Names = Field(
        [], description="Web origins whose pages may use the server, or `*`."
    )
    allow_host: Names = Field(
        [], description="More host names that a keyless server answers to, or `*`."
    )
    allow_image_urls: Names = Field(
        [], description="Hosts that images may be fetched from, or `public` for any public one."
    )

    max_body_bytes: int = Field(
        8 * 2**20, gt=0, description="The largest request body or WebSocket message."
    )
    store_bytes: int = Field(
        128 * 2**20, ge=0, description="Memory for the responses that a request may go on from."
    )
    store_seconds: float = Field(3600, gt=0, description="How long such a response is kept.")

    request_timeout: float | None = Field(
        None, gt=0, description="Seconds that a request may take, queueing included."
    )
    stall_timeout: float = Field(
        60, gt=0, description="Seconds to wait for a client that neither reads nor sends."
    )
    drain_timeout: float = Field(
        30, ge=0, description="Seconds that replies get to finish after SIGTERM."
    )

    def for_later_model(self, **own: Any) -> "Settings":
        """A name, a template and adapters fit only one model, which is the first."""
        return self.model_copy(
            update={"served_name": None, "chat_template": None, "lora": [], **own}
        )


def flag_of(name: str) -> str:
    return "MODEL" if name == "model" else f"--{name.replace('_', '-')}"


def variable_of(name: str) -> str:
    return f"TERCET_{name.upper()}"


def read_settings(**flags: Any) -> Settings:
    """The flags that were given, over the environment, over the defaults."""
    try:
        return Settings(**flags)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        source = flag_of(name) if name in flags else variable_of(name)
        problem = first["msg"].removeprefix("Value error, ")
        problem = problem[0].lower() + problem[1:]
        raise SettingsError(f"{source} is {first['input']!r}: {problem}") from None
