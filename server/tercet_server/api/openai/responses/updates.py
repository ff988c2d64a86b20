"""Items that change a conversation's tools and settings, from their place in it onward."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Annotated, Any

from pydantic import Field

from tercet_server.api.common.content import required
from tercet_server.api.common.conversation import ReasoningOptions, ToolReference
from tercet_server.api.common.fields import AlsoAccepts, NullsAsAbsent
from tercet_server.api.common.generation import Format
from tercet_server.api.openai.responses.tools import (
    BUILTIN,
    Defined,
    Key,
    ResponsesTool,
    members,
    name_of,
)
from tercet_server.http.errors import invalid


class TextOptions(NullsAsAbsent):
    format: Format | None = None


class _Entry(NullsAsAbsent):
    definition: ResponsesTool | None = None
    reference: ToolReference | None = None


class _ToolChanges(NullsAsAbsent):
    add: list[_Entry] = Field(default=[], fail_fast=True)
    remove: list[ToolReference] = Field(default=[], fail_fast=True)
    replace: list[_Entry] | None = Field(default=None, fail_fast=True)


def _list_as_additions(value: Any) -> Any:
    return {"add": [{"definition": tool} for tool in value]} if isinstance(value, list) else value


class Update(NullsAsAbsent):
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
                for each in members(entry.definition, "input"):
                    added[each.key], changes[each.key] = each, (next(time), True)
            elif entry.reference:
                restored.add(key := _key_of(entry.reference))
                changes[key] = next(time), True
            else:
                raise invalid("input: a tool to add needs a definition or a reference", "input")
    own = (each for i, tool in enumerate(given) for each in members(tool, f"tools[{i}]"))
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
