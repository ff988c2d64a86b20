"""Splits a reply into text, reasoning and tool calls, as it comes.

This is the one module that knows transformers' response templates. A reply is read twice: its
parser finds the regions, and then each call is parsed by itself. So a bad call costs only itself,
and comes back as the text that it was.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from tercet_engine.formats.tool_calls import ToolCallFormat
from tercet_engine.formats.xml_arguments import properties_of, read_value, shape_of
from tercet_engine.types.pieces import Part, Reasoning, Text, ToolCall
from tercet_engine.types.reasoning import ReasoningTags
from tercet_engine.types.tools import Tools

THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")
CALLS_FIELD = "tool_calls"
_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")
_BEFORE_VALUE, _BEFORE_ENTRY = re.compile(r"\A\s*"), re.compile(r"\s*[\[,]\s*")


class ParserConfig:
    """How to read the replies to one prompt. `calls` is None for a checkpoint's own template."""

    def __init__(
        self, template: Mapping[str, Any], prompt: str, tools: Tools, calls: ToolCallFormat | None
    ) -> None:
        # Importing transformers takes seconds, so it waits for the loading thread.
        from transformers.utils.chat_parsing.response_templates import load_response_template

        as_text = {"transform": "{content}", "content_args": {"strip": False}}
        fields = {
            name: {key: field[key] for key in _DELIMITERS if key in field} | as_text
            for name, field in template["fields"].items()
        }
        self.regions = load_response_template({**template, "fields": fields, "defaults": {}})
        self.prefix: str = self.regions.truncate_past_last_anchor(prompt)
        self.has_thoughts = not fields.keys().isdisjoint(THOUGHT_FIELDS)
        self.markup = json.dumps(template["fields"], ensure_ascii=False).replace("\\", "")
        """Any special token that is spelled here has to reach the reader."""
        self.parallel = tools.parallel
        self.calls_come_first = calls is not None and calls.trigger is None
        self._template = load_response_template(dict(template))
        self._tools = {tool.name: tool for tool in tools.allowed}
        self._calls = calls

    @classmethod
    def of(
        cls, thought: ReasoningTags | None, calls: ToolCallFormat, tools: Tools
    ) -> "ParserConfig":
        fields: dict[str, Any] = {"content": {}}
        if tools.offered:
            fields[CALLS_FIELD] = {**calls.field, "repeats": True}
        if thought:
            opening = rf"\A\s*{re.escape(thought.opening)}"
            fields[THOUGHT_FIELDS[0]] = {"open_pattern": opening, "close": thought.closing}
        prompt = thought.opening if thought and thought.begun else ""
        return cls({"start_anchor_pattern": r"\A", "fields": fields}, prompt, tools, calls)

    def parse_calls(self, region: str) -> list[ToolCall]:
        """Empty unless the region is all calls to tools that may be called."""
        from transformers.utils.chat_parsing import parse_response

        tools = None if self._calls else [tool.definition() for tool in self._tools.values()]
        try:
            found = parse_response(region, self._template, prefix="", tools=tools)[CALLS_FIELD]
            return [self._call(entry.get("function", entry)) for entry in _flattened(found)]
        except Exception:  # a model can write anything
            return []

    def whole_start(self, opening: str, body: str) -> tuple[list[ToolCall], str]:
        """Of a region that was cut off: the calls whose JSON is complete, and the text after."""
        if self._calls is None or self._calls.argument is not None:
            return [], opening + body  # XML would parse, and lack its last arguments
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
        field = self._template.fields[CALLS_FIELD]
        pattern = field.content_args.get("tag_pattern") if self._calls else None
        return bool(pattern and re.sub(pattern, "", body, flags=re.DOTALL).strip())

    def _call(self, call: Mapping[str, Any]) -> ToolCall:
        schema = self._tools[call["name"]].parameters
        arguments = call.get("arguments", call.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if self._calls and self._calls.argument:
            properties, other = properties_of(schema), schema.get("additionalProperties")
            arguments = {
                key: read_value(text, shape_of(properties.get(key, other), schema))
                for key, text in arguments.items()
            }
        text = json.dumps({**arguments}, ensure_ascii=False, allow_nan=False)
        return ToolCall(call["name"], text.encode(errors="backslashreplace").decode())


class OutputParser:
    """Reads one reply. However the text is cut up, the parts add up to the same."""

    def __init__(self, reading: ParserConfig) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self.calls = 0
        self.thinking = False
        self._reading = reading
        self._parser = ResponseParser(reading.regions, prefix=reading.prefix)
        self._text = reading.prefix
        self._at = 0  # how far the events have come in that text
        self._opening: Any = None  # the match that began the latest region
        self._space = ""  # held back, as space around a thought or a call is only markup
        self._begun: set[type] = set()
        self._after_markup = False
        # The prompt may leave a region open, but what it says is not part of the reply.
        for event in self._parser.initial_events:
            list(self._follow([event], cut_off=False))
            self.calls, self._space, self._begun = 0, "", set()

    @property
    def done(self) -> bool:
        """Whether the reply has had the one call that it may have."""
        return self.calls > 0 and not self._reading.parallel

    def feed(self, text: str) -> list[Part]:
        self._text += text
        return list(self._follow(self._parser.feed(text), cut_off=False))

    def finish(self, *, cut_off: bool) -> list[Part]:
        """A thought that was never closed is still reasoning. A call that was cut off is text."""
        parts = list(self._follow(self._parser.finalize()[1], cut_off=cut_off))
        return [*parts, Text(self._space)] if self._space and not self.calls else parts

    def _follow(self, events: list[dict[str, Any]], *, cut_off: bool) -> Iterator[Part]:
        for event in events:
            if self.done:
                return
            name = event["field"]
            field = self._reading.regions.fields[name]
            if event["type"] == "region_chunk":
                self._at += len(event["text"])
                if name != CALLS_FIELD:
                    yield from self._words(Reasoning if self.thinking else Text, event["text"])
            elif field.open_re is None:
                continue
            elif event["type"] == "region_open":
                self._opening = field.open_re.search(self._text, self._at)
                self._at = self._opening.end()
                self._set_thinking(name in THOUGHT_FIELDS)
            else:
                closing = field.close_re and field.close_re.match(self._text, self._at)
                self._at = closing.end() if closing else self._at
                self._set_thinking(False)
                if name == CALLS_FIELD:
                    yield from self._end_call(event["value"], whole=bool(closing) or not cut_off)

    def _set_thinking(self, thinking: bool) -> None:
        if thinking != self.thinking:
            self.thinking, self._space, self._after_markup = thinking, "", True

    def _end_call(self, body: str, *, whole: bool) -> Iterator[Part]:
        reading, region = self._reading, self._text[self._opening.start() : self._at]
        if (reading.calls_come_first and Text in self._begun) or reading.skips_part_of(body):
            yield from self._words(Text, region)
            return
        if whole:
            calls = reading.parse_calls(region)
            rest = "" if calls else region
        else:
            calls, rest = reading.whole_start(self._opening[0], body)
        if calls:
            self._space, self._after_markup = "", True
        for call in calls if reading.parallel else calls[:1]:
            self.calls += 1
            yield call
        if rest and not self.done:
            yield from self._words(Text, rest)

    def _words(self, kind: type[Text | Reasoning], text: str) -> Iterator[Part]:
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
