"""Reads `--config`: settings, `[keys.NAME]` tables and `[models.NAME]` tables, in TOML."""

import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from tercet_engine import first_problem
from tercet_server.cli.spelling import nearest
from tercet_server.http.access import KeySettings
from tercet_server.models.settings import ModelSettings, SettingsError

Table = TypeVar("Table", bound=BaseModel)


class ModelTable(ModelSettings):
    model: str | None = Field(None, min_length=1)
    """What to load, if the table's name is only the name to serve it by."""


class ConfigFile:
    """`settings` are the names that may stand at its top. The caller checks their values."""

    def __init__(self, path: Path, settings: Collection[str]) -> None:
        self._path, self._top_names = path, settings
        self.settings = self._known(self._read(), [*settings, "keys", "models"], "")
        if isinstance(self.settings.get("model"), dict):
            raise self._error("model is not a table; did you mean models?")
        self.keys = self._tables(KeySettings, "keys")
        self.models = self._tables(ModelTable, "models")

    def _read(self) -> dict[str, Any]:
        try:
            text = self._path.expanduser().read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise self._error(f"save it as UTF-8, which TOML requires ({error})") from None
        except OSError as error:
            raise SettingsError(f"cannot read {self._path}: {error}") from None
        # A failed write leaves it so. With no keys, the server would be open to all.
        if not text.replace("\0", "").strip():
            raise self._error("it is empty; restore it, or leave --config out")
        try:
            return tomllib.loads(text)
        except ValueError as error:
            hint = "; it has a no-break space, which is no space to TOML" if "\xa0" in text else ""
            raise SettingsError(f"cannot read {self._path}: {error}{hint}") from None

    def _tables(self, kind: type[Table], section: str) -> dict[str, Table]:
        tables, checked = self.settings.pop(section, {}), {}
        if not (isinstance(tables, dict) and all(isinstance(t, dict) for t in tables.values())):
            raise self._error(f'{section} must hold only tables, each as [{section}."NAME"]')
        for name, table in tables.items():
            if not name.strip():
                raise self._error(f"a table in {section} has no name")
            place = f" in [{section}.{name}]"
            try:
                checked[name] = kind(**self._known(table, kind.model_fields, place))
            except ValidationError as error:
                field, problem = first_problem(error)
                problem = "must be given, as a string" if field == "key" else problem  # a secret
                raise self._error(f"{field}{place} {problem}") from None
        return checked

    def _known(
        self, table: Mapping[str, Any], names: Collection[str], place: str
    ) -> dict[str, Any]:
        """By the fields' names. The file may also spell them as the flags are."""
        found = {}
        for given, value in table.items():
            if (name := given.replace("-", "_")) in found:
                raise self._error(f"{name}{place} is given twice")
            if name not in names:
                hint = self._hint(name, value, names, at_top=not place)
                raise self._error(f"{given}{place} is not a setting; {hint}")
            found[name] = value
        return found

    def _hint(self, name: str, value: object, names: Collection[str], *, at_top: bool) -> str:
        if at_top and isinstance(value, dict) and not nearest(name, ["keys", "models", "lora"]):
            return "settings need no table, and stand at the top of the file"
        if name in self._top_names:
            return "it belongs above the first table"
        if meant := nearest(name, names):
            return f"did you mean {meant}?"
        if isinstance(value, dict):
            return "a table's name needs quotes if it has a dot"
        return f"the nearest is {nearest(name, names, cutoff=0)}"

    def _error(self, problem: str) -> SettingsError:
        return SettingsError(f"{self._path}: {problem}")
