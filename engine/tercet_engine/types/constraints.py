"""The kinds of structured output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True, slots=True)
class JsonSchema:
    """The reply is JSON that validates against this schema."""

    schema: Mapping[str, Any]
    strict: bool = True
    """If not, a keyword that cannot be enforced is left out, and named in `Piece.unenforced`."""


@dataclass(frozen=True, slots=True)
class Regex:
    """The whole reply matches this pattern. It may not have lookarounds or backreferences.

    If it has `<think>` in it, it also constrains the reasoning, which then stays in the text.
    """

    pattern: str


@dataclass(frozen=True, slots=True)
class OneOf:
    """The reply is one of these texts. As in `Regex`, `<think>` takes in the reasoning."""

    texts: Sequence[str]


Constraint: TypeAlias = JsonSchema | Regex | OneOf
