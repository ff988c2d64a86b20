"""The models that are served, and the names that lead to them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tercet_engine import Statistics
from tercet_server.http.errors import ApiError, invalid
from tercet_server.models.served import ServedModel
from tercet_server.models.settings import ModelSettings, SettingsError


class NameTakenError(SettingsError):
    pass


class ServedName(NamedTuple):
    """What a client can name as its model: a model, or one of its LoRA adapters."""

    model: ServedModel
    adapter: str | None

    @property
    def id(self) -> str:
        return self.adapter or self.model.id


class ModelRegistry:
    def __init__(self, sources: Iterable[str], settings: ModelSettings) -> None:
        self.settings = settings
        """The server's own, which a model that is loaded later starts from."""
        self._models: list[ServedModel] = []
        for source in sources:
            self.add(ServedModel(source, settings.for_later_model() if self._models else settings))

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    def add(self, model: ServedModel) -> None:
        """It replaces a failed model with the same id."""
        staying = [m for m in self._models if not (m.failure and _is_same(m.id, model.id))]
        names = [name for each in (*staying, model) for name in (each.id, *each.adapters)]
        for index, name in enumerate(names):
            if any(_is_same(name, earlier) for earlier in names[:index]):
                raise NameTakenError(f"the name {name} is taken: each model and adapter needs one")
        self._models = [*staying, model]

    def remove(self, model: ServedModel) -> None:
        self._models = [each for each in self._models if each is not model]

    def served(self) -> list[ServedName]:
        return [
            ServedName(model, name) for model in self._models for name in (None, *model.adapters)
        ]

    def statistics(self) -> dict[str, Statistics]:
        return {model.id: model.engine.statistics() for model in self._models if model.engine}

    def find(self, name: str | None) -> ServedModel:
        return self.resolve(name).model

    def resolve(self, name: str | None, *, embeds: bool = False) -> ServedName:
        """What is served under this id. With no id, the only model, or the only one of its kind."""
        if not name and self._models:
            fitting = [m for m in self._models if m.engine and m.engine.embeds == embeds]
            candidates = (
                fitting or [m for m in self._models if not m.engine][:1] or self._models[:1]
            )
            if len(candidates) > 1:
                ids = ", ".join(model.id for model in candidates)
                raise invalid(f"model is needed, as there are several: {ids}", "model")
            return ServedName(candidates[0], None)
        for served in self.served():
            if name and _is_same(name, served.id):
                return served
        ids = ", ".join(served.id for served in self.served()) or "none"
        missing = f"there is no model {name!r:.200}" if name else "there is no model"
        raise ApiError(404, "model_not_found", f"{missing}; served: {ids}", "model")


def _is_same(name: str, other: str) -> bool:
    """A model's id may be a path, whose slashes change when it is typed or put in a URL."""
    return _segments(name) == _segments(other)


def _segments(name: str) -> list[str]:
    return [part for part in name.strip().split("/") if part not in ("", ".")]
