"""Arguments in the XML formats, where only a tool's schema says whether `5` is a string.

A string is written bare where that leaves no doubt. Anything else is written as JSON.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

_RESTRICTIONS = ("pattern", "format", "minLength", "maxLength", "enum", "const", "allOf", "not")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Shape(NamedTuple):
    """What a parameter's schema allows."""

    types: frozenset[str]
    """Empty if it does not say."""
    any_text: bool
    """Whether it takes any string, and nothing else but null."""
    words: list[str]
    """The strings that it takes, if it takes nothing but a list of them."""


def shape_of(schema: Any, root: Mapping[str, Any]) -> Shape:
    branches = list(_branches(schema, root, set()))
    types = frozenset(name for branch in branches for name in _types(branch))
    restricted = any(word in branch for branch in branches for word in _RESTRICTIONS)
    lists = [[b["const"]] if "const" in b else b.get("enum") for b in branches]
    words = [word for listed in lists for word in (listed if isinstance(listed, list) else [None])]
    texts = [word for word in words if isinstance(word, str)]
    any_text = types - {"null"} == {"string"} and not restricted
    return Shape(types, any_text, texts if texts == words else [])


def properties_of(root: Mapping[str, Any]) -> dict[str, Any]:
    """Of all its alternatives."""
    listed = (branch.get("properties") for branch in _branches(dict(root), root, set()))
    return {
        key: schema for each in listed if isinstance(each, dict) for key, schema in each.items()
    }


def read_value(text: str, shape: Shape) -> Any:
    if text in shape.words:
        return text
    with suppress(ValueError):
        value = json.loads(_PYTHON_WORDS.get(text.strip(), text), strict=False)
        if value is None and "null" in shape.types:
            return None
        if not shape.any_text and (isinstance(value, str) or shape.types - {"null"} != {"string"}):
            return value
    return text


def _types(schema: Mapping[str, Any]) -> list[str]:
    named = schema.get("type", [])
    return [str(name) for name in (named if isinstance(named, list) else [named])]


def _branches(schema: Any, root: Mapping[str, Any], seen: set[str]) -> Iterator[Mapping[str, Any]]:
    """The alternatives, each with the keywords that stood beside it."""
    if not isinstance(schema, dict):
        yield {}
        return
    beside = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf", "oneOf")}
    inner = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(reference := schema.get("$ref"), str) and reference not in seen:
        seen.add(reference)
        target: Any = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, Mapping) else None
        inner = [target]
    if not isinstance(inner, list):
        yield beside
        return
    for branch in inner:
        yield from ({**found, **beside} for found in _branches(branch, root, seen))
