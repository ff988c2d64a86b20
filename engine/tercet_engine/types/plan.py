"""The plain data of a step: requests for the scheduler, a plan for the runner, and its results."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

from tercet_engine.types.client import ANONYMOUS, Client
from tercet_engine.types.reasoning import ThinkingBudget
from tercet_engine.types.sampling import Sampling, TokenRules

if TYPE_CHECKING:
    from llguidance import LLMatcher
    from torch import Tensor


class Grammar(NamedTuple):
    """A compiled grammar for structured output or tool calls."""

    matcher: "LLMatcher"
    """At the start of the reply. Each reply advances its own copy."""
    forced_prefix: tuple[int, ...]
    """Tokens that the reply must begin with. They are added to the prompt, to save their steps."""
    covers_reply: bool
    """Whether it constrains the whole reply, rather than only its tool calls."""
    unenforced: tuple[str, ...] = ()
    """The keywords that were left out of its schemas, each with its path."""
    source: str = ""
    """In Lark. A matcher does not pickle, so a replica makes its own from this."""
    takes_drafts: bool = True
    """Not if llguidance cannot roll it back, as when a tool's own has `stop=` or `max_tokens=`."""


class InputEmbeddings(NamedTuple):
    """The embeddings of part of an image. They replace those of consecutive prompt tokens."""

    start: int
    rows: "Tensor"
    """`[tokens, hidden]`. DeepStack's features for the first layers follow in further columns."""
    digest: bytes
    """A hash of the image's pixels, for the prefix cache."""
    grid: tuple[int, int] | None = None
    """Its height and width in tokens, if the model gives them positions in 2D (M-RoPE)."""
    bidirectional: bool = False
    """Whether its tokens attend to its later tokens too, which makes them an atomic span."""


@dataclass(frozen=True, slots=True)
class Request:
    """One reply to generate. A caller's request for `n` replies makes `n` of these."""

    id: int
    prompt: tuple[int, ...]
    max_tokens: int
    """Already cut to the room that the prompt leaves in the context."""
    end_tokens: frozenset[int]
    sampling: Sampling
    seed: int
    group: int
    """The same for all replies of one caller's request."""
    grammar: Grammar | None = None
    thinking_budget: ThinkingBudget | None = None
    token_rules: TokenRules | None = None
    rescored_tokens: int = 0
    """How many of the last resumed tokens need their logprobs, as their text was held back."""
    input_embeddings: tuple[InputEmbeddings, ...] = ()
    extra_keys: tuple[tuple[range, bytes], ...] = ()
    """Spans of the prompt that its token ids do not identify, each with a key for block hashes."""
    atomic_spans: tuple[range, ...] = ()
    """Spans of the prompt that must be computed in one step, so that no chunk may end in one."""
    adapter: int = -1
    """The index of its LoRA adapter, or -1 for none."""
    turn_start: int = 0
    """If tool calls follow the last user message: the length of the prompt that ended with it.

    Templates drop the thoughts after that point at the next user message, so the hit will be there.
    """
    client: Client = ANONYMOUS

    @property
    def input_tokens(self) -> int:
        return len(self.prompt)

    def stops_at(self, token: "Token") -> bool:
        return token.completes_grammar or token.id in self.end_tokens


class CacheGroups(NamedTuple):
    """All that the scheduler knows of a model's caches. Every kind takes blocks from one pool."""

    windows: tuple[int | None, ...] = (None,)
    """For each group of layers that share a block table: their sliding window, or None."""
    state_blocks: int = 0
    """How many blocks one copy of a sequence's recurrent state takes."""


BlockTables: TypeAlias = tuple[Sequence[int], ...]
"""A table for each of `CacheGroups.windows`. A block behind the window may be -1."""


@dataclass(slots=True)
class TokenView:
    """The first `length` tokens of an append-only list, and then `extra`. It copies nothing."""

    tokens: list[int]
    length: int
    extra: tuple[int, ...] = ()

    def __len__(self) -> int:
        return self.length + len(self.extra)

    def followed_by(self, *token_ids: int) -> "TokenView":
        return TokenView(self.tokens, self.length, self.extra + token_ids)

    def to_list(self, first: int = 0) -> list[int]:
        """`first` is at most `length`."""
        return [*self.tokens[first : self.length], *self.extra]


class Chunk(NamedTuple):
    """One sequence's part of a step: a chunk of its prompt, or a decode with any drafts."""

    request: Request
    output: TokenView
    """The tokens generated so far. With the request, they are all that sampling depends on."""
    start: int
    token_ids: Sequence[int]
    tables: BlockTables
    samples: bool
    """Whether the chunk reaches the last known token, and so yields a new one."""
    has_placeholder: bool = False
    """Whether an overlapped step is still sampling its input token, which `output` then lacks."""
    drafts: Sequence[int] = ()
    """Draft tokens to verify. They are computed after `token_ids`, and each row samples."""
    scored: Sequence[int] = ()
    """Known tokens whose logprobs are wanted. Each comes from the preceding token's logits."""
    state: tuple[int, ...] = ()
    """The slot (its blocks) with the recurrent state before the first row. At the start, none."""
    saves: tuple[tuple[int, tuple[int, ...]], ...] = ()
    """Ascending `(rows, slot)`: the state after that many rows is written to that slot."""

    @property
    def rows(self) -> int:
        """A row is one token of the batch."""
        return len(self.token_ids) + len(self.drafts)

    @property
    def logit_rows(self) -> int:
        """How many of its last rows need logits."""
        return len(self.scored) + self.samples + len(self.drafts)

    @property
    def snapshot_blocks(self) -> int:
        """The blocks of the `saves` that are only for the prefix cache."""
        return sum(len(slot) for rows, slot in self.saves if rows < len(self.token_ids))


class DecodeBatch(NamedTuple):
    """A step's plain decodes, as columns: one row each, whose whole result is a token id.

    They are most of a busy step, and an object for each would take longer than a GPU does.
    """

    requests: Sequence[Request] = ()
    outputs: Sequence[list[int]] = ()
    """Each goes on growing after the step."""
    starts: Sequence[int] = ()
    token_ids: Sequence[int | None] = ()
    """None is a placeholder for a token that an overlapped step is still sampling."""
    tables: Sequence[BlockTables] = ()
    states: Sequence[tuple[int, ...]] = ()
    saves: Sequence[tuple[tuple[int, tuple[int, ...]], ...]] = ()

    def chunk(self, row: int) -> Chunk:
        request, start, token_id = self.requests[row], self.starts[row], self.token_ids[row]
        known = start + 1 - len(request.prompt) - (token_id is None)
        return Chunk(
            request,
            TokenView(self.outputs[row], known),
            start,
            [token_id or 0],
            self.tables[row],
            samples=True,
            has_placeholder=token_id is None,
            state=self.states[row],
            saves=self.saves[row],
        )


@dataclass(frozen=True, slots=True)
class Plan:
    """A step's work. The decodes' rows come first. Iterating gives all of it as chunks."""

    chunks: Sequence[Chunk] = ()
    decodes: DecodeBatch = field(default_factory=DecodeBatch)

    @property
    def requests(self) -> list[Request]:
        return [*self.decodes.requests, *(chunk.request for chunk in self.chunks)]

    def __len__(self) -> int:
        return len(self.decodes.requests) + len(self.chunks)

    def __getitem__(self, index: int) -> Chunk:
        index, decodes = range(len(self))[index], len(self.decodes.requests)
        return self.decodes.chunk(index) if index < decodes else self.chunks[index - decodes]

    def __iter__(self) -> Iterator[Chunk]:
        return chain(map(self.decodes.chunk, range(len(self.decodes.requests))), self.chunks)


class Decode(NamedTuple):
    """A reply that has room for draft tokens in the next step."""

    request: Request
    output: list[int]
    max_drafts: int
    tables: BlockTables = ()
    """Its block tables, which reach its last token."""
    min_chance: float = 0
    """A draft that is less likely to be accepted does not repay its making and its row."""


class Offer(NamedTuple):
    """The drafts that a drafter could give one reply."""

    chances: Sequence[float] = ()
    """For each, the probability that it is accepted, as well as all before it."""
    cost: float = 0
    """Of making each, in the cost model's unit."""


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    top_logprobs: Sequence[tuple[int, float]] = ()
    completes_grammar: bool = False


class Failure(NamedTuple):
    message: str


class ChunkResult(NamedTuple):
    tokens: Sequence[Token] = ()
    """The new token, then one after each draft token, as if that draft were accepted."""
    prompt_logprobs: Sequence[Token] = ()


class StepResult(NamedTuple):
    chunks: Mapping[int, ChunkResult | Failure]
    """By request id. A chunk that only fills the KV cache has no entry."""
    decodes: Sequence[int | Failure] = ()
    """The new token of each row of the plan's `DecodeBatch`."""


Result = TypeVar("Result")


class Output(NamedTuple, Generic[Result]):
    """What a committed step gave one request. An output with an `end` is its last."""

    request_id: int
    result: Result
    """For a reply, a `ChunkResult` of the accepted tokens. After a `Failure` it means nothing."""
    end: Literal["stop", "length"] | Failure | None
    cached_tokens: int = 0


class StepOutput(NamedTuple):
    """What a committed step gave all its requests. None of them is in both fields."""

    outputs: Sequence[Output[Any]] = ()
    tokens: Mapping[int, int] = {}
    """By request id: the new token of each plain decode that does not end its reply."""

    @property
    def replies(self) -> int:
        return len(self.outputs) + len(self.tokens)


ReplyOutput: TypeAlias = Output[ChunkResult] | Output[list[int]]
"""What a reply's reader gets. A list has the tokens of consecutive plain decodes."""
