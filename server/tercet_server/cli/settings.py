"""The server's settings. Its flags and its environment variables are both made from these."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PrivateAttr, SecretStr, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from tercet_engine import first_problem
from tercet_server.cli.config_file import ConfigFile, ModelTable
from tercet_server.cli.spelling import nearest
from tercet_server.http.access import KeySettings
from tercet_server.models.settings import (
    OF_ONE_MODEL,
    ModelSettings,
    Names,
    SettingsError,
    split_commas,
)

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def _as_models(value: Any) -> list[str]:
    """On a command line, a comma may be part of a folder's name."""
    names = value if isinstance(value, list) else split_commas(value)
    if not (names and all(str(name).strip() for name in names)):
        raise ValueError("a model needs a name")
    return names


class Settings(ModelSettings, BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TERCET_", env_ignore_empty=True)

    model: Annotated[list[str], NoDecode, BeforeValidator(_as_models)] = [_DEFAULT_MODEL]
    """Hugging Face ids, folders, GGUF files or Ollama's names."""
    all: bool = False
    """Also offer every downloaded model that can be run, each on demand."""
    config: Path | None = None
    """A TOML file of settings, named keys and models. Flags and variables override it."""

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

    max_body_bytes: int = Field(50 * 2**20, gt=0)
    """The largest request body or WebSocket message."""
    max_upload_bytes: int = Field(2**30, gt=0)
    """The largest audio upload. It is kept on disk, with up to four times this for all."""
    max_inflight_bytes: int = Field(256 * 2**20, gt=0)
    """The most bytes in all the large bodies that are held at once."""
    max_connections: int = Field(16384, gt=0)
    """The most open connections. It is lowered to fit the limit on file descriptors."""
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
    otlp_traces_endpoint: str | None = Field(None, pattern=r"^https?://")
    """Send an OpenTelemetry span for each request to this collector, by OTLP over HTTP."""

    _flags: dict[str, Any] = PrivateAttr({})
    _overriding: set[str] = PrivateAttr(set())  # the names that a flag or a variable has set
    _named_keys: dict[str, KeySettings] = PrivateAttr({})
    _tables: dict[str, ModelTable] = PrivateAttr({})

    @property
    def keys(self) -> dict[str, KeySettings]:
        """By name, which for `api_key` is empty."""
        return ({"": KeySettings(key=self.api_key)} if self.api_key else {}) | self._named_keys

    def served_models(self) -> Iterator[tuple[str, ModelSettings]]:
        """Each one's source and settings: those of `model`, and then the file's other tables."""
        tables = dict(self._tables)
        listed = self.model if "model" in self.model_fields_set or not (tables or self.all) else []
        empty = ModelTable.model_construct()
        chosen = [(name, tables.pop(_table_of(name, tables), empty)) for name in listed]
        for index, (name, table) in enumerate([*chosen, *tables.items()]):
            base = self.for_later_model() if index else self
            overriding = self._overriding - OF_ONE_MODEL if index else self._overriding
            own = {each: getattr(table, each) for each in table.model_fields_set - overriding}
            if table.model and not base.served_name:
                own.setdefault("served_name", name)
            own.pop("model", None)
            yield table.model or name, base.model_copy(update=own)

    def read_again(self) -> "Settings":
        return read_settings(**self._flags)

    def for_batch(self) -> Self:
        """With no port, there is nobody to keep out."""
        unset = dict.fromkeys(["api_key", "request_timeout"]) | {"store_bytes": 0, "all": False}
        copy = self.model_copy(update=unset)
        copy._named_keys = {}
        return copy


def _table_of(model: str, tables: dict[str, ModelTable]) -> str:
    """A folder may be typed with a final slash, or by another path."""
    same = (name for name in tables if _real_path(name) == _real_path(model))
    return model if model in tables else next(same, model)


def _real_path(name: str) -> str:
    return os.path.realpath(os.path.expanduser(name))  # noqa: PTH111 (that raises with no home)


def flag_of(name: str) -> str:
    return "MODEL" if name == "model" else f"--{name.replace('_', '-')}"


def variable_of(name: str) -> str:
    return f"TERCET_{name.upper()}"


def read_settings(**flags: Any) -> Settings:
    """The flags that were given, over the environment, over the file, over the defaults."""
    settings = _validated(flags, {})
    overriding = set(settings.model_fields_set)
    if path := settings.config:
        file = ConfigFile(path, Settings.model_fields.keys() - {"config"})
        settings = _validated(
            flags, {k: v for k, v in file.settings.items() if k not in overriding}
        )
        settings._named_keys, settings._tables = file.keys, file.models
        names = {each.key.get_secret_value(): name for name, each in settings.keys.items()}
        if twice := settings.keys.keys() - names.values():
            raise SettingsError(f"{path}: another name has the key of {min(twice) or 'api_key'}")
    settings._flags, settings._overriding = flags, overriding
    return settings


def misspelt_variables() -> Iterator[tuple[str, str]]:
    """Each with the one that it is near. Others that begin so may be Kubernetes' own."""
    known = Settings.model_fields
    for variable in os.environ:
        name = variable.lower().removeprefix("tercet_")
        if name != variable.lower() and name not in known and (meant := nearest(name, known, 0.8)):
            yield variable, variable_of(meant)


def _validated(flags: dict[str, Any], from_file: dict[str, Any]) -> Settings:
    try:
        return Settings(**flags, **from_file)
    except ValidationError as error:
        name, problem = first_problem(error)
        if name in ("api_key", "admin_key") and not isinstance(error.errors()[0]["input"], str):
            problem = "must be a string"  # without its value, which must not reach the log
        source = flag_of(name) if name in flags else variable_of(name)
        source = f"{name} in the config file" if name in from_file else source
        raise SettingsError(f"{source} {problem}") from None
