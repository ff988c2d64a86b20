"""The server's settings. Its flags and its environment variables are both made from these."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from tercet_engine.types.options import first_problem
from tercet_server.models.settings import ModelSettings, Names, SettingsError, split_commas

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def _as_models(value: str | list[str]) -> list[str]:
    """On a command line, a comma may be part of a folder's name."""
    names = split_commas(value) if isinstance(value, str) else value
    if not (names and all(name.strip() for name in names)):
        raise ValueError("a model needs a name")
    return names


class Settings(ModelSettings, BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TERCET_", env_ignore_empty=True)

    model: Annotated[list[str], NoDecode, BeforeValidator(_as_models)] = [_DEFAULT_MODEL]
    """Hugging Face ids or folders."""

    host: str = Field("127.0.0.1", min_length=1)
    """The address to listen on."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on; 0 picks one."""
    api_key: SecretStr | None = Field(None, min_length=1)
    """Require this key on every route but the page and the health checks."""
    admin_key: SecretStr | None = Field(None, min_length=1)
    """Turn on `/admin`, for those who have this key."""
    allow_origin: Names = []
    """Web origins whose pages may use the server, or `*`."""
    allow_host: Names = []
    """More host names that a keyless server answers to, or `*`."""
    allow_image_urls: Names = []
    """Hosts that images may be fetched from, or `public` for any public one."""

    max_body_bytes: int = Field(8 * 2**20, gt=0)
    """The largest request body or WebSocket message."""
    store_bytes: int = Field(128 * 2**20, ge=0)
    """Memory for responses stored for `previous_response_id`."""
    store_seconds: float = Field(3600, gt=0)
    """Seconds that a stored response is kept."""

    request_timeout: float | None = Field(None, gt=0)
    """Seconds that a request may take, queueing included."""
    stall_timeout: float = Field(60, gt=0)
    """Seconds to wait for a client that neither reads nor sends."""
    drain_timeout: float = Field(30, ge=0)
    """Seconds that replies get to finish after SIGTERM."""


def flag_of(name: str) -> str:
    return "MODEL" if name == "model" else f"--{name.replace('_', '-')}"


def variable_of(name: str) -> str:
    return f"TERCET_{name.upper()}"


def read_settings(**flags: Any) -> Settings:
    """The flags that were given, over the environment, over the defaults."""
    try:
        return Settings(**flags)
    except ValidationError as error:
        name, problem = first_problem(error)
        source = flag_of(name) if name in flags else variable_of(name)
        raise SettingsError(f"{source} {problem}") from None
