"""Expands a schema's `$ref`, `allOf`, `anyOf` and `oneOf` into a flat list of alternatives."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from itertools import combinations, product
from typing import Any, NamedTuple, TypeAlias

Schema: TypeAlias = dict[str, Any] | bool

TYPES = frozenset(["null", "boolean", "integer", "number", "string", "array", "object"])
SCALAR_KEYWORDS = frozenset(
    "minLength maxLength pattern format "  # noqa: SIM905
    "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf".split()
)
OWN_KEYWORDS = SCALAR_KEYWORDS.union(  # all that can be enforced, but for those expanded here
    ["type", "const", "enum", "prefixItems", "items", "minItems", "maxItems", "properties"],
    ["required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"],
)
_TYPE_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number"}
_TYPE_NAMES |= {str: "string", list: "array", dict: "object"}
_MAX_WORK = 2**20  # an `allOf` of several `anyOf`s has exponentially many alternatives
_MAX_TAG_DEPTH, _MAX_PAIRED = 2, 32


class TooComplexError(Exception):
    pass


class Alternative(NamedTuple):
    """The values that satisfy the `OWN_KEYWORDS` of all these schemas."""

    schemas: tuple[dict[str, Any], ...] = ()
    types: frozenset[str] = TYPES
    """With `number` there is always `integer`."""
    values: frozenset[tuple[str, str]] | None = None
    """Each one's type and JSON, if a `const` or an `enum` lists them."""

    def stated(self, keyword: str) -> list[Any]:
        return [schema[keyword] for schema in self.schemas if keyword in schema]

    def required(self) -> dict[str, None]:
        return {key: None for keys in self.stated("required") for key in keys}

    def additional_properties(self) -> list[Schema]:
        """Of the schemas without `patternProperties`."""
        plain = (schema for schema in self.schemas if not schema.get("patternProperties"))
        return [schema.get("additionalProperties", True) for schema in plain]


_ANYTHING = [Alternative()]


class Expander:
    """`target` gives the schema that another's `$ref` names. A `oneOf` is read as an `anyOf`."""

    def __init__(self, target: Callable[[dict[str, Any]], Schema]) -> None:
        self._target = target
        self._expanded: dict[int, list[Alternative]] = {}
        self._work = 0

    def all_of(self, schemas: Iterable[Schema]) -> list[Alternative]:
        """Raises a `TooComplexError` if they are too many, or refer to each other in a loop."""
        try:
            found = reduce(self._both, map(self._expand, schemas), _ANYTHING)
        except RecursionError:
            raise TooComplexError from None
        self._spend(1 + len(found))
        return found

    def properties(self, alternative: Alternative) -> dict[str, list[Schema]]:
        """The schemas of each key that is listed or required. It ignores `patternProperties`."""
        found: dict[str, list[Schema]] = {}
        for listed in alternative.stated("properties"):
            for key, its in listed.items():
                found.setdefault(key, []).append(its)
        found |= {key: [] for key in alternative.required() if key not in found}
        self._spend(len(found))
        for schema in alternative.schemas:
            if "additionalProperties" in schema and not schema.get("patternProperties"):
                self._spend(len(found))
                for key in found.keys() - schema.get("properties", {}).keys():
                    found[key].append(schema["additionalProperties"])
        return found

    def requires_the_impossible(self, alternative: Alternative) -> bool:
        """Whether it requires a property for which there is no value, such as two tags at once."""
        listed = self.properties(alternative)
        return not all(self.all_of(listed[key]) for key in alternative.required())

    def is_exclusive(self, schema: dict[str, Any]) -> bool:
        """Whether it is certain that no value fits two options of its `oneOf`."""
        try:
            rest = self._combined(schema, skipped="oneOf")
            return self._differ([self._both(rest, self._expand(o)) for o in schema["oneOf"]])
        except (RecursionError, TooComplexError):
            return False

    def _expand(self, schema: Schema) -> list[Alternative]:
        if isinstance(schema, bool):
            return _ANYTHING if schema else []
        if id(schema) not in self._expanded:
            self._expanded[id(schema)] = self._combined(schema)
        return self._expanded[id(schema)]

    def _combined(self, schema: dict[str, Any], skipped: str = "") -> list[Alternative]:
        """In the order of its keywords, which decides that of the required properties."""
        own, parts = _own(schema), []
        for keyword, value in schema.items():
            if keyword == "properties":
                parts.append(own)
            elif keyword == "$ref":
                parts.append(self._expand(self._target(schema)))
            elif keyword == "allOf":
                parts += map(self._expand, value)
            elif keyword in ("anyOf", "oneOf") and keyword != skipped:
                parts.append([each for option in value for each in self._expand(option)])
                self._spend(len(parts[-1]))
        return reduce(self._both, parts, _ANYTHING if "properties" in schema else own)

    def _both(self, lefts: list[Alternative], rights: list[Alternative]) -> list[Alternative]:
        if lefts is _ANYTHING or rights is _ANYTHING:
            return rights if lefts is _ANYTHING else lefts
        found = []
        for left in lefts:
            for right in rights:
                listed = [each.values for each in (left, right) if each.values is not None]
                schemas = {id(each): each for each in left.schemas + right.schemas}
                self._spend(len(schemas) + sum(map(len, listed)))
                found += _possible(tuple(schemas.values()), left.types & right.types, listed)
        return found

    def _differ(self, options: Sequence[list[Alternative]], depth: int = 0) -> bool:
        """Whether they differ in their types, their listed values, or a property that is a tag."""
        for name in TYPES:
            rivals = [own for each in options if (own := [a for a in each if name in a.types])]
            if len(rivals) < 2 or _list_different_values(rivals, name):
                continue
            if name != "object" or depth == _MAX_TAG_DEPTH or not self._have_tag(rivals, depth):
                return False
        return True

    def _have_tag(self, options: Sequence[list[Alternative]], depth: int) -> bool:
        """Whether the value of a required key tells them all apart, or else each pair of them."""
        objects = [[(each, self.properties(each)) for each in option] for option in options]
        required = [set(each.required()) for option in options for each in option]
        # Of two objects, it is enough that one requires it.
        keys = set.union(*required) if len(required) == 2 else set.intersection(*required)
        for key in sorted(keys):
            tags = [
                [tag for each, listed in option for tag in self._tags(each, listed.get(key))]
                for option in objects
            ]
            if self._differ(tags, depth + 1):
                return True
        return 2 < len(required) <= _MAX_PAIRED and all(
            self._have_tag([[one], [other]], depth)
            for ones, others in combinations(options, 2)
            for one, other in product(ones, others)
        )

    def _tags(self, alternative: Alternative, listed: list[Schema] | None) -> list[Alternative]:
        return self.all_of(alternative.additional_properties() if listed is None else listed)

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise TooComplexError


def type_names(schema: Mapping[str, Any]) -> list[Any]:
    stated = schema.get("type", [*TYPES])
    return stated if isinstance(stated, list) else [stated]


def _own(schema: dict[str, Any]) -> list[Alternative]:
    if OWN_KEYWORDS.isdisjoint(schema):
        return _ANYTHING
    types = frozenset(type_names(schema))
    lists = [[schema["const"]]] if "const" in schema else []
    lists += [schema["enum"]] if "enum" in schema else []
    listed = [frozenset(map(_typed, values)) for values in lists]
    return _possible((schema,), types | {"integer"} if "number" in types else types, listed)


def _possible(
    schemas: tuple[dict[str, Any], ...],
    types: frozenset[str],
    listed: Sequence[frozenset[tuple[str, str]]],
) -> list[Alternative]:
    """One alternative, or none if no value is of these types and in all of these lists."""
    values = None
    if listed:
        values = frozenset(each for each in frozenset.intersection(*listed) if each[0] in types)
        types = frozenset(name for name, _ in values)
    return [Alternative(schemas, types, values)] if types else []


def _typed(value: Any) -> tuple[str, str]:
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return _TYPE_NAMES[type(value)], json.dumps(value, sort_keys=True)


def _list_different_values(options: Sequence[list[Alternative]], name: str) -> bool:
    if any(each.values is None for option in options for each in option):
        return False
    sets = [{v for each in option for v in each.values or () if v[0] == name} for option in options]
    return len(set().union(*sets)) == sum(map(len, sets))
