"""Rewrites a JSON schema, as another language or an older draft serializes it, into today's."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

Path: TypeAlias = tuple[str | int, ...]

# The keywords that hold other schemas.
_ONE = {"additionalProperties", "additionalItems", "contains", "propertyNames", "items", "not"}
_ONE |= {"if", "then", "else", "unevaluatedProperties", "unevaluatedItems"}
_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_MAPS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}

_ANY_VALUE = {"const", "default"}
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties")}
_TYPES = {"dict": "object", "list": "array", "tuple": "array", "str": "string", "int": "integer"}
_TYPES |= {"float": "number", "double": "number", "bool": "boolean"}


def normalize_schema(schema: Any) -> Any:
    """A tidy schema comes back equal."""
    if schema == []:  # PHP and Lua cannot tell an empty list from an empty object
        return {}
    if not isinstance(schema, Mapping):
        return schema
    # Go, Java and C# write the fields that were never set.
    result = {key: value for key, value in schema.items() if not _is_unset(key, value)}
    if isinstance(result.get("items"), list) and result["items"]:  # a tuple, before 2020
        result["prefixItems"] = result.pop("items")
        result["items"] = result.pop("additionalItems", True)
    for key, value in result.items():
        if key in _ONE:
            result[key] = normalize_schema(value)
        elif key in _LISTS and isinstance(value, list):
            result[key] = [*map(normalize_schema, value)]
        elif key in _MAPS and (isinstance(value, Mapping) or value == []):
            named = dict(value).items()
            result[key] = {n: {} if its is None else normalize_schema(its) for n, its in named}
        elif key in _COUNTS and str(value).removesuffix(".0").isdecimal():  # as in protobuf
            result[key] = int(str(value).removesuffix(".0"))
    _normalize_required(result, schema.get("properties"))
    _normalize_type(result)
    for bound in "minimum", "maximum":  # in draft 4 and OpenAPI 3.0, a flag beside the bound
        flag = f"exclusive{bound.title()}"
        if isinstance(result.get(flag), bool) and result.pop(flag) and bound in result:
            result[flag] = result.pop(bound)
    return result


def subschemas(schema: Mapping[str, Any]) -> Iterator[tuple[Path, Any]]:
    """Those directly within it, each with its path."""
    for key, value in schema.items():
        if key in _ONE:
            yield (key,), value
        elif key in _LISTS and isinstance(value, list):
            yield from (((key, index), inner) for index, inner in enumerate(value))
        elif key in _MAPS and isinstance(value, Mapping):
            yield from (((key, name), inner) for name, inner in value.items())


def _is_unset(key: str, value: Any) -> bool:
    if value is None:
        return key not in _ANY_VALUE
    is_list = key in _LISTS or key == "enum"
    return (is_list and value in ([], {})) or (key in ("type", "format", "$ref") and value == "")


def _normalize_required(result: dict[str, Any], stated_properties: Any) -> None:
    if result.get("required") == {}:
        result["required"] = []
    elif isinstance(result.get("required"), bool):  # in draft 3, a flag on the property itself
        del result["required"]
    properties = stated_properties if isinstance(stated_properties, Mapping) else {}
    flagged = [
        n for n, p in properties.items() if isinstance(p, Mapping) and p.get("required") is True
    ]
    if flagged and isinstance(listed := result.get("required", []), list):
        result["required"] = [*listed, *(name for name in flagged if name not in listed)]


def _normalize_type(result: dict[str, Any]) -> None:
    stated = result.get("type")
    names = [str(n).lower() for n in (stated if isinstance(stated, list) else [stated])]
    names = [_TYPES.get(name, name) for name in names]
    if stated is None or "any" in names:
        result.pop("type", None)
        return
    if result.pop("nullable", False) is True and "null" not in names:  # OpenAPI 3.0
        names.append("null")
    result["type"] = names if len(names) != 1 or isinstance(stated, list) else names[0]
