"""Describes the tools in the system prompt, for a chat template that does not.

The wording was tuned on SmolLM2, where a few words decide whether an agent works. Try any change on
the 1.7B model, with `examples/tool_agent.py`.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from tercet_engine.formats.chat import Message
from tercet_engine.formats.known_formats import DESCRIBED
from tercet_engine.formats.tool_calls import ToolCallFormat
from tercet_engine.formats.tools import Tool

_INSTRUCTIONS = """\
You can call functions to get what you need for the user's question.

You have access to the following tools:
<tools>{tools}</tools>

To call functions, your output MUST have exactly this format, with no other text:
{example}
If no function is needed, answer in plain text. \
After a function has returned, use its result to answer in plain text."""
_ARGUMENTS = {"argument": "value"}
_CALL = {"id": "example", "function": {"name": "tool_name", "arguments": _ARGUMENTS}}
# Without it, a small model repeats its call forever. It works only as turns, and not as text.
_EXAMPLE: Sequence[Message] = (
    {"role": "user", "content": "What is the value?"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "7", "tool_call_id": "example"},
    {"role": "assistant", "content": "The value is 7."},
)

PROSE = ToolCallFormat(first="I called ", middle=" with ", between=", and ", last=".")
"""For past calls when no tool may be called: a model that sees the markup would imitate it."""


def with_tool_prompt(
    messages: Sequence[Message], tools: Sequence[Tool], call_format: ToolCallFormat
) -> list[Message]:
    # Put `type` first: the model mistakes a leading `properties` for the name of an argument.
    typed = [replace(tool, parameters={"type": "object", **tool.parameters}) for tool in tools]
    text = _INSTRUCTIONS.format(
        tools=json.dumps([tool.definition() for tool in typed], ensure_ascii=False),
        example=call_format.write([("tool_name", _ARGUMENTS)]),
    )
    # In its own format, a model knows what to do with a result.
    example = _EXAMPLE if call_format is DESCRIBED else ()
    text += " The first exchange is only an example." if example else ""
    opening = [*takewhile(lambda message: message.get("role") == "system", messages)]
    text = "\n\n".join([*(message.get("content") or "" for message in opening), text])
    return [{"role": "system", "content": text}, *example, *messages[len(opening) :]]
