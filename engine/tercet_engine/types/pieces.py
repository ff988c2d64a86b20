"""What a caller reads: a reply's text, reasoning, tool calls and logprobs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, Self, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A whole call to one of the chat's tools."""

    name: str
    arguments: str
    """A JSON object."""


Part: TypeAlias = Text | Reasoning | ToolCall


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log probability under the model, before penalties, bias and temperature."""

    token_id: int
    token: bytes
    """The token's UTF-8, which may be part of a character."""
    logprob: float
    """NaN for the first token of an echoed prompt, which nothing predicts."""
    likeliest: Sequence["Logprob"] = ()
    """The top logprobs at this position."""


@dataclass(frozen=True, slots=True)
class Piece:
    """The next delta of one reply. It holds several tokens if the reader has lagged."""

    index: int
    """Which of the `n` replies this continues."""
    text: str
    """Whole characters of the answer, without special tokens or stop string. It may be empty."""
    token_ids: Sequence[int]
    """Every token generated, the one that ended the reply included."""
    logprobs: Sequence[Logprob] = ()
    finish_reason: FinishReason | None = None
    """Set on a reply's last piece."""
    stop_reason: str | int | None = None
    """The stop string or stop token id that was met, or which limit cut the reply short."""
    parts: Sequence[Part] = ()
    """The text, the reasoning and the tool calls, in the order that the model wrote them."""

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Reasoning))

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @classmethod
    def joined(cls, pieces: Sequence["Piece"]) -> Self:
        """Consecutive pieces of one reply, as one."""
        return cls(
            pieces[-1].index,
            "".join(piece.text for piece in pieces),
            [token_id for piece in pieces for token_id in piece.token_ids],
            [logprob for piece in pieces for logprob in piece.logprobs],
            pieces[-1].finish_reason,
            pieces[-1].stop_reason,
            merged(part for piece in pieces for part in piece.parts),
        )


def merged(parts: Iterable[Part]) -> list[Part]:
    """Join each run of text, and each run of reasoning, into one part."""
    result: list[Part] = []
    for kind, run in groupby(parts, type):
        if kind is ToolCall:
            result += run
        else:
            result.append(kind("".join(p.text for p in run if not isinstance(p, ToolCall))))
    return result
