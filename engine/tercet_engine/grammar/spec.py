"""What a reply's grammar is written from."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from tercet_engine.formats.parser import ReplyFormat
from tercet_engine.formats.schemas import normalize_schema
from tercet_engine.formats.tools import Tool, Tools
from tercet_engine.grammar.document import SchemaDocument
from tercet_engine.types.constraints import Constraint, JsonSchema, OneOf

_ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}


@dataclass(frozen=True)
class GrammarSpec:
    constraint: Constraint | None
    reply: ReplyFormat
    special_tokens: Mapping[str, int]

    @property
    def loose_tools(self) -> list[Tool]:
        return [tool for tool in self.reply.tools.allowed if not (tool.strict or tool.grammar)]

    def digest(self) -> bytes:
        """Equal for specs that are written alike. This blocks."""
        tools, constraint = self.reply.tools, self.constraint
        reply = replace(
            self.reply, tools=Tools(tools.allowed, tools.required, None, tools.parallel)
        )
        if isinstance(constraint, JsonSchema):  # a caller's own containers may not show all of it
            constraint = replace(constraint, schema=normalize_schema(constraint.schema))
        elif isinstance(constraint, OneOf):
            constraint = OneOf([*constraint.texts])
        return hashlib.sha256(ascii((constraint, reply)).encode()).digest()

    def documents(self) -> dict[str, SchemaDocument]:
        """Each tool's schema by its name, and the constraint's by the empty name. This blocks."""
        found = {
            tool.name: SchemaDocument(tool.parameters, strict=tool.strict, tool=tool.name)
            for tool in self.reply.tools.allowed
        }
        if isinstance(constraint := self.constraint, JsonSchema):
            found[""] = SchemaDocument(constraint.schema, strict=constraint.strict)
        return found

    def loosest(self) -> Self:
        """Any arguments pass, for each tool that is not strict."""
        tools, loose = self.reply.tools, {tool.name for tool in self.loose_tools}
        offered = [
            replace(tool, parameters=_ANY_ARGUMENTS) if tool.name in loose else tool
            for tool in tools.offered
        ]
        return replace(self, reply=replace(self.reply, tools=replace(tools, offered=offered)))
