"""The formats of tool calls that we can both read and enforce."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

Call = tuple[str, Mapping[str, Any]]
"""A tool's name and its arguments."""


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """Calls are written `first NAME middle ARGUMENTS between NAME middle ARGUMENTS last`."""

    first: str
    middle: str
    between: str | None
    """None if a turn holds one call at most."""
    last: str
    trigger: str | None
    """The start of `first` that only a call has. With None, calls must begin the reply."""
    argument: tuple[str, str, str] | None = None
    """What comes before a key, between it and its value, and after. None means one JSON object."""
    field: Mapping[str, Any]
    """How to read them, which is more tolerant: a field of a transformers response template."""
    mistral_rules: bool = False
    """Ids have nine characters, and only the assistant may speak after a result."""

    def write(self, calls: Sequence[Call]) -> str:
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


_NAMED = {"name": "{name}", "arguments": "{content}"}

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
        # One line break on each side is markup. More is the value's own, as in a file's text.
        "content_args": {
            "tag_pattern": r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
        },
        "transform": _NAMED,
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
        "transform": _NAMED,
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
        "transform": _NAMED,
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
        "transform": _NAMED,
    },
)

KNOWN = (HERMES, QWEN_XML, GLM, GLM_COMPACT, MISTRAL_LIST, MISTRAL, LLAMA)

DESCRIBED = replace(
    HERMES, first='<tool_call>[{"name": "', between='}, {"name": "', last="}]</tool_call>"
)
"""For a model whose template knows no tools. It is what SmolLM2 was trained on."""
