"""What a reply's grammar is written from, and how that is relaxed when it does not compile."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from tercet_engine.formats.parser import ReplyFormat
from tercet_engine.grammar.lark_grammar import WrittenGrammar, write_grammar
from tercet_engine.types.constraints import Constraint, JsonSchema
from tercet_engine.types.schemas import Path, keyword_paths, normalize_schema
from tercet_engine.types.tools import Tool

_ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}


class Pruned(NamedTuple):
    """A schema without the keywords that llguidance cannot enforce."""

    schema: Mapping[str, Any]
    removed: Sequence[Path]


@dataclass(frozen=True)
class GrammarSpec:
    constraint: Constraint | None
    reply: ReplyFormat
    special_tokens: Mapping[str, int]

    @property
    def param(self) -> str:
        """The field of the request that it comes from."""
        return "constraint" if self.constraint else "tools"

    @cached_property
    def written(self) -> WrittenGrammar:
        """This blocks."""
        constraint = self.constraint
        if isinstance(constraint, JsonSchema):
            constraint = JsonSchema(normalize_schema(constraint.schema))
        return write_grammar(constraint, self.reply, self.special_tokens)

    @property
    def owners(self) -> list[Tool | JsonSchema]:
        """All that has a schema."""
        own = [self.constraint] if isinstance(self.constraint, JsonSchema) else []
        return [*own, *self.reply.tools.allowed]

    def pruning_task(self) -> str:
        """The input of `compile_check.py`."""
        schemas = [*map(_schema_of, self.owners)]
        return json.dumps([(schema, [*keyword_paths(schema)]) for schema in schemas])

    def relaxed(self, pruned: Sequence[Pruned]) -> Self:
        """`pruned` has an entry for each of `owners`."""
        changed = {id(o): each.schema for o, each in zip(self.owners, pruned, strict=True)}
        constraint = self.constraint
        if isinstance(constraint, JsonSchema):
            constraint = JsonSchema(changed[id(constraint)])
        return replace(self._with_parameters(changed), constraint=constraint)

    def loosest(self) -> Self:
        """Any arguments pass, for each tool that is not strict."""
        loose = (tool for tool in self.reply.tools.allowed if not (tool.strict or tool.grammar))
        return self._with_parameters({id(tool): _ANY_ARGUMENTS for tool in loose})

    def _with_parameters(self, by_id: Mapping[int, Mapping[str, Any]]) -> Self:
        tools = self.reply.tools
        offered = [replace(t, parameters=by_id.get(id(t), t.parameters)) for t in tools.offered]
        return replace(self, reply=replace(self.reply, tools=replace(tools, offered=offered)))


def describe(owner: Tool | JsonSchema, path: Path) -> str:
    *steps, keyword = map(str, path)
    place = f" at {'.'.join(steps):.200}" if steps else ""
    return f"{keyword}{place}" + (f" in the tool {owner.name}" if isinstance(owner, Tool) else "")


def _schema_of(owner: Tool | JsonSchema) -> Any:
    return owner.parameters if isinstance(owner, Tool) else normalize_schema(owner.schema)
