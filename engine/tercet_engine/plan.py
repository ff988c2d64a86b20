"""The plain data that goes into the scheduler, to the runner and back. All of it pickles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeAlias

from tercet_engine.sampling import Sampling


@dataclass(frozen=True, slots=True)
class Request:
    """One reply to generate. A caller's request for `n` replies makes `n` of these."""

    id: int
    prompt: tuple[int, ...]
    max_tokens: int
    """Already cut to the room that the context leaves."""
    end_tokens: frozenset[int]
    sampling: Sampling
    seed: int
    group: int
    """The same for all replies of one caller's request."""


class Chunk(NamedTuple):
    """One sequence's share of a step."""

    request: Request
    output: tuple[int, ...]
    """The committed reply. With the request, it is all that sampling depends on."""
    start: int
    token_ids: Sequence[int]
    blocks: tuple[int, ...]
    samples: bool
    """Whether the chunk reaches the last known token, and so yields a new one."""
    follows: bool = False
    """Whether its one token is still being sampled by the step before. If so, `token_ids` holds a
    stand-in, and `output` lacks that token."""
    drafts: Sequence[int] = ()
    """Guesses at the tokens that come next. They are computed too, and each yields a token."""

    @property
    def rows(self) -> int:
        return len(self.token_ids) + len(self.drafts)


Plan: TypeAlias = Sequence[Chunk]


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    likeliest: Sequence[tuple[int, float]] = ()


class Failure(NamedTuple):
    message: str


Result: TypeAlias = Mapping[int, Sequence[Token] | Failure]
"""What a step gave, by request id. Chunks that do not sample need no entry.

A chunk gives a token, and one more for each draft, as if that draft were right.
"""


class Output(NamedTuple):
    """What a step means for one request. One that has an `end` is its last."""

    request_id: int
    tokens: Sequence[Token]
    end: Literal["stop", "length"] | Failure | None
    cached_tokens: int = 0


class Runner(Protocol):
    """Computes plans. If `launch` or `collect` raises, every step in flight is rolled back."""

    def launch(self, plan: Plan) -> None:
        """Start a step. One earlier step may still be in flight."""

    def collect(self) -> Result:
        """Wait for the oldest step in flight."""

    def discard(self) -> None:
        """Forget the steps in flight. On return, the device has stopped writing their blocks."""


class DeviceLostError(Exception):
    """Raised by a runner when no later step can succeed."""
