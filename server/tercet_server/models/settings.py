"""The settings that may differ from one served model to the next."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, field_validator
from pydantic_settings import NoDecode

from tercet_engine.types.options import CommonOptions, Quantization
from tercet_engine.types.text import normalize_keyword


class SettingsError(Exception):
    """The server cannot start as it was asked to. The message is one line."""


def split_commas(value: str | list[str]) -> list[str]:
    entries = [value] if isinstance(value, str) else value
    return [name.strip() for entry in entries for name in entry.split(",") if name.strip()]


def _check_adapters(entries: list[str]) -> list[str]:
    adapters = _by_name(entries)
    if len(adapters) < len(entries) or not all([*adapters, *adapters.values()]):
        raise ValueError("each must be NAME=PATH, with a name of its own")
    return entries


def _by_name(entries: list[str]) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in entries)
    return {name.strip(): source.strip() for name, _, source in pairs}


Names = Annotated[list[str], NoDecode, BeforeValidator(split_commas)]


class ModelSettings(CommonOptions):
    model_config = ConfigDict(str_strip_whitespace=True)

    served_name: str | None = Field(None, min_length=1)
    """The first model's id in the API, if not its name."""
    chat_template: Path | None = None
    """A Jinja file to use in place of the first model's template."""
    lora: Annotated[Names, AfterValidator(_check_adapters)] = Field([])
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
        try:
            template = self.chat_template and self.chat_template.expanduser().read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise SettingsError(f"cannot read the chat template: {error}") from error
        return self.model_dump(include=set(CommonOptions.model_fields)) | {
            "chat_template": template,
            "lora": _by_name(self.lora),
            "quantize": None if self.quantize == "none" else self.quantize,
        }

    def for_later_model(self, **own: Any) -> Self:
        """These settings fit only one model, which is the first."""
        unset: dict[str, Any] = {"served_name": None, "chat_template": None, "lora": []}
        unset |= {"chat_format": "auto", "revision": None, "draft_model": None}
        return self.model_copy(update=unset | own)
