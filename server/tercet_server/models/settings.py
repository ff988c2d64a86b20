"""The settings that may differ from one served model to the next."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, field_validator
from pydantic_settings import NoDecode

from tercet_engine import CommonOptions, Quantization, normalize_keyword


class SettingsError(Exception):
    """The server cannot start as it was asked to. The message is one line."""


def split_commas(value: Any) -> list[str]:
    entries = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(entry, str) for entry in entries):
        raise ValueError("Input should be a string, or a list of strings")
    return [name.strip() for entry in entries for name in entry.split(",") if name.strip()]


def _from_table(value: Any) -> Any:
    return [f"{name}={path}" for name, path in value.items()] if isinstance(value, dict) else value


def _check_adapters(entries: list[str]) -> list[str]:
    adapters = _by_name(entries)
    if len(adapters) < len(entries) or not all([*adapters, *adapters.values()]):
        raise ValueError("each must be NAME=PATH, with a name of its own")
    return entries


def _by_name(entries: list[str]) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in entries)
    return {name.strip(): source.strip() for name, _, source in pairs}


Names = Annotated[list[str], NoDecode, BeforeValidator(split_commas)]
_Adapters = Annotated[Names, BeforeValidator(_from_table), AfterValidator(_check_adapters)]

OF_ONE_MODEL = frozenset(
    [
        *("served_name", "aliases", "chat_template", "chat_format"),
        *("lora", "revision", "mmproj", "draft_model"),
    ]
)
"""Among the server's settings, these are for the first model alone."""


class ModelSettings(CommonOptions):
    model_config = ConfigDict(str_strip_whitespace=True)

    served_name: str | None = Field(None, min_length=1)
    """The first model's id in the API, if not its name."""
    aliases: Names = Field([])
    """More names for the first model, in which `*` stands for any text."""
    on_demand: bool = False
    """Load a model at its first request, and unload it when another needs the memory."""
    idle_timeout: float | None = Field(None, gt=0)
    """Unload a model after this many seconds without a request, until the next one."""
    chat_template: Path | None = None
    """A Jinja file to use in place of the first model's template."""
    lora: _Adapters = Field([])
    """The first model's LoRA adapters as `NAME=PATH`, each served by its name."""
    quantize: Annotated[Literal["none", Quantization], BeforeValidator(normalize_keyword)] = "none"
    """`int8` or `int4`: quantize the weights as they load."""

    @field_validator("max_context", "kv_cache_tokens", "ray")
    @classmethod
    def _can_serve(cls, value: int | str | None) -> int | str | None:
        if value in (1, ""):
            raise ValueError("Input should be greater than 1" if value else "Input is empty")
        return value

    def engine_options(self) -> dict[str, Any]:
        """The keyword arguments for `open_engine`."""
        path = self.chat_template
        try:
            template = path.expanduser().read_text("utf-8-sig") if path else None
        except (OSError, UnicodeError) as error:
            raise SettingsError(f"cannot read the chat template: {error}") from error
        if template is not None and not template.strip():
            raise SettingsError(f"the chat template {path} is empty")
        return self.model_dump(include=set(CommonOptions.model_fields)) | {
            "chat_template": template,
            "lora": _by_name(self.lora),
            "quantize": None if self.quantize == "none" else self.quantize,
        }

    def for_later_model(self, **own: Any) -> Self:
        unset = {name: ModelSettings.model_fields[name].default for name in OF_ONE_MODEL}
        return self.model_copy(update=unset | own)
