"""Finds out what markup a model uses, by having its chat template write a sample."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tercet_engine.formats.history import for_template
from tercet_engine.formats.parser import CALLS_FIELD, THOUGHT_FIELDS, ParserConfig
from tercet_engine.formats.tool_calls import KNOWN, ToolCallFormat
from tercet_engine.formats.tool_prompt import described
from tercet_engine.inputs.tokenizer import Tokenizer
from tercet_engine.types.chat import Chat
from tercet_engine.types.errors import InvalidRequestError, one_line
from tercet_engine.types.reasoning import ReasoningTags
from tercet_engine.types.tools import Tool, Tools

logger = logging.getLogger(__name__)

_THOUGHTS = (ReasoningTags("<think>", "</think>"), ReasoningTags("[THINK]", "[/THINK]"))

_NAME, _ARGUMENTS, _ID = "sample_tool", {"sample_key": "sample_value"}, "sampleid9"
_TOOL = Tool(
    _NAME,
    "sample_description",
    {"type": "object", "properties": {"sample_key": {"type": "string", "description": "A key."}}},
)


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    knows_tools: bool = False
    """Whether the chat template writes tools, calls and their results."""
    calls: ToolCallFormat | None = None
    """The format that it writes calls in, if that is one of ours."""
    thought: ReasoningTags | None = None
    response_template: Mapping[str, Any] | None = None
    """The checkpoint's own."""

    def is_read_its_own_way(self, tools: Tools, *, guided: bool) -> bool:
        """Whether the checkpoint's response template applies. We cannot enforce what it reads."""
        if self.response_template is None or self.calls or guided:
            return False
        reads_calls = self.knows_tools and CALLS_FIELD in self.response_template["fields"]
        return reads_calls or not tools.offered

    def adapted(self, chat: Chat, *, guided: bool) -> Chat:
        """The chat with its tools in a form that the template can write, and we can read back."""
        tools = chat.tools.offered
        readable = self.calls or not tools or self.is_read_its_own_way(chat.tools, guided=guided)
        if not (self.knows_tools and readable):
            return Chat(described(chat.messages, chat.tools), chat.template_kwargs)
        variables = {"tools": [tool.definition() for tool in tools]} if tools else {}
        return Chat(for_template(chat.messages, self.calls), {**chat.template_kwargs, **variables})


def detect_chat_format(tokenizer: Tokenizer) -> ChatFormat:
    response_template, sample = _usable(tokenizer.response_template), ""
    with suppress(InvalidRequestError):
        sample = tokenizer.render(_sample_chat())
    # One generation of Mistral's templates writes an id, which its models leave out.
    sample = sample.replace(f"[CALL_ID]{_ID}", "")
    knows_tools = all(f"sample_{word}" in sample for word in ("description", "value", "result"))
    thoughts = [
        *_thoughts_of(response_template or {}),
        *(thought for thought in _THOUGHTS if tokenizer.knows(thought.closing)),
    ]
    return ChatFormat(
        knows_tools=knows_tools,
        calls=_format_in(sample) if knows_tools else None,
        thought=next(iter(thoughts), None),
        response_template=response_template,
    )


def _usable(response_template: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    try:
        if response_template:
            ParserConfig(response_template, "", Tools(), None)
    except Exception as error:  # it may be for a newer transformers
        logger.warning("the model's response template is not used: %s", one_line(error))
        return None
    return response_template or None


def _sample_chat() -> Chat:
    call = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
    messages: list[dict[str, Any]] = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "sample_result", "tool_call_id": _ID, "name": _NAME},
    ]
    return Chat(messages, {"tools": [_TOOL.definition()]})


def _format_in(sample: str) -> ToolCallFormat | None:
    """An exact match is best. Failing that, fine-tunes often differ only in their spacing."""
    for tidy in (str, lambda text: re.sub(r"\s", "", text)):
        for known in KNOWN:
            # The end is left out, as some templates write an id there.
            if tidy(known.write([(_NAME, _ARGUMENTS)]).removesuffix(known.last)) in tidy(sample):
                return known
    return None


def _thoughts_of(response_template: Mapping[str, Any]) -> list[ReasoningTags]:
    fields = [response_template.get("fields", {}).get(name, {}) for name in THOUGHT_FIELDS]
    tags = [(field.get("open"), field.get("close")) for field in fields]
    return [ReasoningTags(*pair) for pair in tags if all(isinstance(tag, str) for tag in pair)]
