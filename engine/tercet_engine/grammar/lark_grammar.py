"""Writes a reply's grammar in Lark syntax: optional reasoning, then tool calls or an answer."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from tercet_engine.formats.tool_calls import ToolCallFormat
from tercet_engine.formats.xml_arguments import argument_type
from tercet_engine.types.constraints import Constraint, JsonSchema, OneOf, Regex
from tercet_engine.types.errors import InvalidRequestError
from tercet_engine.types.reasoning import ReasoningTags
from tercet_engine.types.tools import Tool, Tools

# The pattern matches at most once between JSON tokens: enough to indent, but never endless.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,20}"}
_ANYTHING = "/(?s:.*)/"
_DEFINITIONS = ("$defs", "definitions")
_OBJECT_KEYWORDS = frozenset(  # keywords that cannot be enforced one argument at a time
    "$ref allOf anyOf const dependencies dependentRequired dependentSchemas enum if "  # noqa: SIM905
    "maxProperties minProperties not oneOf patternProperties propertyNames".split()
)


def write_grammar(
    constraint: Constraint | None,
    tools: Tools,
    calls: ToolCallFormat,
    reasoning: ReasoningTags | None,
    special_tokens: Mapping[str, int],
    *,
    loosely: bool = False,
) -> str:
    """With `loosely`, argument values are not checked against the schemas of non-strict tools."""
    rules = _Rules(special_tokens)
    writer = _CallWriter(rules, calls, loosely=loosely)
    if tools.required:
        answer = writer.calls(tools, calls.first)
    elif constraint is None:
        answer = writer.text_or_calls(tools)
    else:
        answer = _constrained(rules, constraint)
        if tools.allowed:
            answer += f" | {writer.calls(tools, calls.first)}"
    before = "" if reasoning is None else _reasoning(rules, reasoning)
    return rules.grammar(f"{before} ({answer})")


class _Rules:
    """Builds a grammar. A method returns a Lark expression, and stores the rules that it uses."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self._special_tokens = special_tokens
        self._lines: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, options: str = "") -> str:
        self._lines.append(f"rule{len(self._lines)}{options}: {body}")
        return f"rule{len(self._lines) - 1}"

    def lexeme(self, body: str) -> str:
        self._lines.append(f"LEXEME{len(self._lines)}: {body}")
        return f"LEXEME{len(self._lines) - 1}"

    def json(self, schema: Mapping[str, Any], *, lenient: bool = False) -> str:
        # Overwrite the client's `x-guidance` options, which could turn enforcement off.
        options = {**_JSON_OPTIONS, "lenient": lenient}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def literal(self, text: str) -> str:
        """Exactly this text. Any special token in it is matched by its id."""
        return " ".join(map(self._segment, self._split(text)))

    def until(self, closing: str, opening: str = "") -> str:
        """`opening`, then any text up to and including the first `closing`."""
        first, *rest = self._split(closing)
        if first in self._special_tokens:
            return f"{self.literal(opening)} {self.text_without(first)}? {self.literal(closing)}"
        body = f"{_ANYTHING} {json.dumps(first)}"
        if (tag := first.strip()) != first:  # the parser stops at the tag, even without spaces
            early = f"{_ANYTHING} {json.dumps(tag)} {_ANYTHING} {json.dumps(tag)} {_ANYTHING}"
            body = f"({body}) & ~({early})"
        lazy = self.rule(body, "[lazy]")
        return f"{self.literal(opening)} {lazy} {self.literal(''.join(rest))}"

    def text_without(self, tag: str) -> str:
        """Text without `tag`. The parser would see the tag even if ordinary tokens spelled it."""
        return self.lexeme(f"/(?s:.+)/ & ~({_ANYTHING} {json.dumps(tag)} {_ANYTHING})")

    def _split(self, text: str) -> list[str]:
        tags = [re.escape(tag) for tag in self._special_tokens if tag in text]
        segments = re.split(f"({'|'.join(sorted(tags, key=len)[::-1])})", text) if tags else [text]
        return [segment for segment in segments if segment]

    def _segment(self, text: str) -> str:
        token = self._special_tokens.get(text)
        return json.dumps(text) if token is None else f"<[{token}]>"


def _constrained(rules: _Rules, constraint: Constraint) -> str:
    match constraint:
        case JsonSchema(schema):
            return rules.json(schema)
        case Regex(pattern):
            return rules.lexeme(f"/{regex_to_lark(pattern, 'dw')}/")
        case OneOf(texts):
            return rules.lexeme(" | ".join(map(json.dumps, texts)))


def _reasoning(rules: _Rules, reasoning: ReasoningTags) -> str:
    if reasoning.begun:
        return rf"{rules.until(reasoning.closing)} /\n{{1,2}}/?"
    return rf'("\n"? {rules.until(reasoning.closing, reasoning.opening)} /\n{{1,2}}/?)?'


class _CallWriter:
    def __init__(self, rules: _Rules, calls: ToolCallFormat, *, loosely: bool) -> None:
        self._rules = rules
        self._format = calls
        self._loosely = loosely

    def text_or_calls(self, tools: Tools) -> str:
        rules, first, trigger = self._rules, self._format.first, self._format.trigger
        if trigger is None:
            text = rules.lexeme(r'/(?s:.+)/ & ~/\s*\{\s*"(name|type)"(?s:.*)/')
            return f"{text} | {self.calls(tools, first)}" if tools.allowed else f"{_ANYTHING}"
        text = rules.text_without(trigger)
        if not tools.allowed:
            return f"{text}?"
        return f"{text}? | {rules.until(trigger)} {self.calls(tools, first.removeprefix(trigger))}"

    def calls(self, tools: Tools, first: str) -> str:
        rules, call_format = self._rules, self._format
        call = rules.rule(
            " | ".join(
                f"{rules.literal(tool.name + call_format.middle)} {self._arguments(tool)}"
                for tool in tools.allowed
            )
        )
        more = ""
        if tools.parallel and call_format.between is not None:
            more = f"({rules.literal(call_format.between)} {call})*"
        return f"{rules.literal(first)} {call} {more} {rules.literal(call_format.last)}"

    def _arguments(self, tool: Tool) -> str:
        schema = {"type": "object", **tool.parameters}
        if self._format.argument is not None:
            return self._xml_arguments(tool, *self._format.argument)
        if self._loosely and not tool.strict:
            return self._rules.json({"type": "object"})
        # Forbid unlisted arguments by default, or the model invents some.
        listed = "properties" in schema or not tool.parameters
        if listed and _OBJECT_KEYWORDS.isdisjoint(schema) and not _unlisted_but_required(schema):
            schema.setdefault("additionalProperties", False)
        return self._rules.json(schema, lenient=not tool.strict)

    def _xml_arguments(self, tool: Tool, before: str, middle: str, after: str) -> str:
        rules, schema = self._rules, tool.parameters
        unenforceable = sorted(_OBJECT_KEYWORDS.intersection(schema))
        unenforceable += ["a reference to '#'"] * ('"$ref": "#"' in json.dumps(schema))
        if unenforceable and tool.strict:
            raise InvalidRequestError(
                f"the strict tool {tool.name} has {unenforceable[0]} in its parameters, "
                "which cannot be enforced in this model's format of calls",
                "tools",
            )
        is_open = schema.get("additionalProperties", bool(schema) and "properties" not in schema)
        if not tool.strict and (unenforceable or is_open is not False):
            name = rules.lexeme(r"/[^<>\n]+/")
            return f"({rules.literal(before)} {name} {rules.until(after, middle)})*"
        definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
        properties = {**schema.get("properties", {}), **_unlisted_but_required(schema)}
        arguments = []
        for key, subschema in properties.items():
            opening, kind = before + key + middle, argument_type(subschema, schema)
            if kind.any_string or (self._loosely and not tool.strict):
                argument = rules.until(after, opening)
            elif kind.choices:
                argument = " | ".join(rules.literal(opening + w + after) for w in kind.choices)
            else:
                value = rules.json({"allOf": [subschema], **definitions}, lenient=not tool.strict)
                argument = f"{rules.literal(opening)} {value} {rules.literal(after)}"
            arguments.append(rules.rule(argument) + "?" * (key not in schema.get("required", ())))
        return " ".join(arguments)


def _unlisted_but_required(schema: Mapping[str, Any]) -> dict[str, Any]:
    required: Sequence[str] = schema.get("required", ())
    listed = schema.get("properties", {})
    return {key: schema.get("additionalProperties", {}) for key in required if key not in listed}
