"""The Responses API's namespaces and custom tools, as the plain functions that a model knows."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from tercet_engine import Tool
from tercet_server.api.common.content import required
from tercet_server.api.common.conversation import INPUT, ToolFields
from tercet_server.api.common.fields import AnyCase, NullsAsAbsent, unwrapped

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


class _Member(ToolFields):
    format: _InputFormat | None = None

    def to_tool(self, name: str, param: str) -> Tool:
        if self.type == "function":
            return Tool(name, self.description, self.parameters, self.strict)
        description, given = self.description, self.format
        if grammar := given and given.as_lark(f"{param}.format"):
            description += f"\n\nIts {INPUT} must follow this Lark grammar:\n{grammar}"
        return Tool(name, description.lstrip(), _ONE_STRING, grammar=grammar or None)


class _ResponsesTool(_Member):
    tools: Annotated[list[Annotated[_Member, unwrapped("function")]], Field(fail_fast=True)] = []

    def echo(self) -> dict[str, Any]:
        if self.type == "function":
            return self.model_dump(exclude={"format", "tools"})
        return self.model_dump(exclude_unset=True, exclude_none=True)


ResponsesTool = Annotated[_ResponsesTool, unwrapped("function")]


class ToolName(NamedTuple):
    """How the client knows a tool."""

    name: str
    namespace: str | None
    is_custom: bool


class FlatTools:
    """A tool keeps its own name for the model, unless two have it. Hosted tools are left out."""

    def __init__(self, given: Sequence[_ResponsesTool], added: Sequence[_ResponsesTool]) -> None:
        """`added` come from the history, which may define a tool again. The latest is used."""
        latest = {(space, tool.name): (space, tool, "input") for space, tool, _ in _members(added)}
        own_members = (m for m in _members(given) if (m[0], m[1].name) not in latest)
        members = [
            m for m in (*own_members, *latest.values()) if m[1].type in ("function", "custom")
        ]
        counts = Counter(tool.name for _, tool, _ in members)
        self.offered: list[Tool] = []
        self.names: dict[str, ToolName] = {}
        for namespace, tool, param in members:
            own = required(tool.name, f"{param}.name")
            name = f"{namespace}.{own}" if namespace and counts[own] > 1 else own
            self.offered.append(tool.to_tool(name, param))
            self.names[name] = ToolName(own, namespace, tool.type == "custom")

    def name_for_model(self, name: str, namespace: str | None) -> str:
        return qualified if (qualified := f"{namespace}.{name}") in self.names else name


def _members(given: Sequence[_ResponsesTool]) -> Iterator[tuple[str | None, _Member, str]]:
    for index, tool in enumerate(given):
        if tool.type != "namespace":
            yield None, tool, f"tools[{index}]"
            continue
        namespace = required(tool.name, f"tools[{index}].name")
        for inner, member in enumerate(tool.tools):
            if tool.description and not inner:  # once is enough, as its tools are listed together
                description = f"{tool.description}\n\n{member.description}".rstrip()
                member = member.model_copy(update={"description": description})
            yield namespace, member, f"tools[{index}].tools[{inner}]"
