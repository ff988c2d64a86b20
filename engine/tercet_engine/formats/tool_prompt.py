"""Tools, calls and results as plain text, for a chat template that knows none of them.

The wording was tuned on SmolLM2, where a few words decide whether an agent works. Try any change on
the 1.7B model, with `examples/tool_agent.py`.
"""

import json
from collections.abc import Sequence
from dataclasses import replace

from tercet_engine.formats.history import tidy
from tercet_engine.formats.tool_calls import DESCRIBED
from tercet_engine.types.chat import Message
from tercet_engine.types.tools import Tool, Tools

_INSTRUCTIONS = """\
You can call functions to get what you need for the user's question.

You have access to the following tools:
<tools>{tools}</tools>

To call functions, your output MUST have exactly this format, with no other text:
{example}
Once a function's result has come, or if no function is needed, answer in plain text."""

# Not in tags: a small model takes any second tag for the one that it should write.
_RESULT = "The function {name} returned: {content}"
# With nothing to call, a model that has seen the markup would only copy it.
_IN_WORDS = replace(DESCRIBED, first="I called ", middle=" with ", between=", and ", last=".")


def described(messages: Sequence[Message], tools: Tools) -> list[Message]:
    callable_tools = bool(tools.allowed)
    result: list[Message] = []
    role_before, go_on = None, f"\n\n{_what_next(tools)}"
    for message in tidy(messages):
        content = message.get("content") or ""
        if message.get("role") == "tool":
            content = _RESULT.format(name=message.get("name", "call"), content=content)
            if role_before == "tool":
                content = f"{result.pop()['content'].removesuffix(go_on)}\n{content}"
            result.append({"role": "user", "content": content + go_on})
        elif functions := [call["function"] for call in message.get("tool_calls", ())]:
            calls = [(function["name"], function["arguments"]) for function in functions]
            written = (DESCRIBED if callable_tools else _IN_WORDS).write(calls)
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            result.append({**rest, "content": f"{content}\n{written}".lstrip("\n")})
        else:
            result.append(message)
        role_before = message.get("role")
    if not callable_tools:
        return result
    text = _instructions(tools.offered)
    if result and result[0].get("role") == "system":
        text = f"{result.pop(0).get('content', '')}\n\n{text}"
    return [{"role": "system", "content": text}, *result]


def _what_next(tools: Tools) -> str:
    """Without this after a result, a small model makes the same call for ever."""
    if not tools.allowed:
        return "Now tell me the answer."
    if tools.required:
        return "Do not repeat that call. Which function comes next?"
    return (
        "Do not repeat that call. "
        "Tell me the answer in plain text, unless you need a different call first."
    )


def _instructions(tools: Sequence[Tool]) -> str:
    # If a schema begins with `properties`, that is taken for the name of an argument.
    typed = [replace(tool, parameters={"type": "object", **tool.parameters}) for tool in tools]
    return _INSTRUCTIONS.format(
        tools=json.dumps([tool.definition() for tool in typed], ensure_ascii=False),
        example=DESCRIBED.write([("tool_name", {"argument": "value"})]),
    )
