"""A request's own copy of a JSON schema, from which what cannot be enforced is taken out."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from tercet_engine.formats.schemas import Path, normalize_schema, subschemas
from tercet_engine.grammar.alternatives import (
    OWN_KEYWORDS,
    TYPES,
    Expander,
    Schema,
    TooComplexError,
    type_names,
)

_KEYWORDS = OWN_KEYWORDS | {"$ref", "allOf", "anyOf", "oneOf"}
_UNSUPPORTED = frozenset(
    "uniqueItems contains minContains maxContains unevaluatedItems propertyNames "  # noqa: SIM905
    "dependencies dependentRequired dependentSchemas unevaluatedProperties not if then else "
    "$dynamicRef $recursiveRef disallow divisibleBy extends".split()
)
_ASKS_NOTHING = [("uniqueItems", False), ("propertyNames", {"type": "string"})]
_ASKS_NOTHING += [("unevaluatedItems", True), ("unevaluatedProperties", True)]


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_list_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(is_item, value))


# llguidance checks the other keywords' values.
_IS_VALID: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(["items", "additionalProperties"], _is_schema),
    **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], _is_list_of(_is_schema)),
    **dict.fromkeys(
        ["properties", "patternProperties"],
        lambda value: isinstance(value, dict) and all(map(_is_schema, value.values())),
    ),
    **dict.fromkeys(
        ["minItems", "maxItems", "minProperties", "maxProperties"],
        lambda value: type(value) is int and value >= 0,
    ),
    "required": _is_list_of(lambda key: isinstance(key, str)),
    "enum": lambda value: isinstance(value, list),
    "type": lambda value: all(str(name) in TYPES for name in type_names({"type": value})),
}


class Excerpt(NamedTuple):
    """A part of a document, with all that it refers to, as a schema for llguidance."""

    schema: dict[str, Any]
    sources: dict[Path, dict[str, Any]]
    """For each of its keywords' paths, the schema in the document that has that keyword."""


class SchemaDocument:
    """Making one blocks. `tool` is the name of the tool whose parameters these are, if any.

    Each `$ref` is rewritten to name an entry of the root's `$defs`, however it was spelled.
    """

    def __init__(self, schema: Mapping[str, Any], *, strict: bool, tool: str = "") -> None:
        self.root: dict[str, Any] = json.loads(json.dumps(normalize_schema(schema)))
        self.strict = strict
        self.tool = tool
        self.unenforced: dict[str, None] = {}
        """The keywords that were left out, each with its place."""
        self.has_optional_properties = False
        self.needs_llguidance = False
        """Whether llguidance has to compile all of it, to tell whether it can be enforced."""
        self._unproven: set[int] = set()  # the ids of the schemas whose `oneOf` is such a case
        self._places: dict[int, tuple[Path, str]] = {}  # by id: the path, and the base URI
        self._named: dict[tuple[str, str], dict[str, Any]] = {("", ""): self.root}
        self._targets: dict[str, Schema] = {}
        self._target_names: dict[int, str] = {}  # by id
        self._index(self.root, (), "")
        self.expander = Expander(self.target)
        reachable = [*self._check_reachable()]
        if self._targets:
            self.root["$defs"] = self._targets
        for each in reachable:
            if "oneOf" in each and not self.expander.is_exclusive(each):
                # Objects may differ only with the help of an `allOf` around them.
                if strict and self._may_be_object(each):
                    self._unproven.add(id(each))
                    self.needs_llguidance = True
                else:
                    self.report(each, "oneOf")

    def report(self, schema: Mapping[str, Any], keyword: str) -> None:
        path, _ = self._places.get(id(schema), ((), ""))
        place = f" at {'.'.join(map(str, path)):.200}" if path else ""
        self.unenforced[f"{keyword}{place}" + f" in the tool {self.tool}" * bool(self.tool)] = None

    def leave_out(self, schema: dict[str, Any], keyword: str) -> None:
        if keyword in schema:
            del schema[keyword]
            self.report(schema, keyword)
            self.expander = Expander(self.target)
            if keyword == "patternProperties":  # or their keys would be forbidden
                self.leave_out(schema, "additionalProperties")

    def set_defaults(self, keywords: Mapping[str, Any]) -> None:
        """Add those that the root does not have."""
        self.root |= {key: value for key, value in keywords.items() if key not in self.root}
        self.expander = Expander(self.target)

    def excerpt(
        self, schemas: Sequence[Schema], keywords: Collection[str] | None, types: Collection[str]
    ) -> Excerpt:
        """What satisfies all the `schemas`: only their `keywords`, and as `types`, if given.

        It has no `$schema`, as llguidance ignores the keywords that are newer than that draft.
        """
        sources: dict[Path, dict[str, Any]] = {}
        targets: list[Schema] = []
        numbers: dict[int, int] = {}

        def copy(schema: Schema, path: Path, kept: Collection[str] = _KEYWORDS) -> Schema:
            if isinstance(schema, bool):
                return schema
            result = {}
            for keyword in filter(kept.__contains__, schema):
                is_proven = keyword == "oneOf" and id(schema) not in self._unproven
                name = "anyOf" if is_proven and "anyOf" not in schema else keyword
                sources[*path, name] = schema
                result[name] = copy_value(schema, keyword, (*path, name))
            return result

        def copy_value(schema: dict[str, Any], keyword: str, path: Path) -> Any:
            match keyword, schema[keyword]:
                case "$ref", _:
                    if id(target := self.target(schema)) not in numbers:
                        numbers[id(target)] = len(targets)
                        targets.append(target)
                    return f"#/$defs/{numbers[id(target)]}"
                case "items" | "additionalProperties", inner:
                    return copy(inner, path)
                case "properties" | "patternProperties", named:
                    return {name: copy(inner, (*path, name)) for name, inner in named.items()}
                case "allOf" | "anyOf" | "oneOf" | "prefixItems", listed:
                    return [copy(inner, (*path, i)) for i, inner in enumerate(listed)]
            return schema[keyword]

        kept = set(keywords or _KEYWORDS).difference(["type"] if types else [])
        members = [copy(each, ("allOf", i), kept) for i, each in enumerate(schemas or [{}])]
        for member in members:
            if types and isinstance(member, dict):  # on each: only a string's `format` is checked
                member["type"] = sorted(types)
        # `targets` grows while this reads it.
        defined = {str(i): copy(each, ("$defs", str(i))) for i, each in enumerate(targets)}
        return Excerpt({"allOf": members, **({"$defs": defined} if defined else {})}, sources)

    def target(self, schema: dict[str, Any]) -> Schema:
        """What its `$ref` names."""
        return self._targets[schema["$ref"].removeprefix("#/$defs/")]

    def _may_be_object(self, schema: dict[str, Any]) -> bool:
        with suppress(TooComplexError):
            return any("object" in each.types for each in self.expander.all_of([schema]))
        return True

    def _index(self, schema: Any, path: Path, base: str) -> None:
        """Note where it and its subschemas are, and the names that a `$ref` may give them."""
        if not isinstance(schema, dict) or id(schema) in self._places:
            return
        name = schema.get("id" if "draft-04" in str(self.root.get("$schema")) else "$id")
        uri, _, anchor = name.partition("#") if isinstance(name, str) else ("", "", "")
        if uri:
            with suppress(ValueError):
                base = urljoin(base, uri)
                self._named.setdefault((base, ""), schema)
        if anchor := schema.get("$anchor", anchor):
            self._named[base, str(anchor)] = schema
        self._places[id(schema)] = path, base
        for steps, inner in subschemas(schema):
            self._index(inner, path + steps, base)

    def _resolve(self, schema: dict[str, Any]) -> bool:
        """Whether its `$ref` names a schema in this document."""
        uri, _, fragment = str(schema["$ref"]).partition("#")
        _, base = self._places[id(schema)]
        anchor, *pointer = unquote(fragment).split("/")
        steps = [step.replace("~1", "/").replace("~0", "~") for step in pointer]
        try:
            target: Any = self._named[urljoin(base, uri) if uri else base, anchor]
            path, base = self._places[id(target)]
            for step in steps:
                target = target[int(step) if isinstance(target, list) else step]
        except (LookupError, TypeError, ValueError):
            return False
        self._index(target, (*path, *steps), base)  # it may be under an unknown keyword
        name = self._target_names.setdefault(id(target), str(len(self._targets)))
        self._targets[name], schema["$ref"] = target, f"#/$defs/{name}"
        return _is_schema(target)

    def _check_reachable(self) -> Iterator[dict[str, Any]]:
        """Leave out what is unsupported or malformed, in each schema that applies to some value."""
        found: list[Schema] = [self.root]
        seen = set()
        for schema in found:  # it grows meanwhile, as recursion would limit a chain of `$ref`s
            if isinstance(schema, bool) or id(schema) in seen:
                continue
            seen.add(id(schema))
            for keyword, value in [*schema.items()]:
                if (keyword, value) in _ASKS_NOTHING:
                    del schema[keyword]
                elif (
                    keyword in _UNSUPPORTED
                    or (keyword in _IS_VALID and not _IS_VALID[keyword](value))
                    or (keyword == "$ref" and not self._resolve(schema))
                ):
                    self.leave_out(schema, keyword)
            found += [inner for steps, inner in subschemas(schema) if steps[0] in _KEYWORDS]
            found += [self.target(schema)] if "$ref" in schema else []
            if schema.get("properties", {}).keys() - set(schema.get("required", ())):
                self.has_optional_properties = True
            yield schema
