"""Describes the tools in the system prompt, for a chat template that does not.

The wording was tuned on SmolLM2, where a few words decide whether an agent works. Try any change on
the 1.7B model, with `examples/tool_agent.py`.
"""

import json
from collections.abc import Sequence
from dataclasses import replace

from tercet_engine.formats.tool_calls import ToolCallFormat
from tercet_engine.types.chat import Message
from tercet_engine.types.tools import Tool

_INSTRUCTIONS = """\
You can call functions to get what you need for the user's question.

You have access to the following tools:
<tools>{tools}</tools>

To call functions, your output MUST have exactly this format, with no other text:
{example}
If no function is needed, answer in plain text. \
After a function has returned, use its result to answer in plain text."""
# Without these, a small model repeats its call forever.
_EXAMPLES = """ Examples:
user: The function add returned: 7
assistant: The result is 7.
user: The function find_book returned: 0 books
assistant: There are no books."""

PROSE = ToolCallFormat(first="I called ", middle=" with ", between=", and ", last=".")
"""For past calls when no tool may be called: a model that sees the markup would imitate it."""


def with_tool_prompt(
    messages: Sequence[Message],
    tools: Sequence[Tool],
    call_format: ToolCallFormat,
    *,
    results_as_text: bool,
) -> list[Message]:
    # Put `type` first: the model mistakes a leading `properties` for the name of an argument.
    typed = [replace(tool, parameters={"type": "object", **tool.parameters}) for tool in tools]
    text = _INSTRUCTIONS.format(
        tools=json.dumps([tool.definition() for tool in typed], ensure_ascii=False),
        example=call_format.write([("tool_name", {"argument": "value"})]),
    )
    text += _EXAMPLES if results_as_text else ""
    if messages[0].get("role") == "system":
        text, messages = f"{messages[0].get('content', '')}\n\n{text}", messages[1:]
    return [{"role": "system", "content": text}, *messages]
