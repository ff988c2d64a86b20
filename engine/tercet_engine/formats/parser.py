"""Splits a reply into text, reasoning and tool calls, as it comes.

It uses transformers' response parsing in two passes: the first finds the regions, and the second
parses each tool call by itself. So a malformed call comes back as text, and spoils no other.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from tercet_engine.formats.tool_calls import ToolCallFormat
from tercet_engine.formats.xml_arguments import argument_type, properties_of, read_value
from tercet_engine.models.transformers_internals import ResponseTemplate
from tercet_engine.types.pieces import Part, Reasoning, Text, ToolCall
from tercet_engine.types.reasoning import ReasoningTags
from tercet_engine.types.tools import Tools

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
CALLS_FIELD = "tool_calls"
_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")
_BEFORE_VALUE, _BEFORE_ENTRY = re.compile(r"\A\s*"), re.compile(r"\s*[\[,]\s*")


class ParserConfig:
    """How to parse the replies to one prompt. `calls` is None for a checkpoint's own template."""

    def __init__(
        self, template: Mapping[str, Any], prompt: str, tools: Tools, calls: ToolCallFormat | None
    ) -> None:
        as_text = {"transform": "{content}", "content_args": {"strip": False}}
        fields = {
            name: {key: field[key] for key in _DELIMITERS if key in field} | as_text
            for name, field in template["fields"].items()
        }
        self.regions = ResponseTemplate({**template, "fields": fields, "defaults": {}})
        self.prefix = self.regions.last_turn(prompt)
        self.has_reasoning = not fields.keys().isdisjoint(REASONING_FIELDS)
        self.markup = json.dumps(template["fields"], ensure_ascii=False).replace("\\", "")
        """All the delimiters, as text. A special token in it has to survive detokenizing."""
        self.parallel = tools.parallel
        self.calls_come_first = calls is not None and calls.trigger is None
        self._template = ResponseTemplate(template)
        self._tools = {tool.name: tool for tool in tools.allowed}
        self._calls = calls

    @classmethod
    def of(
        cls, reasoning: ReasoningTags | None, calls: ToolCallFormat, tools: Tools
    ) -> "ParserConfig":
        fields: dict[str, Any] = {"content": {}}
        if tools.offered:
            fields[CALLS_FIELD] = {**calls.field, "repeats": True}
        if reasoning:
            opening = rf"\A\s*{re.escape(reasoning.opening)}"
            fields[REASONING_FIELDS[0]] = {"open_pattern": opening, "close": reasoning.closing}
        prompt = reasoning.opening if reasoning and reasoning.begun else ""
        return cls({"start_anchor_pattern": r"\A", "fields": fields}, prompt, tools, calls)

    def parse_calls(self, region: str) -> list[ToolCall]:
        """Empty unless the region is all calls to tools that may be called."""
        tools = None if self._calls else [tool.definition() for tool in self._tools.values()]
        try:
            found = self._template.parse(region, tools)[CALLS_FIELD]
            return [self._call(entry.get("function", entry)) for entry in _flattened(found)]
        except Exception:  # a model can write anything
            return []

    def complete_calls(self, opening: str, body: str) -> tuple[list[ToolCall], str]:
        """For a region that was cut off: the calls whose JSON is complete, and the text after."""
        if self._calls is None or self._calls.argument is not None:
            return [], opening + body  # truncated XML would parse, with arguments missing
        in_list, end = body.lstrip().startswith("["), 0
        with suppress(ValueError, RecursionError):
            while gap := (_BEFORE_ENTRY if in_list else _BEFORE_VALUE).match(body, end):
                end = json.JSONDecoder().raw_decode(body, gap.end())[1]
        if not (calls := self.parse_calls(opening + body[:end] + "]" * in_list)):
            return [], opening + body
        rest = body[end:].strip(", \n")
        return calls, "" if rest in self._calls.last else rest

    def skips_part_of(self, body: str) -> bool:
        """The XML parser passes over what it cannot match, and that would be lost."""
        pattern = self._calls and self._calls.field.get("content_args", {}).get("tag_pattern")
        return bool(pattern and re.sub(pattern, "", body, flags=re.DOTALL).strip())

    def _call(self, call: Mapping[str, Any]) -> ToolCall:
        schema = self._tools[call["name"]].parameters
        arguments = call.get("arguments", call.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if self._calls and self._calls.argument:
            properties, other = properties_of(schema), schema.get("additionalProperties")
            arguments = {
                key: read_value(text, argument_type(properties.get(key, other), schema))
                for key, text in arguments.items()
            }
        text = json.dumps({**arguments}, ensure_ascii=False, allow_nan=False)
        return ToolCall(call["name"], text.encode(errors="backslashreplace").decode())


class OutputParser:
    """Parses one reply. However the text is cut up, the parts add up to the same."""

    def __init__(self, config: ParserConfig) -> None:
        self.calls = 0
        self.in_reasoning = False
        self._config = config
        self._parser = config.regions.streaming_parser(config.prefix)
        self._text = config.prefix
        self._at = 0  # how far the events have come in that text
        self._opening: Any = None  # the match that began the latest region
        self._space = ""  # held back, as whitespace around reasoning or a call is dropped
        self._begun: set[type] = set()
        self._after_markup = False
        # The prompt may leave a region open, but what it says is not part of the reply.
        for event in self._parser.initial_events:
            list(self._handle([event], cut_off=False))
            self.calls, self._space, self._begun = 0, "", set()

    @property
    def done(self) -> bool:
        """Whether the reply has made a call, and parallel calls are off."""
        return self.calls > 0 and not self._config.parallel

    def feed(self, text: str) -> list[Part]:
        self._text += text
        return list(self._handle(self._parser.feed(text), cut_off=False))

    def finish(self, *, cut_off: bool) -> list[Part]:
        """Reasoning that was never closed is still reasoning. A call that was cut off is text."""
        parts = list(self._handle(self._parser.finalize()[1], cut_off=cut_off))
        return [*parts, Text(self._space)] if self._space and not self.calls else parts

    def _handle(self, events: list[dict[str, Any]], *, cut_off: bool) -> Iterator[Part]:
        for event in events:
            if self.done:
                return
            name = event["field"]
            opens, closes = self._config.regions.delimiters[name]
            if event["type"] == "region_chunk":
                self._at += len(event["text"])
                if name != CALLS_FIELD:
                    yield from self._emit(Reasoning if self.in_reasoning else Text, event["text"])
            elif opens is None:
                continue
            elif event["type"] == "region_open":
                self._opening = opens.search(self._text, self._at)
                self._at = self._opening.end()
                self._set_in_reasoning(name in REASONING_FIELDS)
            else:
                closing = closes and closes.match(self._text, self._at)
                self._at = closing.end() if closing else self._at
                self._set_in_reasoning(False)
                if name == CALLS_FIELD:
                    yield from self._end_call(event["value"], whole=bool(closing) or not cut_off)

    def _set_in_reasoning(self, in_reasoning: bool) -> None:
        if in_reasoning != self.in_reasoning:
            self.in_reasoning, self._space, self._after_markup = in_reasoning, "", True

    def _end_call(self, body: str, *, whole: bool) -> Iterator[Part]:
        config, region = self._config, self._text[self._opening.start() : self._at]
        if (config.calls_come_first and Text in self._begun) or config.skips_part_of(body):
            yield from self._emit(Text, region)
            return
        if whole:
            calls = config.parse_calls(region)
            rest = "" if calls else region
        else:
            calls, rest = config.complete_calls(self._opening[0], body)
        if calls:
            self._space, self._after_markup = "", True
        for call in calls if config.parallel else calls[:1]:
            self.calls += 1
            yield call
        if rest and not self.done:
            yield from self._emit(Text, rest)

    def _emit(self, kind: type[Text | Reasoning], text: str) -> Iterator[Part]:
        text = self._space + text
        if self._after_markup and kind not in self._begun:
            text = text.lstrip() if kind is Reasoning else text.lstrip("\n")
        words = text.rstrip()
        self._space = text[len(words) :]
        if words:
            self._begun.add(kind)
            yield kind(words)


def _flattened(found: Any) -> list[Any]:
    return [x for item in found for x in _flattened(item)] if isinstance(found, list) else [found]
