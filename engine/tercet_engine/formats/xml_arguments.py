"""Arguments in the XML formats, where only a tool's schema says whether `5` is a string.

A string is written without quotes where that is unambiguous. Anything else is written as JSON.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tercet_engine.formats.literals import parse_literal
from tercet_engine.formats.reader import MismatchError

_RESTRICTIONS = ("pattern", "format", "enum", "const", "allOf", "not")
_JSON_TYPES: dict[type, set[str]] = {bool: {"boolean"}, int: {"integer", "number"}}
_JSON_TYPES |= {float: {"number"}, list: {"array"}, dict: {"object"}, type(None): {"null"}}


class ArgumentType(NamedTuple):
    """What a parameter's schema allows."""

    types: frozenset[str]
    """JSON Schema type names. Empty if the schema gives none."""
    any_string: bool
    """Whether it restricts a string by length at most, and allows no other type except null."""
    choices: list[str]
    """The allowed strings, if the schema is an enum of strings, and maybe null."""
    branches: Sequence[Mapping[str, Any]] = ()
    """Its alternatives, but for null, with their references resolved."""


def argument_type(schema: Any, root: Mapping[str, Any]) -> ArgumentType:
    every = list(_branches(schema, root, set()))
    types = frozenset(name for branch in every for name in _types(branch))
    branches = [branch for branch in every if _types(branch) != ["null"]]
    restricted = any(key in branch for branch in branches for key in _RESTRICTIONS)
    lists = [[b["const"]] if "const" in b else b.get("enum") for b in branches]
    choices = [item for enum in lists for item in (enum if isinstance(enum, list) else [...])]
    texts = [item for item in choices if isinstance(item, str)]
    are_texts = len(texts) + choices.count(None) == len(choices)
    types |= {"null"} if are_texts and None in choices else set()
    any_string = types - {"null"} == {"string"} and not restricted and all(map(_types, branches))
    return ArgumentType(types, any_string, texts if are_texts else [], branches)


def argument_type_in(root: Mapping[str, Any], key: str) -> ArgumentType:
    """It looks in all of the schema's alternatives."""
    listed = (branch.get("properties") for branch in _branches(dict(root), root, set()))
    found = (each[key] for each in listed if isinstance(each, dict) and key in each)
    return argument_type(next(found, root.get("additionalProperties")), root)


def read_value(text: str, kind: ArgumentType) -> Any:
    if text in kind.choices:
        return text
    with suppress(MismatchError):
        value = parse_literal(text)
        if value is None and "null" in kind.types:
            return None
        is_quoted = isinstance(value, str) and text.lstrip().startswith('"')
        its_types = _JSON_TYPES.get(type(value), set())
        may_be_other = its_types and ("string" not in kind.types or its_types & kind.types)
        if not kind.any_string and (is_quoted or may_be_other):
            return value
    return text


def _types(schema: Mapping[str, Any]) -> list[str]:
    named = schema.get("type", [])
    return [str(name) for name in (named if isinstance(named, list) else [named])]


def _branches(schema: Any, root: Mapping[str, Any], seen: set[str]) -> Iterator[Mapping[str, Any]]:
    """Expand `$ref`, `anyOf` and `oneOf` into alternatives, each with its sibling keywords."""
    if not isinstance(schema, dict):
        yield {}
        return
    shared = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf", "oneOf")}
    inner = schema.get("anyOf") or schema.get("oneOf")
    if not inner and isinstance(only := schema.get("allOf"), list) and len(only) == 1:
        inner = shared.pop("allOf")
    if isinstance(reference := schema.get("$ref"), str) and reference not in seen:
        seen.add(reference)
        target: Any = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, Mapping) else None
        inner = [target]
    if not isinstance(inner, list):
        yield shared
        return
    for branch in inner:
        yield from ({**found, **shared} for found in _branches(branch, root, seen))
