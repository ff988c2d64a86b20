"""Writes the grammar of a tool's arguments: as JSON, as XML or as keywords.

An XML string cannot hold its closing tag with the format's own whitespace, and holds any tag only
spelled out. One with a `pattern` or a `format` is written in JSON's quotes. Keywords about all the
arguments together, such as a top-level `anyOf`, can be enforced only in JSON.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from tercet_engine.formats.literals import to_json
from tercet_engine.formats.markup import KEY, WORD
from tercet_engine.formats.tool_calls import KeywordArguments, ToolCallFormat, XmlArguments
from tercet_engine.formats.tools import Tool
from tercet_engine.formats.xml_arguments import ArgumentType, argument_type
from tercet_engine.grammar.alternatives import TooComplexError
from tercet_engine.grammar.json_strings import json_escaped
from tercet_engine.grammar.json_values import JsonWriter
from tercet_engine.grammar.members import in_any_order, is_wide
from tercet_engine.grammar.rules import ANYTHING, Rules
from tercet_engine.types.errors import InvalidRequestError

_OBJECT_KEYWORDS = frozenset(  # keywords that cannot be enforced one argument at a time
    "$ref allOf anyOf const dependencies dependentRequired dependentSchemas enum if "  # noqa: SIM905
    "maxProperties minProperties not oneOf patternProperties propertyNames".split()
)
_ANNOTATIONS = {"type", "title", "description", "default", "examples"}
_MERGED = ("properties", "required", "additionalProperties", "items", "minItems")
_MAX_DEPTH = 4  # a schema may be recursive
_BARE_KEY = "/[A-Za-z0-9_-]+/"
_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?/"
_PYTHON_DICT = KeywordArguments("{}", ": ")
_PYTHON_STRING = r"""/"([^"\\]|\\["\\nrt])*"|'([^'\\]|\\['\\nrt])*'/"""
_PYTHON_WORDS = {"boolean": '"True" | "False" | "true" | "false"', "null": '"None" | "null"'}


class ArgumentWriter:
    """`values` writes JSON for the tool's parameters."""

    def __init__(
        self, rules: Rules, call_format: ToolCallFormat, tool: Tool, values: JsonWriter
    ) -> None:
        self._rules = rules
        self._format = call_format
        self._tool = tool
        self._values = values
        self._root = values.document.root
        self._objects: dict[tuple[object, ...], str] = {}  # many `$ref`s may name one

    def write(self) -> str:
        match self._format.arguments:
            case XmlArguments() as xml:
                return self._xml(xml)
            case KeywordArguments() as keywords:
                return self._keywords(keywords)
        stated, root = self._tool.parameters, self._root
        if self._tool.grammar:
            [key] = stated["properties"]
            opening = json.dumps(f"{{{to_json(key)}:")
            return f'{opening} " "? {self._json_string()} "}}"'
        # Forbid unlisted arguments by default, or the model invents some.
        listed = "properties" in root or not stated
        defaults: dict[str, Any] = {"type": "object"}
        if listed and _OBJECT_KEYWORDS.isdisjoint(stated) and not _unlisted_but_required(root):
            defaults["additionalProperties"] = False
        self._values.document.set_defaults(defaults)
        return self._values.whole()

    def _xml(self, xml: XmlArguments) -> str:
        rules, tool, (schema, is_open) = self._rules, self._tool, self._by_argument()
        # A value may hold its closing tag, unless more markup follows that.
        nexts = xml.separator + xml.before, self._format.last, self._format.between or ""
        starts = sorted({json.dumps(text.lstrip()[0]) for text in nexts if text.strip()})
        until = partial(rules.until, then=rf"/\s*/ ({' | '.join(starts)})")

        # The lexer never backs up, so an unlisted name must not begin inside a listed one's lexeme.
        shared, before = (rules.literal(xml.before), "") if is_open else ("", xml.before)

        def argument(key: str, its: Any) -> str:
            opening, after = before + key + xml.middle, xml.after.replace(KEY, key)
            as_json = before + key + (xml.json_middle or xml.middle)
            kind = argument_type(its, self._root)
            if tool.grammar:
                return f"{rules.literal(opening)} {rules.lark(tool.grammar)} {rules.literal(after)}"
            nulls = [as_json + word + after for word in ("null", "None") if "null" in kind.types]
            if kind.choices:
                return rules.one_of([*(opening + text + after for text in kind.choices), *nulls])
            if kind.any_string and not nulls:
                return until(after, opening, _length_of(kind))
            if _takes_any_text(kind):
                return f"{rules.one_of([opening, as_json])} {until(after)}"
            if kind.any_string:
                return f"{until(after, opening, _length_of(kind))} | {rules.one_of(nulls)}"
            value = self._python_or_json(its)
            return f"{rules.literal(as_json)} {value} {rules.literal(after)}"

        other = None
        if is_open:
            name = self._other_name(schema, r'/[^<>"\n]+/')
            middles = rules.one_of([xml.middle, xml.json_middle or xml.middle])
            value = until(xml.after.replace(KEY, WORD))
            other = f"{shared} {name} {middles} {value}"
        listed = {
            key: f"{shared} {rules.rule(argument(key, its))}"
            for key, its in _properties(schema).items()
        }
        return self._arguments(listed, schema, other, rules.literal(xml.separator))

    def _keywords(self, syntax: KeywordArguments) -> str:
        (schema, is_open), grammar = self._by_argument(), self._tool.grammar
        if not grammar:
            return self._object(schema, syntax, is_open=is_open)
        [key], quote = self._tool.parameters["properties"], self._rules.literal(syntax.quote)
        value = f"{quote} {self._rules.lark(grammar)} {quote}"
        opening, closing = json.dumps(syntax.brackets[0] + key + syntax.assign), syntax.brackets[1]
        return f'{opening} {value if syntax.quote else self._json_string()} "{closing}"'

    def _object(
        self, schema: Mapping[str, Any], syntax: KeywordArguments, depth: int = 0, *, is_open: bool
    ) -> str:
        same = id(schema.get("properties")), id(schema.get("required")), syntax, depth, is_open
        if same in self._objects:
            return self._objects[same]
        listed = {
            key: f"{_key(key, syntax)} {self._value(its, syntax, depth)}"
            for key, its in _properties(schema).items()
        }
        other = None
        if is_open and syntax is not _PYTHON_DICT:
            name = self._other_name(schema, _BARE_KEY)
            other = f"{name} {json.dumps(syntax.assign)} {self._any_value(syntax)}"
        members = self._arguments(listed, schema, other, json.dumps(syntax.separator))
        opening, closing = syntax.brackets[0], syntax.brackets[1]
        self._objects[same] = self._rules.rule(f'"{opening}" {members} "{closing}"')
        return self._objects[same]

    def _value(self, schema: Any, syntax: KeywordArguments, depth: int = 0) -> str:
        """In the format's own syntax if the schema is plain. The parser also takes JSON."""
        kind = argument_type(schema, self._root)
        may_be_own = depth < _MAX_DEPTH and (kind.any_string or not self._is_merged(schema))
        own = [self._own_syntax(kind, syntax, depth)] if may_be_own else []
        own += [_PYTHON_WORDS["null"]] * ("null" in kind.types)
        # JSON's strings begin as Python's do, and the lexer cannot follow both.
        is_whole = own and own[0] and (kind.any_string or kind.choices or not kind.types)
        options = own if is_whole else [*own, self._values.of(schema)]
        return self._rules.rule(" | ".join(filter(None, options)))

    def _is_merged(self, schema: Any) -> bool:
        """Whether a keyword is both beside and behind a `$ref`, as `ArgumentType` shows one."""
        with suppress(TooComplexError):
            alternatives = self._values.document.expander.all_of([schema])
            return any(len(each.stated(key)) > 1 for each in alternatives for key in _MERGED)
        return True

    def _own_syntax(self, kind: ArgumentType, syntax: KeywordArguments, depth: int) -> str | None:
        rules, types = self._rules, kind.types - {"null"}
        if kind.any_string and syntax.quote:
            return rules.until(syntax.quote, syntax.quote, _length_of(kind))
        if kind.any_string:
            return _PYTHON_STRING if _length_of(kind) == ANYTHING else None
        if kind.choices and syntax.quote:
            return rules.one_of(syntax.quote + choice + syntax.quote for choice in kind.choices)
        if kind.choices:
            spellings = [*map(to_json, kind.choices), *map(repr, kind.choices)]
            return " | ".join(map(json.dumps, spellings))
        if len(kind.branches) != 1:
            return None
        keywords = (schema := kind.branches[0]).keys() - _ANNOTATIONS
        if not (types or keywords):
            return self._any_value(syntax)
        if types == {"boolean"} and not keywords:
            return _PYTHON_WORDS["boolean"]
        is_counted = keywords <= {"items", "minItems"} and schema.get("minItems") in (None, 0, 1)
        if types == {"array"} and is_counted:
            item = self._value(schema.get("items", True), syntax, depth + 1)
            items = f"({item} ({json.dumps(syntax.separator)} {item})*)"
            return f'"[" {items}{"" if schema.get("minItems") else "?"} "]"'
        is_plain = keywords <= {"properties", "required", "additionalProperties"}
        is_open = schema.get("additionalProperties", not keywords) if is_plain else None
        if types == {"object"} and isinstance(is_open, bool):
            nested = syntax if syntax.quote else _PYTHON_DICT
            return self._object(schema, nested, depth + 1, is_open=is_open)
        return None

    def _any_value(self, syntax: KeywordArguments) -> str:
        rules, comma = self._rules, '"," " "?'
        text = rules.until(syntax.quote, syntax.quote) if syntax.quote else _PYTHON_STRING
        key = f'({text} | {_BARE_KEY}) ":" " "?' if syntax.quote else f'{text} ":" " "?'

        def body(value: str) -> str:
            array = f'"[" ({value} ({comma} {value})*)? "]"'
            members = f'"{{" ({key} {value} ({comma} {key} {value})*)? "}}"'
            return " | ".join([text, _NUMBER, *_PYTHON_WORDS.values(), array, members])

        return rules.recursive(body)

    def _python_or_json(self, schema: Any) -> str:
        """Many templates print a value with `str`, so that is what their models write."""
        if "string" in (types := argument_type(schema, self._root).types) or not types:
            return self._values.of(schema)
        return self._value(schema, _PYTHON_DICT)

    def _by_argument(self) -> tuple[Mapping[str, Any], bool]:
        """Its schema, for a format that lists arguments, and whether it takes unlisted ones."""
        document, schema, stated = self._values.document, self._root, {*self._tool.parameters}
        if isinstance(target := "$ref" in schema and document.target(schema), dict):
            schema, stated = target | schema, stated - {"$ref"} | target.keys()
            stated |= {"$ref"} if self._is_merged(self._root) else set()
        unenforceable = sorted(_OBJECT_KEYWORDS & stated)
        others = schema.get("additionalProperties", bool(schema) and "properties" not in schema)
        if isinstance(others, dict) and others and not document.strict:
            unenforceable.append("additionalProperties")
        for keyword in unenforceable:
            document.report(self._root, keyword)
        return schema, not document.strict and (bool(unenforceable) or others is not False)

    def _arguments(
        self,
        listed: Mapping[str, str],
        schema: Mapping[str, Any],
        other: str | None,
        separator: str,
    ) -> str:
        required = set(schema.get("required", ()))
        if self._format.sorts_arguments:
            listed = dict(sorted(listed.items()))
        if not (strict := self._tool.strict) and is_wide(listed, required):
            self._values.document.report(schema, "distinct keys")
        some = in_any_order(self._rules, listed, required, other, separator, strict=strict)
        return self._rules.rule(" | ".join(filter(None, [some, None if required else '""'])))

    def _other_name(self, schema: Mapping[str, Any], pattern: str) -> str:
        taken = " | ".join(map(json.dumps, _properties(schema)))
        return self._rules.lexeme(f"{pattern} & ~({taken})" if taken else pattern)

    def _json_string(self) -> str:
        tool = self._tool
        try:
            return rf'"\"" {self._rules.lark(json_escaped(tool.grammar or ""))} "\""'
        except ValueError as error:
            problem = f"the grammar of {tool.name} has {error}, which cannot be enforced in this"
            raise InvalidRequestError(f"{problem} model's format of calls", "tools") from None


def _length_of(kind: ArgumentType) -> str:
    """A regex for the strings of a length that some branch allows."""
    bounds = [(each.get("minLength", 0), each.get("maxLength", "")) for each in kind.branches]
    if (0, "") in bounds:
        return ANYTHING
    return f"/(?s:{'|'.join(f'.{{{least},{most}}}' for least, most in bounds)})/"


def _takes_any_text(kind: ArgumentType) -> bool:
    """Whether any bare text is valid: as a string, or as the value that it spells."""
    is_plain = all(branch.keys() <= _ANNOTATIONS for branch in kind.branches)
    return (
        is_plain
        and kind.types <= {"string", "integer", "number", "boolean", "null"}
        and ("string" in kind.types or not kind.types)
    )


def _key(key: str, syntax: KeywordArguments) -> str:
    if syntax is not _PYTHON_DICT:
        return json.dumps(key + syntax.assign)
    return f'{json.dumps(repr(key))} ": "'


def _properties(schema: Mapping[str, Any]) -> dict[str, Any]:
    return {**schema.get("properties", {}), **_unlisted_but_required(schema)}


def _unlisted_but_required(schema: Mapping[str, Any]) -> dict[str, Any]:
    required, listed = schema.get("required", ()), schema.get("properties", {})
    return {key: schema.get("additionalProperties", True) for key in required if key not in listed}
