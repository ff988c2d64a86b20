"""The tools that a chat offers to the model."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tercet_engine.formats.schemas import normalize_schema
from tercet_engine.types.errors import InvalidRequestError

MAX_TOOLS = 1024

_NAME = re.compile(r"[\w.:/@-]{1,128}")  # no character that is markup in a tool call


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """A JSON schema for the object of its arguments."""
    strict: bool = False
    """Whether every call has to validate against that schema."""
    grammar: str | None = None
    """A Lark grammar that the value of its only argument, a string, has to follow."""

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise InvalidRequestError(
                f"names in tools are up to 128 letters, digits and _-.:/@, not {self.name!r:.60}",
                "tools",
            )
        parameters = normalize_schema(self.parameters)
        if parameters.get("type") in (["object"], ["object", "null"], ["null", "object"]):
            parameters["type"] = "object"
        object.__setattr__(self, "parameters", parameters)
        if self.grammar is not None and len(parameters.get("properties", ())) != 1:
            raise InvalidRequestError(
                f"{self.name} has a grammar, so it needs one argument", "tools"
            )
        required = parameters.get("required", [])
        if not (
            parameters.get("type", "object") == "object"
            and isinstance(parameters.get("properties", {}), dict)
            and isinstance(required, list)
            and all(isinstance(key, str) for key in required)
        ):
            raise InvalidRequestError(
                f"the parameters of {self.name} in tools must be a schema of the type 'object', "
                "whose `properties` is an object and whose `required` is a list of names",
                "tools",
            )

    def definition(self) -> dict[str, Any]:
        """As chat templates take it."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True, slots=True)
class Tools:
    """What the model may call, and whether it must.

    Raises:
        InvalidRequestError: if a name is repeated or unknown, or a call is required of no tool.
    """

    offered: Sequence[Tool] = ()
    required: bool = False
    """Whether the reply has to be a call."""
    only: Collection[str] | None = None
    """The names that may be called, if not all. The model is shown the others too."""
    parallel: bool = True
    """If not, the reply ends at its first call."""

    def __post_init__(self) -> None:
        if len(self.offered) > MAX_TOOLS:
            raise InvalidRequestError(f"tools may hold at most {MAX_TOOLS} entries", "tools")
        names = Counter(tool.name for tool in self.offered)
        for name, count in names.items():
            if count > 1:
                raise InvalidRequestError(f"tools holds {count} tools named {name}", "tools")
        for name in self.only or ():
            if name not in names:
                raise InvalidRequestError(
                    f"tool_choice names {name!r:.60}, which is not in tools", "tool_choice"
                )
        if self.required and not self.allowed:
            raise InvalidRequestError(
                "tool_choice asks for a call, but there is no tool", "tool_choice"
            )

    @property
    def allowed(self) -> list[Tool]:
        only = None if self.only is None else set(self.only)
        return [tool for tool in self.offered if only is None or tool.name in only]

    @property
    def need_grammar(self) -> bool:
        """Whether only constrained decoding can keep a reply to these rules."""
        strict = any(tool.strict or tool.grammar for tool in self.offered)
        return self.required or strict or len(self.allowed) < len(self.offered)
