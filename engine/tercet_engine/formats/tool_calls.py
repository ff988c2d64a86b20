"""The tool call formats that we can both parse and enforce with a grammar."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

_NameAndArguments = tuple[str, Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """Calls are written `first NAME middle ARGUMENTS between NAME middle ARGUMENTS last`."""

    first: str
    middle: str
    between: str | None
    """None if a turn holds one call at most."""
    last: str
    trigger: str | None
    """The prefix of `first` that marks a tool call. If None, calls must begin the reply."""
    argument: tuple[str, str, str] | None = None
    """In XML formats, the text before a key, before its value, and after that. None means JSON."""
    field: Mapping[str, Any]
    """How to parse calls, more leniently than they are written: a `response_template` field."""
    mistral_rules: bool = False
    """Whether call ids must have nine characters, and no user message may follow a tool result."""

    def write(self, calls: Sequence[_NameAndArguments]) -> str:
        written = (name + self.middle + self._arguments(arguments) for name, arguments in calls)
        return self.first + (self.between or "").join(written) + self.last

    def _arguments(self, arguments: Mapping[str, Any]) -> str:
        if self.argument is None:
            return _json(arguments)
        before, middle, after = self.argument
        return "".join(
            before + key + middle + (value if isinstance(value, str) else _json(value)) + after
            for key, value in arguments.items()
        )


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


_NAME_AND_ARGUMENTS = {"name": "{name}", "arguments": "{content}"}

HERMES = ToolCallFormat(
    first='<tool_call>\n{"name": "',
    middle='", "arguments": ',
    between='}\n</tool_call>\n<tool_call>\n{"name": "',
    last="}\n</tool_call>",
    trigger="<tool_call>",
    field={"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
)

QWEN_XML = ToolCallFormat(
    first="<tool_call>\n<function=",
    middle=">\n",
    between="</function>\n</tool_call>\n<tool_call>\n<function=",
    last="</function>\n</tool_call>",
    trigger="<tool_call>",
    argument=("<parameter=", ">\n", "\n</parameter>\n"),
    field={
        "open_pattern": r"<tool_call>\s*<function=(?P<name>[^<>\n]+)>",
        "close_pattern": r"</function>\s*</tool_call>",
        "content": "xml-inline",
        # One newline on each side is markup. Any others are part of the value.
        "content_args": {
            "tag_pattern": r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
        },
        "transform": _NAME_AND_ARGUMENTS,
    },
)

GLM = ToolCallFormat(
    first="<tool_call>",
    middle="\n",
    between="</tool_call>\n<tool_call>",
    last="</tool_call>",
    trigger="<tool_call>",
    argument=("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
    field={
        "open_pattern": r"<tool_call>\s*(?P<name>[^<\s]+)",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<arg_key>(?P<key>[^<>]+)</arg_key>\s*"
            r"<arg_value>(?P<value>.*?)</arg_value>"
        },
        "transform": _NAME_AND_ARGUMENTS,
    },
)

GLM_COMPACT = replace(
    GLM,
    middle="",
    between="</tool_call><tool_call>",
    argument=("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
)

MISTRAL_LIST = ToolCallFormat(
    first='[TOOL_CALLS][{"name": "',
    middle='", "arguments": ',
    between='}, {"name": "',
    last="}]",
    trigger="[TOOL_CALLS]",
    field={"open": "[TOOL_CALLS]", "content": "json"},
    mistral_rules=True,
)

MISTRAL = ToolCallFormat(
    first="[TOOL_CALLS]",
    middle="[ARGS]",
    between="[TOOL_CALLS]",
    last="",
    trigger="[TOOL_CALLS]",
    field={
        "open_pattern": r"\[TOOL_CALLS\]\s*(?P<name>[^\[\s]+)(?:\[CALL_ID\]\w*)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        "content": "json",
        "transform": _NAME_AND_ARGUMENTS,
    },
    mistral_rules=True,
)

LLAMA = ToolCallFormat(
    first='{"name": "',
    middle='", "parameters": ',
    between=None,
    last="}",
    trigger=None,
    field={
        "open_pattern": r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"{\s]+)",\s*'
        r'"(?:parameters|arguments)":',
        "close_pattern": r'\}[\s;]*(?=\{\s*"(?:name|type)"|\Z)',
        "content": "json",
        "transform": _NAME_AND_ARGUMENTS,
    },
)

KNOWN_FORMATS = (HERMES, QWEN_XML, GLM, GLM_COMPACT, MISTRAL_LIST, MISTRAL, LLAMA)

FALLBACK_FORMAT = replace(
    HERMES, first='<tool_call>[{"name": "', between='}, {"name": "', last="}]</tool_call>"
)
"""The fallback for chat templates without tool support. SmolLM2 was trained on this format."""
