"""The tools of a Messages request: those that Anthropic defines, and those that come and go."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from tercet_engine import Tool
from tercet_server.api.common.content import required
from tercet_server.api.common.conversation import ToolFields
from tercet_server.api.common.fields import NullsAsAbsent, unwrapped
from tercet_server.api.common.rendering import Json
from tercet_server.http.errors import invalid, unsupported

_HOSTED = "advisor", "code_execution", "mcp_toolset", "tool_search_tool", "web_fetch", "web_search"

_TEXT, _INTEGER = {"type": "string"}, {"type": "integer"}
_EDITING = (
    "`view` shows a folder, or a file with the first and last line of `view_range`. `create` "
    "writes `file_text`. `str_replace` replaces `old_str`, which must occur exactly once, with "
    "`new_str`. `insert` adds `insert_text` after the line `insert_line`."
)


def _file_commands(*more: str, needs: list[str], **arguments: Json) -> Json:
    properties = {
        "command": {"type": "string", "enum": ["view", "create", "str_replace", "insert", *more]},
        **dict.fromkeys(["path", "file_text", "old_str", "new_str"], _TEXT),
        "insert_line": _INTEGER,
        "insert_text": _TEXT,
        "view_range": {"type": "array", "items": _INTEGER},
        **arguments,
    }
    return {"type": "object", "properties": properties, "required": needs}


_BASH = Tool(
    "bash",
    "Run `command` in a bash session that keeps its state. Or set `restart` to start a new one.",
    {"type": "object", "properties": {"command": _TEXT, "restart": {"type": "boolean"}}},
)
# The client runs these, but sends no schema: Anthropic's models know them by heart.
_BUILT_IN = {
    "bash_20241022": _BASH,
    "bash_20250124": _BASH,
    "text_editor_20250728": Tool(
        "str_replace_based_edit_tool",
        f"View and edit the file at `path`. {_EDITING}",
        _file_commands(needs=["command", "path"]),
    ),
    "memory_20250818": Tool(
        "memory",
        f"Keep notes between conversations, in files whose `path` is under /memories. {_EDITING} "
        "`delete` removes `path`. `rename` moves `old_path` to `new_path`.",
        _file_commands("delete", "rename", needs=["command"], old_path=_TEXT, new_path=_TEXT),
    ),
}


class _MessagesTool(ToolFields):
    input_examples: list[Any] = []

    @property
    def is_hosted(self) -> bool:
        return self.type.startswith(_HOSTED)

    def to_tool(self, param: str) -> Tool:
        self.check_callers(param)
        if self.type in ("custom", "function"):
            name = required(self.name, f"{param}.name")
            description, parameters = self.description, self.parameters
        elif known := _BUILT_IN.get(self.type):
            name, description, parameters = known.name, known.description, dict(known.parameters)
            if self.name != name:
                raise invalid(f"{param}.name: Input should be {name!r}", f"{param}.name")
        else:
            raise unsupported(f"a tool of the type {self.type!r:.40}", param)
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            description = f"{description}\n\nExamples of its input: {examples}".lstrip()
        return Tool(name, description, parameters, self.strict)


MessagesTool = Annotated[_MessagesTool, unwrapped("function")]


class ChangedTool(NullsAsAbsent):
    """The `tool` of a `tool_addition` or `tool_removal` block."""

    type: str = "tool_reference"
    name: str | None = None
    definition: MessagesTool | None = None


class ToolSet:
    """A request's tools, as the changes in its history leave them."""

    def __init__(self, given: Sequence[_MessagesTool]) -> None:
        self._given = [(tool, f"tools[{index}]") for index, tool in enumerate(given)]
        self._given_names = {tool.name for tool in given}
        self._added: dict[str | None, tuple[_MessagesTool, str]] = {}
        self._is_on: dict[str | None, bool] = {}

    def change(self, kind: str, changed: ChangedTool, param: str) -> None:
        is_addition = kind == "tool_addition"
        if is_addition and changed.definition:
            name = changed.definition.name
            self._added[name] = changed.definition, f"{param}.definition"
        elif changed.type == "tool_reference":
            name = required(changed.name, f"{param}.name")
            if is_addition and name not in self._given_names and name not in self._added:
                raise invalid(f"{param}: no tool is named {name!r:.60}", param)
        else:
            raise unsupported(f"a change of the type {changed.type!r:.40}", param)
        self._is_on[name] = is_addition

    def load(self, name: str) -> None:
        """A search has found it, or it is chosen. That does not bring back one that was removed."""
        self._is_on.setdefault(name, True)

    def offered(self) -> Iterator[Tool]:
        """Hosted tools are left out: agents offer them unasked, and work without them."""
        kept = ((tool, param) for tool, param in self._given if tool.name not in self._added)
        defined = [*kept, *self._added.values()]
        # A hosted search is left out too, so nothing would ever load the deferred tools.
        loads_all = any(tool.type.startswith("tool_search_tool") for tool, _ in defined)
        for tool, param in defined:
            is_on = self._is_on.get(tool.name, loads_all or not tool.defer_loading)
            if is_on and not tool.is_hosted:
                yield tool.to_tool(param)
