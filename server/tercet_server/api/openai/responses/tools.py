"""The Responses API's tools, as the plain functions that a model knows, and updates to them."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Annotated, Any, Literal, NamedTuple

from tercet_engine import Tool
from tercet_server.api.common.content import required
from tercet_server.api.common.conversation import INPUT, ReasoningOptions, ToolFields, ToolReference
from tercet_server.api.common.fields import AlsoAccepts, AnyCase, Many, NullsAsAbsent, unwrapped
from tercet_server.api.common.generation import Format
from tercet_server.api.openai.responses.builtin_tools import BUILTIN_TOOLS
from tercet_server.http.errors import invalid, unsupported

BUILTIN = "builtin"
"""The namespace of the tools that have a type and no name."""

_HOSTED = (
    "clock",
    "code_interpreter",
    "file_search",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
    "web_search",
)
_ONE_STRING = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}


class _InputFormat(NullsAsAbsent):
    type: Annotated[Literal["text", "grammar"], AnyCase] = "text"
    syntax: Annotated[Literal["lark", "regex"], AnyCase] | None = None
    definition: str | None = None

    def as_lark(self, param: str) -> str | None:
        if self.type == "text":
            return None
        definition = required(self.definition, f"{param}.definition")
        if self.syntax != "regex":
            return definition
        slashes_escaped = re.sub(r"(\\.)|/", lambda found: found[1] or r"\/", definition)
        return "start: /{}/".format(slashes_escaped.replace("\n", r"\n"))


class _Environment(NullsAsAbsent):
    type: str = "local"
    skills: list[Any] = []


class _Member(ToolFields):
    format: _InputFormat | None = None
    environment: Annotated[_Environment, unwrapped()] = _Environment()
    execution: str | None = None

    @property
    def is_hosted(self) -> bool:
        if self.type == "shell":
            return self.environment.type != "local"
        if self.type in ("tool_search", "video_read"):
            return self.execution != "client"
        return self.type.startswith(_HOSTED)

    def to_tool(self, name: str, param: str) -> Tool:
        self.check_callers(param)
        if self.type == "function":
            return Tool(name, self.description, self.parameters, self.strict)
        if self.type != "custom":
            return self._as_builtin(name, param)
        description, given = self.description, self.format
        if grammar := given and given.as_lark(f"{param}.format"):
            description += f"\n\nIts {INPUT} must follow this Lark grammar:\n{grammar}"
        return Tool(name, description.lstrip(), _ONE_STRING, grammar=grammar or None)

    def _as_builtin(self, name: str, param: str) -> Tool:
        if not (builtin := BUILTIN_TOOLS.get(self.type)):
            raise unsupported(f"a tool of the type {self.type!r:.40}", param)
        description = self.description or builtin.description
        if self.type == "tool_search":  # its arguments are the client's to define
            return Tool(name, description, self.parameters or builtin.parameters)
        if skills := self.environment.skills:
            listed = json.dumps(skills, ensure_ascii=False)
            description += f"\n\nTo use one of these skills, read SKILL.md in its path: {listed}"
        # Strict, as other arguments could not be made into its item.
        return Tool(name, description, builtin.parameters, strict=True)


class _ResponsesTool(_Member):
    tools: Many[Annotated[_Member, unwrapped("function")]] = []

    def echo(self) -> dict[str, Any]:
        if self.type == "function":
            return self.model_dump(include={"type", "name", "description", "parameters", "strict"})
        return self.model_dump(exclude_unset=True, exclude_none=True)


ResponsesTool = Annotated[_ResponsesTool, unwrapped("function")]


Key = tuple[str | None, str | None]
"""A namespace and a name. With no name it is all of that namespace, and with neither all tools."""


class Defined(NamedTuple):
    """A tool, with the client's name for it and its place in the request."""

    namespace: str | None
    name: str
    tool: _Member
    param: str

    @property
    def key(self) -> Key:
        return self.namespace, self.name


class FlatTools:
    """A tool keeps its own name for the model, unless two have it.

    Hosted tools are left out: agents offer them unasked, and work without them.
    """

    def __init__(self, tools: Iterable[Defined]) -> None:
        kept = [each for each in tools if not each.tool.is_hosted]
        counts = Counter(each.name for each in kept)
        self.offered: list[Tool] = []
        self.by_name: dict[str, Defined] = {}
        for each in kept:
            is_qualified = each.namespace and counts[each.name] > 1
            name = f"{each.namespace}.{each.name}" if is_qualified else each.name
            self.offered.append(each.tool.to_tool(name, each.param))
            self.by_name[name] = each

    def name_for_model(self, name: str, namespace: str | None) -> str:
        return qualified if (qualified := f"{namespace}.{name}") in self.by_name else name


def name_of(tool: ToolReference, param: str) -> tuple[str | None, str]:
    """Its namespace and its name."""
    if tool.type in ("function", "custom", "tool"):
        return tool.namespace, required(tool.name, f"{param}.name")
    return BUILTIN, tool.type


def _members(tool: _ResponsesTool, param: str) -> Iterator[Defined]:
    """The tools of a namespace, or else this one."""
    if tool.type != "namespace":
        yield Defined(*name_of(tool, param), tool, param)
        return
    namespace = required(tool.name, f"{param}.name")
    for index, member in enumerate(tool.tools):
        if tool.description and not index:  # once is enough, as its tools are listed together
            description = f"{tool.description}\n\n{member.description}".rstrip()
            member = member.model_copy(update={"description": description})
        place = f"{param}.tools[{index}]"
        yield Defined(namespace, name_of(member, place)[1], member, place)


class TextOptions(NullsAsAbsent):
    format: Format | None = None


class _Entry(NullsAsAbsent):
    definition: ResponsesTool | None = None
    reference: ToolReference | None = None


class _ToolChanges(NullsAsAbsent):
    add: Many[_Entry] = []
    remove: Many[ToolReference] = []
    replace: Many[_Entry] | None = None


def _list_as_additions(value: Any) -> Any:
    return {"add": [{"definition": tool} for tool in value]} if isinstance(value, list) else value


class Update(NullsAsAbsent):
    """An item that changes a conversation's tools and settings, from its place in it onward."""

    tools: Annotated[_ToolChanges, AlsoAccepts(_list_as_additions)] = _ToolChanges()
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()


def tools_in_effect(given: Sequence[ResponsesTool], updates: Sequence[Update]) -> Iterator[Defined]:
    """Of the changes to a tool, to its namespace and to all tools, the latest holds."""
    added: dict[Key, Defined] = {}
    changes: dict[Key, tuple[int, bool]] = {}  # when each was last turned on or off
    restored: set[Key] = set()
    time = count()
    for update in (each.tools for each in updates):
        if update.replace is not None:
            changes[None, None] = next(time), False
        for reference in update.remove:
            changes[_key_of(reference)] = next(time), False
        for entry in (*(update.replace or ()), *update.add):
            if entry.definition:
                for each in _members(entry.definition, "input"):
                    added[each.key], changes[each.key] = each, (next(time), True)
            elif entry.reference:
                restored.add(key := _key_of(entry.reference))
                changes[key] = next(time), True
            else:
                raise invalid("input: a tool to add needs a definition or a reference", "input")
    own = (each for i, tool in enumerate(given) for each in _members(tool, f"tools[{i}]"))
    defined = [*(each for each in own if each.key not in added), *added.values()]
    for space, name in restored.difference(*map(_keys_of, defined)):
        if space != BUILTIN:
            raise invalid(f"input: {name or space!r:.60} is added, but is not a tool", "input")
    # Unless the client runs a search, nothing would ever load the deferred tools.
    defers = any(each.tool.type == "tool_search" and not each.tool.is_hosted for each in defined)
    for each in defined:
        at_first = -1, not (defers and each.tool.defer_loading)
        _, is_on = max(changes.get(key, at_first) for key in _keys_of(each))
        if is_on:
            yield each


def _key_of(reference: ToolReference) -> Key:
    if reference.type == "namespace":
        return required(reference.name, "input.tools.name"), None
    return name_of(reference, "input.tools")


def _keys_of(tool: Defined) -> Sequence[Key]:
    return tool.key, (tool.namespace, None), (None, None)
