"""Tools, calls and results as plain text, for a chat template without tool support.

The wording was tuned on SmolLM2, where a few words decide whether an agent works. Try any change on
the 1.7B model, with `examples/tool_agent.py`.
"""

import json
from collections.abc import Sequence
from dataclasses import replace

from tercet_engine.formats.history import normalize_tool_messages
from tercet_engine.formats.tool_calls import FALLBACK_FORMAT
from tercet_engine.types.chat import Message
from tercet_engine.types.tools import Tool, Tools

_INSTRUCTIONS = """\
You can call functions to get what you need for the user's question.

You have access to the following tools:
<tools>{tools}</tools>

To call functions, your output MUST have exactly this format, with no other text:
{example}
Once a function's result has come, or if no function is needed, answer in plain text."""

# No tags here: a small model confuses any other tag with the one that it should write.
_RESULT = "The function {name} returned: {content}"
# For past calls when no tool may be called: a model that sees the markup would imitate it.
_PROSE_FORMAT = replace(
    FALLBACK_FORMAT, first="I called ", middle=" with ", between=", and ", last="."
)


def with_tool_prompt(messages: Sequence[Message], tools: Tools) -> list[Message]:
    can_call = bool(tools.allowed)
    result: list[Message] = []
    previous_role, follow_up = None, f"\n\n{_follow_up(tools)}"
    for message in normalize_tool_messages(messages):
        content = message.get("content") or ""
        if message.get("role") == "tool":
            content = _RESULT.format(name=message.get("name", "call"), content=content)
            if previous_role == "tool":
                content = f"{result.pop()['content'].removesuffix(follow_up)}\n{content}"
            result.append({"role": "user", "content": content + follow_up})
        elif functions := [call["function"] for call in message.get("tool_calls", ())]:
            calls = [(function["name"], function["arguments"]) for function in functions]
            written = (FALLBACK_FORMAT if can_call else _PROSE_FORMAT).write(calls)
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            result.append({**rest, "content": f"{content}\n{written}".lstrip("\n")})
        else:
            result.append(message)
        previous_role = message.get("role")
    if not can_call:
        return result
    text = _instructions(tools.offered)
    if result and result[0].get("role") == "system":
        text = f"{result.pop(0).get('content', '')}\n\n{text}"
    return [{"role": "system", "content": text}, *result]


def _follow_up(tools: Tools) -> str:
    """The text after a tool result. Without it, a small model repeats the same call forever."""
    if not tools.allowed:
        return "Now tell me the answer."
    if tools.required:
        return "Do not repeat that call. Which function comes next?"
    return (
        "Do not repeat that call. "
        "Tell me the answer in plain text, unless you need a different call first."
    )


def _instructions(tools: Sequence[Tool]) -> str:
    # Put `type` first: the model mistakes a leading `properties` for the name of an argument.
    typed = [replace(tool, parameters={"type": "object", **tool.parameters}) for tool in tools]
    return _INSTRUCTIONS.format(
        tools=json.dumps([tool.definition() for tool in typed], ensure_ascii=False),
        example=FALLBACK_FORMAT.write([("tool_name", {"argument": "value"})]),
    )
