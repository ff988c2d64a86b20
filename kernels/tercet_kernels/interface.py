"""What a model may ask of a back end, and what a step passes to it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from tercet_kernels.quantized import Quantized

BLOCK_SIZE = 16
"""Tokens in a KV block."""

Rows = TypeVar("Rows")
"""Activations, `[rows, width]`: a tensor, or a recording's stand-in for one."""

Weight: TypeAlias = torch.Tensor | Quantized
TensorFunction: TypeAlias = Callable[[torch.Tensor], torch.Tensor]

# Each back end lays these out its own way. A model only hands them back to it.
Matrix: TypeAlias = Any
Stack: TypeAlias = Any
Cache: TypeAlias = Any


class BackendError(Exception):
    """A back end cannot run here, or cannot run this model."""


class Span(NamedTuple):
    """One sequence's consecutive rows in a batch."""

    start: int
    """The position of the first row. All earlier positions are already in the cache."""
    length: int
    blocks: Sequence[int]
    """The sequence's block table, up to the block of its last row."""
    samples: int
    """How many of its last rows' logits are wanted."""


class Carried(NamedTuple):
    """Tokens that the step before is still sampling, and that need not come by way of the host."""

    samples: "Samples"
    rows: Mapping[int, int]
    """For each row that takes its token from there, the index of its sample."""


@dataclass(frozen=True, slots=True)
class Batch:
    """The input of a step: the spans' rows, end to end."""

    token_ids: Sequence[int]
    """One a row. An id of `-1 - i` stands for `embeddings[i]`."""
    spans: Sequence[Span]
    embeddings: torch.Tensor | None = None  # [ready rows, hidden]
    carried: Carried | None = None
    adapters: Sequence[int] = ()
    """For each row, which matrices of the adapters' stacks it uses, or -1. Empty if none does."""

    def sampled_rows(self) -> list[int]:
        ends = zip(accumulate(span.length for span in self.spans), self.spans, strict=True)
        return [row for end, span in ends for row in range(end - span.samples, end)]

    def all_token_ids(self) -> Sequence[int]:
        """With the carried ones filled in. This waits for them."""
        if self.carried is None:
            return self.token_ids
        token_ids, samples = list(self.token_ids), self.carried.samples.wait()
        for row, index in self.carried.rows.items():
            token_ids[row] = _token_id(samples[index])
        return token_ids


class Capacity(NamedTuple):
    """The largest batch that a program takes."""

    rows: int
    spans: int
    """Also the most rows that sample."""
    positions: int


@dataclass(frozen=True, slots=True)
class CacheShape:
    """What one layer keeps for each token."""

    kv_heads: int
    head_dim: int


@dataclass(slots=True)
class SamplingRow:
    """How to pick a token from one row of logits.

    The steps, in order: penalties, bias, mask, temperature, top-k, top-p, min-p. Tokens that tie at
    a cut all stay. `uniform` then picks among those left, laid out in order of id.
    """

    uniform: float = 0.0
    """In [0, 1). The caller supplies the randomness, so a draw is a pure function."""
    temperature: float = 0.0
    """0 picks the likeliest token."""
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    prompt: Sequence[int] = ()
    """Counts for the repetition penalty."""
    output: Sequence[int] = ()
    """Counts for all three penalties."""
    bias: Mapping[int, float] = field(default_factory=dict)
    mask: NDArray[np.int32] | None = None
    """Token `i` may be picked only if bit `i % 32` of word `i // 32` is set."""
    logprobs: int | None = None
    """How many of the likeliest tokens to report. None also leaves out the pick's own logprob."""


class Sample(NamedTuple):
    """A picked token. Logprobs are the model's own, from before any step of the draw."""

    token_id: int
    logprob: float | None
    likeliest: Sequence[tuple[int, float]]


class Samples(Protocol):
    """A batch's picks, which the device may still be making."""

    @property
    def token_ids(self) -> torch.Tensor:
        """On the device. A row that failed has 0."""

    def wait(self) -> list[Sample | None]:
        """None stands for a row whose logits were not finite."""


@dataclass(frozen=True, slots=True)
class ReadySamples:
    samples: list[Sample | None]

    @property
    def token_ids(self) -> torch.Tensor:
        return torch.tensor([_token_id(sample) for sample in self.samples])

    def wait(self) -> list[Sample | None]:
        return self.samples


def constant_dtype(values: torch.Tensor) -> torch.dtype:
    return torch.float32 if values.is_floating_point() else torch.int32


def _token_id(sample: Sample | None) -> int:
    return sample.token_id if sample else 0


class Operations(Protocol[Rows]):
    """The operations of one forward pass, bound to its batch. None changes its arguments."""

    def embed(self, table: Matrix) -> Rows:
        """Each token's row of `table`, or its ready embedding."""

    def linear(self, x: Rows, matrix: Matrix) -> Rows:
        """`x @ weight.T + bias`."""

    def columns(self, x: Rows, order: torch.Tensor) -> Rows:
        """`x[:, order]`."""

    def host_call(self, x: Rows, function: TensorFunction, width: int) -> Rows:
        """`function(x)`, with rows of `width`. On a GPU, it must be fit for a CUDA graph."""

    def experts(
        self, x: Rows, scores: Rows, gate_up: Stack, down: Stack, count: int, normalize: bool
    ) -> Rows:
        """Each row through the gated networks with its `count` highest scores.

        They are weighted by the softmax of all the scores or, to `normalize`, of only theirs.
        """

    def adapters(self) -> Rows:
        """Each row's adapter, for `add_adapted`. Only `sampled_rows` takes it besides."""

    def add_adapted(self, y: Rows, x: Rows, adapters: Rows, down: Stack, up: Stack) -> Rows:
        """`y`, plus `x` through its row's matrix of `down` and then that of `up`."""

    def head_norm(self, x: Rows, weights: torch.Tensor, eps: float) -> Rows:
        """`rms_norm` of each of a row's first heads, by its row of `[heads, head_dim]` weights."""

    def rms_norm(self, x: Rows, weight: torch.Tensor, eps: float) -> Rows:
        """Scale each row to a root mean square of 1, then by `weight`."""

    def add_rms_norm(
        self, x: Rows, residual: Rows, weight: torch.Tensor, eps: float
    ) -> tuple[Rows, Rows]:
        """The norm of `x + residual`, and that sum."""

    def gated_silu(self, gate_up: Rows) -> Rows:
        """SiLU of each row's first half, times its second half."""

    def rope_and_store(self, qkv: Rows, rotations: torch.Tensor, cache: Cache) -> Rows:
        """Rotate queries and keys, write keys and values to the cache, and return the queries.

        A row of `qkv` is the query heads, then the key heads, then the value heads. `rotations`
        is `[positions, head_dim]`: the cosines, then the sines.
        """

    def attention(
        self, queries: Rows, cache: Cache, scale: float, window: int | None = None
    ) -> Rows:
        """Causal attention of each row over its sequence's cached tokens, or the last `window`."""

    def sampled_rows(self, x: Rows) -> Rows:
        """The rows whose logits are wanted."""


Forward: TypeAlias = Callable[[Operations[Any]], Any]
Program: TypeAlias = Callable[[Batch], torch.Tensor]
"""Starts a forward pass. Its result may end in rows of padding, and lasts until the next call."""


class Backend(Protocol):
    """Holds a model's tensors and runs its steps. One thread uses it at a time."""

    name: str
    device: torch.device
    dtype: torch.dtype
    asynchronous: bool
    """Whether a step and its sampling return before they have run, so that steps can overlap."""

    def matrix(self, weight: Weight, bias: torch.Tensor | None = None) -> Matrix:
        """Copy in a `[outputs, inputs]` weight, for `linear` and `embed`."""

    def stack(self, weights: Iterable[Weight]) -> Stack:
        """Copy in weights of one shape and format, of which each row will pick its own."""

    def constant(self, values: torch.Tensor) -> torch.Tensor:
        """Copy in a norm's weight, a table of rotations, or an order of columns."""

    def cache(self, shape: CacheShape, blocks: int) -> Cache:
        """Reserve one layer's KV cache. On a CPU, only pages that get written take memory."""

    def block_bytes(self, shape: CacheShape) -> int:
        """The size of one block of such a cache."""

    def record(self, forward: Forward, capacity: Capacity) -> Program:
        """Prepare `forward` for batches up to this size. It must not branch on their values."""

    def sample(self, logits: torch.Tensor, draws: Sequence[SamplingRow]) -> Samples:
        """Start picking a token for each draw, from its row of `logits`."""

    def synchronize(self) -> None:
        """Wait for all that was started. This raises if the device can do no more."""
