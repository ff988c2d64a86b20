"""Writes a reply's grammar: optional reasoning, then tool calls or an answer."""

import json
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from llguidance import regex_to_lark

from tercet_engine.formats.markup import NAME
from tercet_engine.formats.parser import ReplyFormat
from tercet_engine.grammar.arguments import ArgumentWriter
from tercet_engine.grammar.document import Excerpt, SchemaDocument
from tercet_engine.grammar.json_values import JsonWriter
from tercet_engine.grammar.quotes import write_triggers
from tercet_engine.grammar.rules import Rules
from tercet_engine.grammar.spec import GrammarSpec
from tercet_engine.types.constraints import Constraint, JsonSchema, OneOf, Regex
from tercet_engine.types.reasoning import ReasoningTags

MAX_CHARACTERS = 2**19
MAX_CHARACTERS_WITH_SCHEMAS = 2**21  # their rules are longer, and compile to less

Excerpts: TypeAlias = list[tuple[SchemaDocument, Excerpt]]


class WrittenGrammar(NamedTuple):
    text: str
    excerpts: Excerpts
    """The parts of its schemas that llguidance compiles, and may refuse."""


def write_grammar(spec: GrammarSpec, documents: Mapping[str, SchemaDocument]) -> WrittenGrammar:
    """`documents` are the spec's. This blocks, and may raise a `TooLargeError`."""
    constraint, reply = spec.constraint, spec.reply
    rules = Rules(spec.special_tokens, MAX_CHARACTERS_WITH_SCHEMAS if documents else MAX_CHARACTERS)
    values = {name: JsonWriter(rules, document) for name, document in documents.items()}
    writer = _CallWriter(rules, reply, values)
    if reply.tools.required:
        answer = writer.calls()
    elif constraint is None:
        answer = writer.text_or_calls()
    else:
        answer = _constrained(rules, constraint, values)
        if openings := [tags.opening for tags in reply.answers]:
            answer = f"{rules.one_of(openings)}? {answer}"
        if reply.allowed:
            answer += f" | {writer.calls()}"
    before = "" if reply.reasoning is None else _reasoning(rules, reply.reasoning)
    excerpts = [(each.document, excerpt) for each in values.values() for excerpt in each.excerpts]
    return WrittenGrammar(rules.grammar(f"{before} ({answer})"), excerpts)


def _constrained(rules: Rules, constraint: Constraint, values: Mapping[str, JsonWriter]) -> str:
    match constraint:
        case JsonSchema():
            return values[""].whole()
        case Regex(pattern):
            return rules.lexeme(f"/{regex_to_lark(pattern, 'dw')}/")
        case OneOf(texts):
            return rules.lexeme(" | ".join(map(json.dumps, texts)))


def _reasoning(rules: Rules, reasoning: ReasoningTags) -> str:
    if reasoning.begun:
        return rf"{rules.until(reasoning.closing)} /\n{{1,2}}/?"
    return rf'("\n"? {rules.until(reasoning.closing, reasoning.opening)} /\n{{1,2}}/?)?'


class _CallWriter:
    def __init__(self, rules: Rules, reply: ReplyFormat, values: Mapping[str, JsonWriter]) -> None:
        self._rules = rules
        self._reply = reply
        self._format = reply.calls
        self._by_name = {
            name: rules.rule(ArgumentWriter(rules, reply.calls, tool, values[name]).write())
            for name, tool in reply.allowed.items()
        }
        self._call = self._one_call() if reply.allowed else ""

    def calls(self) -> str:
        return self._calls_after(self._format.first, *self._format.other_firsts)

    def text_or_calls(self) -> str:
        rules, call_format, reply = self._rules, self._format, self._reply
        tags = [*(tag for pair in reply.answers for tag in pair), *reply.endings]
        trigger = call_format.trigger or call_format.reopening
        if trigger and self._begins_other_markup(trigger):
            trigger = None
        bare_call = "" if call_format.trigger else self._start_of_bare_call()
        text = rules.text_without(trigger, bare_call)
        markup = [prefix for tag in tags for prefix in rules.special_prefixes(tag)]
        triggers = None
        if trigger and reply.allowed:
            triggers = write_triggers(rules, trigger, call_format.markup)
        run = f"({text} | {triggers.last_quote})?" if triggers else f"{text}?"
        parts = [f"{run} {rules.one_of(markup)}"] if markup else []
        parts += [triggers.quote] if triggers else []
        before = f"({' | '.join(parts)})*" if parts else ""
        endings = [run]
        if reply.allowed and (trigger is None or call_format.reopening):
            endings.append(self.calls())
        if trigger and triggers:
            rest = call_format.first.lstrip().removeprefix(trigger)
            endings.append(f"{triggers.call} {self._calls_after(rest)}")
        if reply.allowed and call_format.other_firsts:
            endings.append(self._calls_after(*call_format.other_firsts))
        return f"{before} ({' | '.join(endings)})"

    def _begins_other_markup(self, text: str) -> bool:
        """The lexer is greedy and never backs up, so such a text cannot be a lexeme of its own."""
        reply = self._reply
        openings = [tags.opening for tags in (*reply.answers, reply.reasoning) if tags]
        is_text = text.strip() and not self._rules.special_prefixes(text)
        return bool(is_text) and any(each.strip().startswith(text.strip()) for each in openings)

    def _start_of_bare_call(self) -> str:
        """Text that begins so would be read as a call, though it had escaped the schema."""
        if not self._reply.allowed:
            return ""
        if self._format.name_is_in_json:
            return r'/\[?\s*\{\s*"(name|tool_name|type)"/'
        first, arguments = self._format.first.lstrip(), self._format.arguments
        after = (self._format.middle or (arguments[0] if arguments else "{"))[0]
        return " | ".join(json.dumps(first + name + after) for name in self._reply.allowed)

    def _calls_after(self, *firsts: str) -> str:
        rules, call_format, last = self._rules, self._format, self._format.last
        start = f"{rules.one_of(firsts)} {self._call}"
        if self._begins_other_markup(firsts[0]):
            start = self._one_call(firsts[0])
        if not self._reply.tools.parallel or call_format.between is None:
            return f"{start} {rules.literal(last)}"
        # Or a model that ends its last call with a newline would be forced to make another.
        lasts = (last + space + end for space in ("", "\n") for end in ("", *self._reply.endings))
        return f"{start} ({rules.literal(call_format.between)} {self._call})* {rules.one_of(lasts)}"

    def _one_call(self, prefix: str = "") -> str:
        """From its name to the end of its arguments."""
        rules, call_format = self._rules, self._format
        middles = call_format.middle, *call_format.other_middles
        calls = " | ".join(
            f"{rules.one_of(prefix + name + each.replace(NAME, name) for each in middles)} {its}"
            for name, its in self._by_name.items()
        )
        call_id = f"({rules.literal(call_format.optional_id)})?" if call_format.optional_id else ""
        return rules.rule(f"({calls}) {call_id}")
