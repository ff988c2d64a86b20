"""How a model writes reasoning and tool calls. It is detected by rendering a sample chat."""

import logging
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tercet_engine.formats.history import for_template
from tercet_engine.formats.parser import CALLS_FIELD, REASONING_FIELDS, ParserConfig
from tercet_engine.formats.tool_calls import FALLBACK_FORMAT, KNOWN_FORMATS, ToolCallFormat
from tercet_engine.formats.tool_prompt import with_tool_prompt
from tercet_engine.types.chat import Chat
from tercet_engine.types.constraints import Constraint, OneOf, Regex
from tercet_engine.types.errors import InvalidRequestError, one_line
from tercet_engine.types.reasoning import ReasoningTags
from tercet_engine.types.tools import Tool, Tools

logger = logging.getLogger(__name__)

_KNOWN_TAGS = (ReasoningTags("<think>", "</think>"), ReasoningTags("[THINK]", "[/THINK]"))

_NAME, _ARGUMENTS, _ID = "sample_tool", {"sample_key": "sample_value"}, "sampleid9"
_TOOL = Tool(
    _NAME,
    "sample_description",
    {"type": "object", "properties": {"sample_key": {"type": "string", "description": "A key."}}},
)


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    template_has_tools: bool
    """Whether the chat template writes tools, calls and their results."""
    native_calls: ToolCallFormat | None
    """The format that it writes calls in, if that is one that we know."""
    reasoning: ReasoningTags | None
    response_template: Mapping[str, Any] | None
    """The checkpoint's own description of its replies, for transformers' parser."""

    @property
    def calls(self) -> ToolCallFormat:
        """The format that calls are parsed and enforced in."""
        return self.native_calls or FALLBACK_FORMAT

    def adapt_tools(self, chat: Chat, *, constrained: bool) -> Chat:
        """Put a chat's tools and calls in a form that the template can write, and we can parse."""
        tools = chat.tools.offered
        if not (tools or any("tool_calls" in m or m.get("role") == "tool" for m in chat.messages)):
            return chat
        parsable = self._uses_response_template(chat.tools, constrained or chat.tools.need_grammar)
        if not (self.template_has_tools and (self.native_calls or parsable or not tools)):
            return Chat(with_tool_prompt(chat.messages, chat.tools), chat.template_kwargs)
        variables = {"tools": [tool.definition() for tool in tools]} if tools else {}
        messages = for_template(chat.messages, self.native_calls)
        return Chat(messages, {**chat.template_kwargs, **variables})

    def reasoning_after(
        self, prompt: str, chat: Chat | None, constraint: Constraint | None
    ) -> ReasoningTags | None:
        """The tags of the reasoning that a reply to this prompt may begin with, if any."""
        tags = self.reasoning
        if chat and chat.continued_text:
            if tags and tags.is_open_after(chat.continued_text):
                return tags._replace(begun=True)
            if constraint or chat.tools.required:
                problem = "messages: a reply that has begun cannot be constrained, or made a call"
                raise InvalidRequestError(problem, "messages")
            return None
        # A text completion is returned unparsed, so its constraint has to hold from the start.
        if not tags or (constraint and not chat) or prompt.rstrip().endswith(tags.closing.rstrip()):
            return None
        if prompt.rstrip().endswith(tags.opening.rstrip()):
            return tags._replace(begun=True)
        # A constraint that spells out the opening tag covers the reasoning too.
        text = repr(constraint).replace("\\", "") if isinstance(constraint, Regex | OneOf) else ""
        return None if tags.opening in text else tags

    def parser_config(
        self, prompt: str, tools: Tools, reasoning: ReasoningTags | None, *, constrained: bool
    ) -> ParserConfig | None:
        """None if a reply to this chat can only be plain text."""
        if self.response_template and self._uses_response_template(tools, constrained):
            return ParserConfig(self.response_template, prompt, tools, None)
        return ParserConfig.of(reasoning, self.calls, tools) if reasoning or tools.offered else None

    def _uses_response_template(self, tools: Tools, constrained: bool) -> bool:
        """We cannot write a grammar for its format, so a constrained reply uses one of ours."""
        if self.response_template is None or self.native_calls or constrained:
            return False
        parses_calls = self.template_has_tools and CALLS_FIELD in self.response_template["fields"]
        return parses_calls or not tools.offered


def detect_chat_format(
    render: Callable[[Chat], str],
    knows_tag: Callable[[str], bool],
    response_template: Mapping[str, Any] | None,
) -> ChatFormat:
    response_template, sample = _if_usable(response_template), ""
    with suppress(InvalidRequestError):
        sample = render(_sample_chat())
    # One generation of Mistral's templates writes an id, which its models leave out.
    sample = sample.replace(f"[CALL_ID]{_ID}", "")
    has_tools = all(f"sample_{word}" in sample for word in ("description", "value", "result"))
    known = [tags for tags in _KNOWN_TAGS if knows_tag(tags.closing)]
    reasoning = _reasoning_tags_in(response_template or {}) + known
    return ChatFormat(
        template_has_tools=has_tools,
        native_calls=_call_format_in(sample) if has_tools else None,
        reasoning=next(iter(reasoning), None),
        response_template=response_template,
    )


def _if_usable(response_template: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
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


def _call_format_in(sample: str) -> ToolCallFormat | None:
    """An exact match is best. Failing that, fine-tunes often differ only in their whitespace."""
    for tidy in (str, lambda text: re.sub(r"\s", "", text)):
        for known in KNOWN_FORMATS:
            # The end is left out, as some templates write an id there.
            if tidy(known.write([(_NAME, _ARGUMENTS)]).removesuffix(known.last)) in tidy(sample):
                return known
    return None


def _reasoning_tags_in(response_template: Mapping[str, Any]) -> list[ReasoningTags]:
    fields = [response_template.get("fields", {}).get(name, {}) for name in REASONING_FIELDS]
    tags = [(field.get("open"), field.get("close")) for field in fields]
    return [ReasoningTags(*pair) for pair in tags if all(isinstance(tag, str) for tag in pair)]
