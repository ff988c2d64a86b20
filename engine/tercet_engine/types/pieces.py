"""What a caller reads: a reply's text, reasoning, tool calls and logprobs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, Self, TypeAlias, TypeVar

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Text:
    text: str
    logprobs: Sequence["Logprob"] = field(default=(), compare=False, repr=False)
    """If asked for, those of the tokens that spell the answer, trimmed where it has only a part.

    A token whose end was held back comes with a later `Text`, which may have no text of its own.
    """


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A whole call to one of the chat's tools."""

    name: str
    arguments: str
    """A JSON object."""


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """More of a call that is being generated. Only a `ToolCall` after it says that it is whole."""

    name: str | None
    """Set on a call's first delta."""
    arguments: str
    """The next fragment of the JSON."""


Part: TypeAlias = Text | Reasoning | ToolCall
Delta: TypeAlias = Part | ToolCallDelta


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
    """Whole characters of the answer, or none. By default it lacks special tokens and stops."""
    token_ids: Sequence[int]
    """Every token generated, the one that ended the reply included."""
    logprobs: Sequence[Logprob] = ()
    """One for each of `token_ids`, after those of an echoed prompt."""
    finish_reason: FinishReason | None = None
    """Set on a reply's last piece."""
    stop_reason: str | int | None = None
    """The stop string or stop token id that was met, or which limit cut the reply short."""
    parts: Sequence[Part] = ()
    """The text, the reasoning and the tool calls, in the order that the model wrote them."""
    deltas: Sequence[Delta] = ()
    """`parts`, with each call's `ToolCallDelta`s before it, for showing a call as it is generated.

    A call that is cut off is in `parts` as text, and here only as the deltas that it had.
    """
    held_back: "Piece | None" = None
    """If a `resumable` reply was cut: the text that resuming it would begin with."""
    unenforced: Sequence[str] = ()
    """On a reply's last piece: what was left out of its schemas, as in `not at properties.a`."""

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
            merged(delta for piece in pieces for delta in piece.deltas),
            pieces[-1].held_back,
            pieces[-1].unenforced,
        )


D = TypeVar("D")


def merged(parts: Iterable[D]) -> list[D]:
    """Join each run of text, of reasoning, and of one call's fragments."""
    result: list[Any] = []
    for kind, group in groupby(parts, _kind):
        run: list[Any] = [*group]
        if kind is Text:
            logprobs = [logprob for part in run for logprob in part.logprobs]
            result.append(Text("".join(part.text for part in run), logprobs))
        elif kind is Reasoning:
            result.append(Reasoning("".join(part.text for part in run)))
        elif kind is ToolCallDelta:
            result.append(ToolCallDelta(None, "".join(delta.arguments for delta in run)))
        else:
            result += run
    return result


def _kind(delta: object) -> Any:
    return None if isinstance(delta, ToolCallDelta) and delta.name else type(delta)
