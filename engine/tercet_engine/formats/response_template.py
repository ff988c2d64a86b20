"""Parses a reply with its checkpoint's `response_template`, by transformers' parser.

It is for formats that the chat template does not give away. The first pass finds the regions, and
the second parses each call by itself, so that a malformed one is text and spoils no other.
"""

import json
import logging
from collections.abc import Mapping
from typing import Any

from tercet_engine.checkpoints.transformers_internals import ResponseTemplate
from tercet_engine.formats.literals import to_json
from tercet_engine.formats.markdown import CodeTracker
from tercet_engine.formats.parser import Event, EventBuffer, OutputParser
from tercet_engine.formats.reader import END
from tercet_engine.formats.tools import Tools
from tercet_engine.types.errors import one_line
from tercet_engine.types.pieces import ToolCall
from tercet_engine.types.reasoning import ReasoningTags

logger = logging.getLogger(__name__)

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
CALLS_FIELD = "tool_calls"
_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")


def if_usable(template: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    try:
        if template:
            TemplateConfig(template, "", Tools())
    except Exception as error:  # it may be for a newer transformers
        logger.warning("the model's response template is not used: %s", one_line(error))
        return None
    return template or None


def reasoning_tags_in(template: Mapping[str, Any]) -> ReasoningTags | None:
    """None unless they are plain text, and not patterns."""
    fields = [template["fields"].get(name, {}) for name in REASONING_FIELDS]
    pairs = [(field.get("open"), field.get("close")) for field in fields]
    plain = (pair for pair in pairs if all(isinstance(tag, str) and tag.strip() for tag in pair))
    return next((ReasoningTags(*pair) for pair in plain), None)


class TemplateConfig:
    def __init__(self, template: Mapping[str, Any], prompt: str, tools: Tools) -> None:
        as_text = {"transform": "{content}", "content_args": {"strip": False}}
        fields = {
            name: {key: field[key] for key in _DELIMITERS if key in field} | as_text
            for name, field in template["fields"].items()
        }
        self.regions = ResponseTemplate({**template, "fields": fields, "defaults": {}})
        self.prefix = self.regions.last_turn(prompt)
        self.markup = json.dumps(template["fields"], ensure_ascii=False).replace("\\", "")
        self.tools = tools
        self._template = ResponseTemplate(template)

    def parser(self) -> OutputParser:
        return _TemplateParser(self)

    def parse_calls(self, region: str) -> list[ToolCall]:
        """Empty unless the region is all calls to tools that may be called."""
        allowed = {tool.name: tool.definition() for tool in self.tools.allowed}
        try:
            found = self._template.parse(region, [*allowed.values()])[CALLS_FIELD]
            calls = [_as_call(entry.get("function", entry)) for entry in _flattened(found)]
        except Exception:  # a model can write anything
            return []
        return calls if all(call.name in allowed for call in calls) else []


class _TemplateParser:
    def __init__(self, config: TemplateConfig) -> None:
        self.in_reasoning = self.done = False
        self._config = config
        self._parser = config.regions.streaming_parser(config.prefix)
        self._text = config.prefix
        self._at = self._start = 0  # in that text: the events so far, and the latest region
        self._code = CodeTracker(END)
        self._events = EventBuffer(self._code)
        # The prompt may leave a region open, but what it says is not part of the reply.
        self._handle(self._parser.initial_events, cut_off=False)
        self._events, self.done = EventBuffer(self._code), False
        if self.in_reasoning:
            self._events.passed_markup()

    def is_prose(self, text: str) -> bool:
        return False  # only transformers' parser knows its patterns

    def feed(self, text: str) -> list[Event]:
        self._text += text
        self._handle(self._parser.feed(text), cut_off=False)
        return self._events.take()

    def finish(self, *, cut_off: bool) -> list[Event]:
        self._handle(self._parser.finalize()[1], cut_off=cut_off)
        return self._events.take(last=True)

    def _handle(self, events: list[dict[str, Any]], *, cut_off: bool) -> None:
        for event in events:
            if self.done:
                return
            name = event["field"]
            opens, closes = self._config.regions.delimiters[name]
            if event["type"] == "region_chunk":
                self._at += len(event["text"])
                if self.in_reasoning and name != CALLS_FIELD:
                    self._events.add_reasoning(event["text"])
                elif name != CALLS_FIELD:
                    self._events.add_text(event["text"])
            elif opens is None:
                continue
            elif event["type"] == "region_open":
                self._start, self._at = opens.search(self._text, self._at).span()
                self._set_in_reasoning(name in REASONING_FIELDS)
            else:
                closing = closes and closes.match(self._text, self._at)
                self._at = closing.end() if closing else self._at
                self._set_in_reasoning(False)
                if name == CALLS_FIELD:
                    self._end_calls(whole=bool(closing) or not cut_off)

    def _set_in_reasoning(self, in_reasoning: bool) -> None:
        if in_reasoning != self.in_reasoning:
            self.in_reasoning = in_reasoning
            self._events.passed_markup()

    def _end_calls(self, *, whole: bool) -> None:
        region, parallel = self._text[self._start : self._at], self._config.tools.parallel
        calls = self._config.parse_calls(region) if whole and not self._code.in_code else []
        if not calls:
            self._events.add_text(region)
        for call in calls if parallel else calls[:1]:
            self._events.add_whole(call)
            self.done = not parallel


def _as_call(call: Mapping[str, Any]) -> ToolCall:
    arguments = call.get("arguments", call.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    return ToolCall(str(call["name"]), to_json({**arguments}))


def _flattened(found: Any) -> list[Any]:
    return [x for item in found for x in _flattened(item)] if isinstance(found, list) else [found]
