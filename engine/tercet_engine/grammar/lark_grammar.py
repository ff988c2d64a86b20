"""Writes the grammar of a reply, in Lark: perhaps a thought, and then calls or an answer."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from tercet_engine.formats.tool_calls import ToolCallFormat
from tercet_engine.formats.xml_arguments import shape_of
from tercet_engine.types.constraints import Constraint, JsonSchema, OneOf, Regex
from tercet_engine.types.errors import InvalidRequestError
from tercet_engine.types.reasoning import ReasoningTags
from tercet_engine.types.tools import Tool, Tools

# It matches once in each place, so there is room to indent and none to run away.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,20}"}
_ANYTHING = "/(?s:.*)/"
_DEFINITIONS = ("$defs", "definitions")
_OF_THE_WHOLE = frozenset(  # keywords that cannot be enforced one argument at a time
    "$ref allOf anyOf const dependencies dependentRequired dependentSchemas enum if "  # noqa: SIM905
    "maxProperties minProperties not oneOf patternProperties propertyNames".split()
)


def needs_grammar(constraint: Constraint | None, tools: Tools) -> bool:
    limited = len(tools.allowed) < len(tools.offered) or any(t.strict for t in tools.offered)
    return constraint is not None or tools.required or limited


def write_grammar(
    constraint: Constraint | None,
    tools: Tools,
    calls: ToolCallFormat,
    thought: ReasoningTags | None,
    special_tokens: Mapping[str, int],
    *,
    loosely: bool = False,
) -> str:
    """`loosely` lets the tools that are not strict have any arguments."""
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
    before = "" if thought is None else _thought(rules, thought)
    return rules.grammar(f"{before} ({answer})")


class _Rules:
    """Each method gives an expression, and keeps the rules that it refers to."""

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
        # A client's own options are replaced: they could switch the enforcement off.
        options = {**_JSON_OPTIONS, "lenient": lenient}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def literal(self, text: str) -> str:
        """Markup, whose tags are single tokens in many vocabularies."""
        return " ".join(map(self._segment, self._split(text)))

    def until(self, closing: str, opening: str = "") -> str:
        """Any text between two pieces of markup."""
        first, *rest = self._split(closing)
        if first in self._special_tokens:
            return f"{self.literal(opening)} {self.text_without(first)}? {self.literal(closing)}"
        body = f"{_ANYTHING} {json.dumps(first)}"
        if (tag := first.strip()) != first:  # a reader ends at the tag, whatever space is around it
            early = f"{_ANYTHING} {json.dumps(tag)} {_ANYTHING} {json.dumps(tag)} {_ANYTHING}"
            body = f"({body}) & ~({early})"
        lazy = self.rule(body, "[lazy]")
        return f"{self.literal(opening)} {lazy} {self.literal(''.join(rest))}"

    def text_without(self, tag: str) -> str:
        """A tag that has a token can also be spelled out, and a reader would take it the same."""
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


def _thought(rules: _Rules, thought: ReasoningTags) -> str:
    if thought.begun:
        return rf"{rules.until(thought.closing)} /\n{{1,2}}/?"
    return rf'("\n"? {rules.until(thought.closing, thought.opening)} /\n{{1,2}}/?)?'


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
        rules, written = self._rules, self._format
        call = rules.rule(
            " | ".join(
                f"{rules.literal(tool.name + written.middle)} {self._arguments(tool)}"
                for tool in tools.allowed
            )
        )
        more = ""
        if tools.parallel and written.between is not None:
            more = f"({rules.literal(written.between)} {call})*"
        return f"{rules.literal(first)} {call} {more} {rules.literal(written.last)}"

    def _arguments(self, tool: Tool) -> str:
        schema = {"type": "object", **tool.parameters}
        if self._format.argument is not None:
            return self._tagged_arguments(tool, *self._format.argument)
        if self._loosely and not tool.strict:
            return self._rules.json({"type": "object"})
        # A model that is free to make up arguments will, though no tool wants them.
        listed = "properties" in schema or not tool.parameters
        if listed and _OF_THE_WHOLE.isdisjoint(schema) and not _unlisted_but_required(schema):
            schema.setdefault("additionalProperties", False)
        return self._rules.json(schema, lenient=not tool.strict)

    def _tagged_arguments(self, tool: Tool, before: str, middle: str, after: str) -> str:
        rules, schema = self._rules, tool.parameters
        obstacles = sorted(_OF_THE_WHOLE.intersection(schema))
        obstacles += ["a reference to '#'"] * ('"$ref": "#"' in json.dumps(schema))
        if obstacles and tool.strict:
            raise InvalidRequestError(
                f"the strict tool {tool.name} has {obstacles[0]} in its parameters, "
                "which cannot be enforced in this model's format of calls",
                "tools",
            )
        is_open = schema.get("additionalProperties", bool(schema) and "properties" not in schema)
        if not tool.strict and (obstacles or is_open is not False):
            name = rules.lexeme(r"/[^<>\n]+/")
            return f"({rules.literal(before)} {name} {rules.until(after, middle)})*"
        definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
        properties = {**schema.get("properties", {}), **_unlisted_but_required(schema)}
        arguments = []
        for key, its_schema in properties.items():
            opening, shape = before + key + middle, shape_of(its_schema, schema)
            if shape.any_text or (self._loosely and not tool.strict):
                argument = rules.until(after, opening)
            elif shape.words:
                argument = " | ".join(rules.literal(opening + w + after) for w in shape.words)
            else:
                value = rules.json({"allOf": [its_schema], **definitions}, lenient=not tool.strict)
                argument = f"{rules.literal(opening)} {value} {rules.literal(after)}"
            arguments.append(rules.rule(argument) + "?" * (key not in schema.get("required", ())))
        return " ".join(arguments)


def _unlisted_but_required(schema: Mapping[str, Any]) -> dict[str, Any]:
    required: Sequence[str] = schema.get("required", ())
    listed = schema.get("properties", {})
    return {key: schema.get("additionalProperties", {}) for key in required if key not in listed}
