"""An `Architecture` as JSON. Each container is written as its type's name and its contents."""

import pkgutil
from dataclasses import is_dataclass
from importlib import import_module
from inspect import signature
from typing import Any

from tercet_engine.models import architecture, layers
from tercet_kernels import interface

_LAYERS = [each.name for each in pkgutil.iter_modules(layers.__path__, f"{layers.__name__}.")]
# The only classes that an entry can name.
_RECORDS = {
    name: kind
    for module in (interface, architecture, *map(import_module, _LAYERS))
    for name, kind in vars(module).items()
    if is_dataclass(kind) or hasattr(kind, "_fields")
}


def to_json(value: Any) -> Any:
    if (name := type(value).__name__) in _RECORDS:
        value = {key: getattr(value, key) for key in signature(type(value)).parameters}
    if isinstance(value, dict):
        return [name, {key: to_json(item) for key, item in value.items()}]
    return [name, [*map(to_json, value)]] if isinstance(value, list | tuple) else value


def from_json(value: Any) -> Any:
    match value:
        case [name, dict(items)]:
            kind: Any = dict if name == "dict" else _RECORDS[name]
            return kind(**{key: from_json(item) for key, item in items.items()})
        case [name, items]:
            return (tuple if name == "tuple" else list)(map(from_json, items))
    return value
