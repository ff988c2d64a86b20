"""Writes the grammar of the JSON that fits a schema, with its optional properties in any order.

llguidance holds properties to the schema's order, so a model that skips one can never write it.
Objects and arrays are therefore written here. Strings, numbers and rare keywords are left to it.
So is a strict schema whose `oneOf` is exclusive only through an `allOf` around it.
"""

import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tercet_engine.grammar.alternatives import (
    OWN_KEYWORDS,
    SCALAR_KEYWORDS,
    Alternative,
    Schema,
    TooComplexError,
)
from tercet_engine.grammar.document import Excerpt, SchemaDocument
from tercet_engine.grammar.json_strings import CHARACTERS, quoted_matches
from tercet_engine.grammar.members import in_any_order, is_wide
from tercet_engine.grammar.rules import JSON_SPACE, Rules

_KEY = f'/"{CHARACTERS}"/'
_CONTAINERS = frozenset(["array", "object"])
_ENDLESS = 2**24  # no reply has nearly so many items


class _Pattern(NamedTuple):
    """An entry of the `patternProperties` of `owner`."""

    keys: str
    values: Schema
    owner: dict[str, Any]


class JsonWriter:
    def __init__(self, rules: Rules, document: SchemaDocument) -> None:
        self.document = document
        self.excerpts: list[Excerpt] = []
        """The parts of the document that llguidance is given, and may refuse."""
        self._rules = rules
        self._leaves_all_to_llguidance = document.needs_llguidance
        self._names: dict[tuple[int, ...], str | None] = {}  # by the ids of their schemas
        self._unwritten: list[tuple[str, Alternative]] = []
        self._comma = rules.lexeme(f'/{JSON_SPACE}/? "," /{JSON_SPACE}/?')
        self._colon = rules.lexeme(f'/{JSON_SPACE}/? ":" /{JSON_SPACE}/?')

    def whole(self) -> str:
        document = self.document
        if document.strict and not document.has_optional_properties:
            return self._by_llguidance([document.root])
        return self.of(document.root)

    def of(self, schema: Schema) -> str:
        """`schema` is one of the document's own."""
        try:
            if not self._leaves_all_to_llguidance and (value := self._value([schema])):
                while self._unwritten:  # not by recursion, which would limit a chain of `$ref`s
                    name, alternative = self._unwritten.pop()
                    self._rules.define(name, self._body(alternative))
                return value
        except TooComplexError:
            self._leaves_all_to_llguidance = True
        return self._by_llguidance([schema])

    def _value(self, schemas: Sequence[Schema]) -> str | None:
        """None if it is plain that no value satisfies them all."""
        names = dict.fromkeys(filter(None, map(self._name, self.document.expander.all_of(schemas))))
        return self._rules.rule(" | ".join(names)) if len(names) > 1 else next(iter(names), None)

    def _name(self, alternative: Alternative) -> str | None:
        if (key := tuple(map(id, alternative.schemas))) not in self._names:
            self._names[key] = self._new_name(alternative)
        return self._names[key]

    def _new_name(self, alternative: Alternative) -> str | None:
        schemas, types, values = alternative
        if values is not None:
            return self._by_llguidance(schemas, OWN_KEYWORDS, types)
        if types.isdisjoint(_CONTAINERS):
            return self._scalar(alternative)
        if types == {"object"} and self.document.expander.requires_the_impossible(alternative):
            return None
        self._unwritten.append((name := self._rules.declare(), alternative))
        return name

    def _body(self, alternative: Alternative) -> str:
        types = alternative.types
        options = [self._scalar(alternative) if types - _CONTAINERS else None]
        options.append(self._array(alternative) if "array" in types else None)
        options.append(self._object(alternative) if "object" in types else None)
        if not any(options):
            raise TooComplexError  # the rules that use it would lead a reply into a dead end
        return " | ".join(filter(None, options))

    def _scalar(self, alternative: Alternative) -> str:
        types = alternative.types - _CONTAINERS
        return self._by_llguidance(alternative.schemas, SCALAR_KEYWORDS, types)

    def _array(self, alternative: Alternative) -> str | None:
        least = max(alternative.stated("minItems"), default=0)
        most = min([*alternative.stated("maxItems"), _ENDLESS])
        listed = max(map(len, alternative.stated("prefixItems")), default=0)
        items = []  # those with a schema of their own, and then one for the rest
        for index in range(min(listed + 1, most)):
            if not (item := self._value([_item(each, index) for each in alternative.schemas])):
                most = index
                break
            items.append(item)
        if least > most:
            return None
        opening, closing = self._brackets("[]")
        empty = [] if least else [f'{opening} "]"']
        if not items:
            return empty[0]
        rest = _repeated(f"{self._comma} {items[-1]}", least - len(items), most - len(items))
        for index in reversed(range(1, len(items))):
            optional = "?" if index >= least else ""
            rest = self._rules.rule(f"({self._comma} {items[index]} {rest}){optional}")
        return " | ".join([*empty, f"{opening} {items[0]} {rest} {closing}"])

    def _object(self, alternative: Alternative) -> str | None:
        properties = self.document.expander.properties(alternative)
        required = alternative.required()
        least = max(alternative.stated("minProperties"), default=0)
        most = min([*alternative.stated("maxProperties"), _ENDLESS])
        is_counted = least > max(len(required), 1) or most < _ENDLESS
        patterns = [
            _Pattern(self._matches(schema, pattern), its, schema)
            for schema in alternative.schemas
            for pattern, its in schema.get("patternProperties", {}).items()
        ]
        if (is_counted and (properties or most < max(least, 1))) or len(patterns) > 1:
            return self._by_llguidance(alternative.schemas, OWN_KEYWORDS, ["object"])
        pattern, members = next(iter(patterns), None), {}
        for key, schemas in properties.items():
            if member := self._member(_quoted(key), schemas, pattern, key):
                members[key] = member
            elif key in required:
                return None
        if not self.document.strict and is_wide(members, required):
            self.document.report(alternative.schemas[-1], "distinct keys")
        unlisted = f"{_KEY} & ~({' | '.join(map(_quoted, properties))})" if properties else _KEY
        other = self._member(unlisted, alternative.additional_properties(), pattern, None)
        opening, closing = self._brackets("{}")
        options = [] if required or least else [f'{opening} "}}"']
        if other and is_counted:
            more = _repeated(f"{self._comma} {other}", least - 1, most - 1)
            options.append(f"{opening} {other} {more} {closing}")
        elif listed := in_any_order(
            self._rules, members, required, other, self._comma, closing, strict=self.document.strict
        ):
            options.append(f"{opening} {listed}")
        return " | ".join(options) or None

    def _member(
        self, key: str, schemas: list[Schema], pattern: _Pattern | None, name: str | None
    ) -> str | None:
        """`key` is a terminal for the listed `name`, or if that is None, for all that are not."""
        if pattern is None:
            if not (value := self._value(schemas)):
                return None
            return f"{key if name is not None else self._rules.lexeme(key)} {self._colon} {value}"
        # The lexer decides whether a key matches, as a client's regex could hang Python's.
        is_listed = name in pattern.owner.get("properties", {})
        otherwise = is_listed or pattern.owner.get("additionalProperties", True)
        options = [
            self._member(f"{key} & {pattern.keys}", [*schemas, pattern.values], None, None),
            self._member(f"{key} & ~{pattern.keys}", [*schemas, otherwise], None, None),
        ]
        return self._rules.rule(" | ".join(filter(None, options))) if any(options) else None

    def _matches(self, owner: dict[str, Any], pattern: str) -> str:
        # In case the grammar fails, so that this pattern is tried alone.
        excerpt = {"patternProperties": {pattern: True}}
        self.excerpts.append(Excerpt(excerpt, {("patternProperties",): owner}))
        return self._rules.lexeme(quoted_matches(pattern))

    def _brackets(self, pair: str) -> tuple[str, str]:
        # The lexer is greedy: with its whitespace, a bracket would rule out an excerpt's own.
        opening = self._rules.rule(f'"{pair[0]}" /{JSON_SPACE}/?')
        return opening, self._rules.lexeme(f'/{JSON_SPACE}/? "{pair[1]}"')

    def _by_llguidance(
        self,
        schemas: Sequence[Schema],
        keywords: Collection[str] | None = None,
        types: Collection[str] = (),
    ) -> str:
        self.excerpts.append(excerpt := self.document.excerpt(schemas, keywords, types))
        # With whitespace on, llguidance allows some before a value that several excerpts may match.
        is_scalar = bool(types) and _CONTAINERS.isdisjoint(types)
        return self._rules.json(excerpt.schema, whitespace=not is_scalar)


def _repeated(text: str, least: int, most: int) -> str:
    if not most:
        return '""'
    return f"({text}){{{max(least, 0)},{most if most < _ENDLESS // 2 else ''}}}"


def _item(schema: dict[str, Any], index: int) -> Any:
    listed = schema.get("prefixItems", [])
    return listed[index] if index < len(listed) else schema.get("items", True)


def _quoted(key: str) -> str:
    """A Lark string for the key in its quotes."""
    return json.dumps(json.dumps(key, ensure_ascii=False))
