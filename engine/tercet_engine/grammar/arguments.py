"""Writes the grammar of a tool's arguments: as JSON, as XML or as keywords."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tercet_engine.formats.literals import to_json
from tercet_engine.formats.markup import KEY, WORD
from tercet_engine.formats.tool_calls import KeywordArguments, ToolCallFormat, XmlArguments
from tercet_engine.formats.xml_arguments import argument_type
from tercet_engine.grammar.json_strings import json_escaped
from tercet_engine.grammar.rules import Rules
from tercet_engine.types.errors import InvalidRequestError
from tercet_engine.types.tools import Tool

_DEFINITIONS = ("$defs", "definitions")
_OBJECT_KEYWORDS = frozenset(  # keywords that cannot be enforced one argument at a time
    "$ref allOf anyOf const dependencies dependentRequired dependentSchemas enum if "  # noqa: SIM905
    "maxProperties minProperties not oneOf patternProperties propertyNames".split()
)
_ANNOTATIONS = {"type", "title", "description", "default", "examples"}
_NO_STRING = {"type": ["number", "boolean", "null", "array", "object"]}
_PYTHON_DICT = KeywordArguments("{}", ": ")
_PYTHON_STRING = r"""/"([^"\\]|\\["\\nrt])*"|'([^'\\]|\\['\\nrt])*'/"""
_PYTHON_WORDS = {"boolean": '"True" | "False" | "true" | "false"', "null": '"None" | "null"'}


class ArgumentWriter:
    def __init__(self, rules: Rules, call_format: ToolCallFormat) -> None:
        self.left_out: list[str] = []
        self._rules = rules
        self._format = call_format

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

        def argument(key: str, its: Any) -> str:
            opening, after = xml.before + key + xml.middle, xml.after.replace(KEY, key)
            kind = argument_type(its, schema)
            if tool.grammar:
                return f"{rules.literal(opening)} {rules.lark(tool.grammar)} {rules.literal(after)}"
            is_anything = isinstance(its, dict) and its.keys() <= _ANNOTATIONS and not kind.types
            if kind.any_string or is_anything:
                return rules.until(after, opening)
            if kind.choices:
                return rules.one_of(opening + choice + after for choice in kind.choices)
            opening = xml.before + key + (xml.json_middle or xml.middle)
            value = self._python_or_json(its, schema)
            return f"{rules.literal(opening)} {value} {rules.literal(after)}"

        other = None
        if is_open:
            name = self._other_name(schema, r'/[^<>"\n]+/')
            middles = rules.one_of({xml.middle: None, xml.json_middle or xml.middle: None})
            value = rules.until(xml.after.replace(KEY, WORD))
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
        *,
        is_open: bool,
    ) -> str:
        listed = {
            key: f"{_key(key, syntax)} {self._value(its, root, syntax)}"
            for key, its in _properties(schema).items()
        }
        other = None
        if is_open and syntax is not _PYTHON_DICT:
            name = self._other_name(schema, "/[A-Za-z0-9_-]+/")
            text = self._value({"type": "string"}, root, syntax)
            other = f"{name} {json.dumps(syntax.assign)} ({text} | {self._json(_NO_STRING, root)})"
        members = self._in_order(listed, schema, other, json.dumps(syntax.separator))
        return f'"{syntax.brackets[0]}" {members} "{syntax.brackets[1]}"'

    def _value(self, schema: Any, root: Mapping[str, Any], syntax: KeywordArguments) -> str:
        """In the format's own syntax if the schema is plain. The parser also takes JSON."""
        rules, kind = self._rules, argument_type(schema, root)
        keywords = schema.keys() - _ANNOTATIONS if isinstance(schema, dict) else {"const"}
        if kind.any_string:
            text = rules.until(syntax.quote, syntax.quote) if syntax.quote else _PYTHON_STRING
            return rules.rule(f"{text} | {_PYTHON_WORDS['null']}" if "null" in kind.types else text)
        if kind.choices and syntax.quote:
            return rules.one_of(syntax.quote + choice + syntax.quote for choice in kind.choices)
        if kind.choices:
            quoted = [*map(to_json, kind.choices), *map(repr, kind.choices)]
            return f"({' | '.join(map(json.dumps, quoted))})"
        if kind.types and kind.types <= _PYTHON_WORDS.keys() and not keywords:
            return f"({' | '.join(_PYTHON_WORDS[name] for name in sorted(kind.types))})"
        if kind.types == {"array"} and keywords == {"items"}:
            item = self._value(schema["items"], root, syntax)
            return rules.rule(f'"[" ({item} ({json.dumps(syntax.separator)} {item})*)? "]"')
        is_plain = keywords <= {"properties", "required", "additionalProperties"}
        is_open = schema.get("additionalProperties", not keywords) if is_plain else None
        if kind.types == {"object"} and isinstance(is_open, bool):
            nested = syntax if syntax.quote else _PYTHON_DICT
            own = self._object(schema, root, nested, is_open=is_open)
            return rules.rule(f"{own} | {self._json(schema, root)}")
        return self._json(schema, root)

    def _python_or_json(self, schema: Any, root: Mapping[str, Any]) -> str:
        """Many templates print a value with `str`, so that is what their models write."""
        types = argument_type(schema, root).types
        if not types or types - {"boolean", "null", "array", "object"}:
            return self._json(schema, root)
        return f"({self._value(schema, root, _PYTHON_DICT)} | {self._json(schema, root)})"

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
        return self._rules.json({"allOf": [schema], **definitions})

    def _json_string(self, tool: Tool) -> str:
        try:
            return rf'"\"" {self._rules.lark(json_escaped(tool.grammar or ""))} "\""'
        except ValueError as error:
            problem = f"the grammar of {tool.name} has {error}, which cannot be enforced in this"
            raise InvalidRequestError(f"{problem} model's format of calls", "tools") from None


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
