"""Writes the grammar of a tool's arguments: as JSON, as XML or as keywords."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tercet_engine.formats.literals import to_json
from tercet_engine.formats.markup import KEY, WORD
from tercet_engine.formats.tool_calls import KeywordArguments, ToolCallFormat, XmlArguments
from tercet_engine.formats.xml_arguments import ArgumentType, argument_type
from tercet_engine.grammar.json_strings import json_escaped
from tercet_engine.grammar.rules import ANYTHING, Rules
from tercet_engine.types.errors import InvalidRequestError
from tercet_engine.types.tools import Tool

_DEFINITIONS = ("$defs", "definitions")
_OBJECT_KEYWORDS = frozenset(  # keywords that cannot be enforced one argument at a time
    "$ref allOf anyOf const dependencies dependentRequired dependentSchemas enum if "  # noqa: SIM905
    "maxProperties minProperties not oneOf patternProperties propertyNames".split()
)
_ANNOTATIONS = {"type", "title", "description", "default", "examples"}
_SIBLING = '"$ref": "#/properties/'
_MAX_DEPTH = 4  # a schema may be recursive
_BARE_KEY = "/[A-Za-z0-9_-]+/"
_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?/"
_PYTHON_DICT = KeywordArguments("{}", ": ")
_PYTHON_STRING = r"""/"([^"\\]|\\["\\nrt])*"|'([^'\\]|\\['\\nrt])*'/"""
_PYTHON_WORDS = {"boolean": '"True" | "False" | "true" | "false"', "null": '"None" | "null"'}


class ArgumentWriter:
    def __init__(self, rules: Rules, call_format: ToolCallFormat) -> None:
        self.left_out: list[str] = []
        self._rules = rules
        self._format = call_format
        self._any_values: dict[KeywordArguments, str] = {}

    def of(self, tool: Tool) -> str:
        match self._format.arguments:
            case XmlArguments() as xml:
                return self._xml(tool, xml)
            case KeywordArguments() as keywords:
                return self._keywords(tool, keywords)
        if tool.grammar:
            [key] = tool.parameters["properties"]
            opening = json.dumps(f"{{{to_json(key)}:")
            return f'{opening} " "? {self._json_string(tool)} "}}"'
        schema = {"type": "object", **tool.parameters}
        # Forbid unlisted arguments by default, or the model invents some.
        listed = "properties" in schema or not tool.parameters
        if listed and _OBJECT_KEYWORDS.isdisjoint(schema) and not _unlisted_but_required(schema):
            schema.setdefault("additionalProperties", False)
        return self._rules.json(schema)

    def _xml(self, tool: Tool, xml: XmlArguments) -> str:
        rules, (schema, is_open) = self._rules, self._by_argument(tool)
        # A value may hold its closing tag, unless more markup follows that.
        nexts = xml.separator + xml.before, self._format.last, self._format.between or ""
        starts = sorted({json.dumps(text.lstrip()[0]) for text in nexts if text.strip()})
        until = partial(rules.until, then=rf"/\s*/ ({' | '.join(starts)})")

        def argument(key: str, its: Any) -> str:
            opening, after = xml.before + key + xml.middle, xml.after.replace(KEY, key)
            as_json = xml.before + key + (xml.json_middle or xml.middle)
            kind = argument_type(its, schema)
            if tool.grammar:
                return f"{rules.literal(opening)} {rules.lark(tool.grammar)} {rules.literal(after)}"
            nulls = [as_json + word + after for word in ("null", "None") if "null" in kind.types]
            if kind.choices:
                return rules.one_of([*(opening + text + after for text in kind.choices), *nulls])
            if kind.any_string and not nulls:
                return until(after, opening, _length_of(kind))
            if _takes_any_text(kind):
                return f"{rules.one_of({opening: None, as_json: None})} {until(after)}"
            if kind.any_string:
                return f"{until(after, opening, _length_of(kind))} | {rules.one_of(nulls)}"
            value = self._python_or_json(its, schema)
            return f"{rules.literal(as_json)} {value} {rules.literal(after)}"

        other = None
        if is_open:
            name = self._other_name(schema, r'/[^<>"\n]+/')
            middles = rules.one_of({xml.middle: None, xml.json_middle or xml.middle: None})
            value = until(xml.after.replace(KEY, WORD))
            other = f"{rules.literal(xml.before)} {name} {middles} {value}"
        listed = {key: argument(key, its) for key, its in _properties(schema).items()}
        return self._in_order(listed, schema, other, rules.literal(xml.separator))

    def _keywords(self, tool: Tool, syntax: KeywordArguments) -> str:
        schema, is_open = self._by_argument(tool)
        if not tool.grammar:
            return self._object(schema, schema, syntax, is_open=is_open)
        [key], quote = schema["properties"], self._rules.literal(syntax.quote)
        value = f"{quote} {self._rules.lark(tool.grammar)} {quote}"
        opening, closing = json.dumps(syntax.brackets[0] + key + syntax.assign), syntax.brackets[1]
        return f'{opening} {value if syntax.quote else self._json_string(tool)} "{closing}"'

    def _object(
        self,
        schema: Mapping[str, Any],
        root: Mapping[str, Any],
        syntax: KeywordArguments,
        depth: int = 0,
        *,
        is_open: bool,
    ) -> str:
        listed = {
            key: f"{_key(key, syntax)} {self._value(its, root, syntax, depth)}"
            for key, its in _properties(schema).items()
        }
        other = None
        if is_open and syntax is not _PYTHON_DICT:
            name = self._other_name(schema, _BARE_KEY)
            other = f"{name} {json.dumps(syntax.assign)} {self._any_value(syntax)}"
        members = self._in_order(listed, schema, other, json.dumps(syntax.separator))
        return f'"{syntax.brackets[0]}" {members} "{syntax.brackets[1]}"'

    def _value(
        self, schema: Any, root: Mapping[str, Any], syntax: KeywordArguments, depth: int = 0
    ) -> str:
        """In the format's own syntax if the schema is plain. The parser also takes JSON."""
        kind = argument_type(schema, root)
        own = [self._own_syntax(kind, root, syntax, depth)] if depth < _MAX_DEPTH else []
        own += [_PYTHON_WORDS["null"]] * ("null" in kind.types)
        # JSON's strings begin as Python's do, and the lexer cannot follow both.
        is_whole = own and own[0] and (kind.any_string or kind.choices or not kind.types)
        return self._rules.rule(
            " | ".join(filter(None, own if is_whole else [*own, self._json(schema, root)]))
        )

    def _own_syntax(
        self, kind: ArgumentType, root: Mapping[str, Any], syntax: KeywordArguments, depth: int
    ) -> str | None:
        rules, types = self._rules, kind.types - {"null"}
        if kind.any_string and syntax.quote:
            return rules.until(syntax.quote, syntax.quote, _length_of(kind))
        if kind.any_string:
            return _PYTHON_STRING if _length_of(kind) == ANYTHING else None
        if kind.choices and syntax.quote:
            return rules.one_of(syntax.quote + choice + syntax.quote for choice in kind.choices)
        if kind.choices:
            return " | ".join(
                map(json.dumps, [*map(to_json, kind.choices), *map(repr, kind.choices)])
            )
        if len(kind.branches) != 1:
            return None
        keywords = (schema := kind.branches[0]).keys() - _ANNOTATIONS
        if not (types or keywords):
            return self._any_value(syntax)
        if types == {"boolean"} and not keywords:
            return _PYTHON_WORDS["boolean"]
        is_counted = keywords <= {"items", "minItems"} and schema.get("minItems") in (None, 0, 1)
        if types == {"array"} and is_counted:
            item = self._value(schema.get("items", {}), root, syntax, depth + 1)
            items = f"({item} ({json.dumps(syntax.separator)} {item})*)"
            return f'"[" {items}{"" if schema.get("minItems") else "?"} "]"'
        is_plain = keywords <= {"properties", "required", "additionalProperties"}
        is_open = schema.get("additionalProperties", not keywords) if is_plain else None
        if types == {"object"} and isinstance(is_open, bool):
            nested = syntax if syntax.quote else _PYTHON_DICT
            return self._object(schema, root, nested, depth + 1, is_open=is_open)
        return None

    def _any_value(self, syntax: KeywordArguments) -> str:
        rules, comma = self._rules, '"," " "?'
        if syntax not in self._any_values:
            text = rules.until(syntax.quote, syntax.quote) if syntax.quote else _PYTHON_STRING
            key = f'({text} | {_BARE_KEY}) ":" " "?' if syntax.quote else f'{text} ":" " "?'
            self._any_values[syntax] = rules.recursive(
                lambda it: " | ".join(
                    [
                        *(text, _NUMBER, *_PYTHON_WORDS.values()),
                        f'"[" ({it} ({comma} {it})*)? "]"',
                        f'"{{" ({key} {it} ({comma} {key} {it})*)? "}}"',
                    ]
                )
            )
        return self._any_values[syntax]

    def _python_or_json(self, schema: Any, root: Mapping[str, Any]) -> str:
        """Many templates print a value with `str`, so that is what their models write."""
        if "string" in (types := argument_type(schema, root).types) or not types:
            return self._json(schema, root)
        return self._value(schema, root, _PYTHON_DICT)

    def _by_argument(self, tool: Tool) -> tuple[Mapping[str, Any], bool]:
        """Its schema, for a format that lists arguments, and whether it takes unlisted ones."""
        schema = dict(tool.parameters)
        kind, _, name = str(schema.get("$ref")).removeprefix("#/").partition("/")
        if kind in _DEFINITIONS and isinstance(target := schema.get(kind, {}).get(name), dict):
            del schema["$ref"]
            schema = target | schema
        others = schema.get("additionalProperties", bool(schema) and "properties" not in schema)
        unenforceable = sorted(_OBJECT_KEYWORDS.intersection(schema))
        if '"$ref": "#"' in (text := json.dumps(schema)):
            unenforceable.append("a reference to '#'")
            schema = json.loads(text.replace('"$ref": "#"', '"type": "object"'))
        if unenforceable and tool.strict:
            raise InvalidRequestError(
                f"the strict tool {tool.name} has {unenforceable[0]} in its parameters, "
                "which cannot be enforced in this model's format of calls",
                "tools",
            )
        if tool.strict:
            return schema, False
        if isinstance(others, dict) and others:
            unenforceable.append("additionalProperties")
        self.left_out += [f"{keyword} in the tool {tool.name}" for keyword in unenforceable]
        return schema, bool(unenforceable) or others is not False

    def _in_order(
        self,
        listed: Mapping[str, str],
        schema: Mapping[str, Any],
        other: str | None,
        separator: str,
    ) -> str:
        """The listed arguments, of which some are optional, and then any number of others."""
        rule, required = self._rules.rule, schema.get("required", ())
        rest = rule(f"({separator} {other})*" if other else '""')  # after an argument
        start = rule(f"({other} {rest})?") if other else rest
        for key in reversed(sorted(listed) if self._format.sorts_arguments else [*listed]):
            argument, optional = rule(listed[key]), key not in required
            start = rule(f"{argument} {rest}" + f" | {start}" * optional)
            rest = rule(f"({separator} {argument}){'?' * optional} {rest}")
        return start

    def _other_name(self, schema: Mapping[str, Any], pattern: str) -> str:
        taken = (f" & ~{json.dumps(key)}" for key in _properties(schema))
        return self._rules.lexeme(pattern + "".join(taken))

    def _json(self, schema: Any, root: Mapping[str, Any]) -> str:
        definitions = {key: root[key] for key in _DEFINITIONS if key in root}
        whole = {"allOf": [schema], **definitions}
        if _SIBLING in json.dumps(whole):  # as Zod writes a repeated schema
            whole["$defs"] = {**root.get("$defs", {}), "~": {"properties": root.get("properties")}}
            whole = json.loads(
                json.dumps(whole).replace(_SIBLING, '"$ref": "#/$defs/~0/properties/')
            )
        return self._rules.json(whole)

    def _json_string(self, tool: Tool) -> str:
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
    required: Sequence[str] = schema.get("required", ())
    listed = schema.get("properties", {})
    return {key: schema.get("additionalProperties", {}) for key in required if key not in listed}
