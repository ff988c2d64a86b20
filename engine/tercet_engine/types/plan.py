"""The plain data that goes into the scheduler, to the runner and back."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from tercet_engine.types.reasoning import ThinkingBudget
from tercet_engine.types.sampling import Sampling


class Grammar(NamedTuple):
    matcher: Any
    """llguidance's, at the start of the reply. It is only ever copied."""
    start: tuple[int, ...]
    """Tokens that it forces, and that were put at the end of the prompt to save their steps."""
    binding: bool
    """Whether it governs the whole reply, rather than only the calls that it may have."""


class InputEmbeddings(NamedTuple):
    """Consecutive places in a prompt that hold part of an image, whatever their tokens are."""

    start: int
    rows: Any
    """A tensor, `[places, hidden]`."""
    digest: bytes
    """Of the image's pixels."""

    def within(self, start: int, end: int) -> range:
        """Which of its rows are between these positions."""
        return range(max(start - self.start, 0), min(end - self.start, self.rows.shape[0]))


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
    grammar: Grammar | None = None
    thinking_budget: ThinkingBudget | None = None
    patches: tuple[InputEmbeddings, ...] = ()
    adapter: int = -1
    """Which of the model's adapters it uses, if any."""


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
    scored: Sequence[int] = ()
    """Tokens of the prompt whose logprobs are wanted, from the last rows that do not sample."""

    @property
    def rows(self) -> int:
        return len(self.token_ids) + len(self.drafts)

    @property
    def draws(self) -> int:
        """How many of its last rows' logits are needed."""
        return len(self.scored) + self.samples + len(self.drafts)


Plan: TypeAlias = Sequence[Chunk]


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    likeliest: Sequence[tuple[int, float]] = ()
    completes: bool = False
    """Whether the grammar allows nothing after it."""


class Failure(NamedTuple):
    message: str


Result: TypeAlias = Mapping[int, Sequence[Token] | Failure]
"""What a step gave, by request id. Chunks with no draws need no entry.

A chunk gives its scored tokens, then a new one, and one more for each draft, as if that were right.
"""


class Output(NamedTuple):
    """What a step means for one request. One that has an `end` is its last."""

    request_id: int
    tokens: Sequence[Token]
    end: Literal["stop", "length"] | Failure | None
    cached_tokens: int = 0
    scored: Sequence[Token] = ()
    """The next tokens of the prompt, with their logprobs."""
    embedding: Sequence[float] = ()


class Runner(Protocol):
    """Computes plans. If `launch` or `collect` raises, every step in flight is rolled back."""

    def launch(self, plan: Plan) -> None:
        """Start a step. One earlier step may still be in flight."""

    def collect(self) -> Mapping[int, Any]:
        """Wait for the oldest step in flight. A model that generates gives a `Result`."""

    def discard(self) -> None:
        """Forget the steps in flight. On return, the device has stopped writing their blocks."""

    def forget(self, request_ids: Iterable[int]) -> None:
        """Drop what is kept for these requests. They have ended, and are in no step."""


class DeviceLostError(Exception):
    """Raised by a runner when no later step can succeed."""


class WorkersLostError(DeviceLostError):
    """The device was in worker processes, and no step can succeed until they are replaced."""
