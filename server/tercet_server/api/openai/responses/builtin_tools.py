"""The tools that OpenAI defines and the client runs, as functions that any model can call."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tercet_server.api.common.content import joined, result_text
from tercet_server.api.common.rendering import Json

_TEXT, _INTEGER = {"type": "string"}, {"type": "integer"}
_TEXTS = {"type": "array", "items": _TEXT, "minItems": 1}


def _object(required: Json, **optional: Json) -> Json:
    properties = {"properties": required | optional, "required": [*required]}
    return {"type": "object", **properties, "additionalProperties": False}


class BuiltinTool(NamedTuple):
    """Its calls are items of the type `NAME_call`, which hold the arguments under `field`."""

    description: str
    parameters: Json
    field: str
    to_field: Callable[[Json], Json] = dict
    to_arguments: Callable[[Json], Json] = dict


def _without_blanks(action: Json) -> Json:
    return {k: v for k, v in action.items() if k != "type" and v not in (None, {})}


def _to_operation(arguments: Json) -> Json:
    kind = arguments.get("operation")
    diff = {} if kind == "delete_file" else {"diff": arguments.get("diff")}
    return {"type": kind, "path": arguments.get("path"), **diff}


def _from_operation(operation: Json) -> Json:
    kind, path, diff = map(operation.get, ("type", "path", "diff"))
    return {"operation": kind, "path": path, "diff": diff or ""}


BUILTIN_TOOLS = {
    "shell": BuiltinTool(
        "Run shell commands on the user's machine, one after another, and get their output. Each "
        'of `commands` is a whole line, as in ["ls -l | head"].',
        _object({"commands": _TEXTS}, timeout_ms=_INTEGER, max_output_length=_INTEGER),
        "action",
        to_arguments=_without_blanks,
    ),
    "local_shell": BuiltinTool(
        "Run a program on the user's machine, and get its output. `command` is the program and "
        'its arguments, as in ["bash", "-c", "ls | wc"].',
        _object({"command": _TEXTS}, working_directory=_TEXT, timeout_ms=_INTEGER),
        "action",
        lambda arguments: {"type": "exec", "env": {}, **arguments},
        _without_blanks,
    ),
    "apply_patch": BuiltinTool(
        "Create, update or delete the file at `path`. To create it, `diff` has each of its lines "
        "after a `+`. To update it, each hunk of `diff` is a line `@@`, then unchanged lines after "
        "a space, removed lines after a `-` and added lines after a `+`, with no line numbers. To "
        "delete it, `diff` is empty.",
        # Not `type`, as in the item: some templates take a property of that name for a keyword.
        _object(
            {
                "operation": _TEXT | {"enum": ["create_file", "update_file", "delete_file"]},
                "path": _TEXT,
                "diff": _TEXT,
            }
        ),
        "operation",
        _to_operation,
        _from_operation,
    ),
    "tool_search": BuiltinTool(
        "Search for more tools, which can then be called.", _object({"query": _TEXT}), "arguments"
    ),
}


def shell_output_text(output: Any) -> str:
    """What each command printed and how it ended, as a terminal would show it."""
    if not (isinstance(output, list) and all(isinstance(each, dict) for each in output)):
        return result_text(output)
    lines = []
    for each in output:
        lines += [result_text(each.get("stdout")), result_text(each.get("stderr"))]
        match each.get("outcome"):
            case {"type": "timeout"}:
                lines.append("[Timed out]\n")
            case {"exit_code": int(code)}:
                lines.append(f"[Exit code {code}]\n")
    return joined(lines).removesuffix("\n")
