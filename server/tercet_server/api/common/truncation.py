"""How a request to embed or rerank asks for long texts to be cut, in each API's spelling."""

import sys
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import AliasPath, Field

from tercet_engine import normalize_keyword
from tercet_server.api.common.fields import AlsoAccepts, Integer, Refusals, aliased
from tercet_server.api.common.generation import ModelRequest
from tercet_server.http.errors import invalid

MAX_INPUTS = 2048


def check_inputs(inputs: Sequence[object]) -> None:
    if not 0 < len(inputs) <= MAX_INPUTS or inputs == [[]]:
        raise invalid(f"input must hold from 1 to {MAX_INPUTS} texts", "input")


def _from_side(value: Any) -> Any:
    """Cohere and NVIDIA name the end that is cut."""
    match normalize_keyword(value):
        case "end" | "right":
            return True
        case "none":
            return False
        case "start" | "left":
            raise ValueError("cutting the start of a text is not supported; true cuts its end")
    return value


class TruncatingRequest(ModelRequest):
    refused: ClassVar[Refusals] = dict.fromkeys(
        ["truncation_side", "truncation_direction"],
        ("choosing where a text is cut", ("right", "Right")),
    )

    truncate: Annotated[bool, AlsoAccepts(_from_side)] | None = aliased(
        "truncate", "truncation", AliasPath("parameters", "truncate")
    )
    truncate_prompt_tokens: Integer | None = Field(None, ge=-1)

    @property
    def token_limit(self) -> int | None:
        """What to cut each input to, if it was asked for. The engine lowers it to the context."""
        if (limit := self.truncate_prompt_tokens) is None:
            return sys.maxsize if self.truncate else None
        return sys.maxsize if limit == -1 else limit

    @property
    def cut(self) -> int | bool | None:
        """As `Engine.embed` takes it."""
        return self.truncate if self.token_limit is None else self.token_limit
