"""The operations that a backend implements, and a step's input, in which a row is one token."""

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
"""Activations, `[rows, width]`: a tensor, or a placeholder for one while recording."""

Weight: TypeAlias = torch.Tensor | Quantized
TensorFunction: TypeAlias = Callable[[torch.Tensor], torch.Tensor]

# Opaque handles: each backend has its own layout, and a model only passes them back to it.
Matrix: TypeAlias = Any
Stack: TypeAlias = Any  # matrices of one shape: MoE experts, or one for each LoRA adapter
Cache: TypeAlias = Any


class BackendError(Exception):
    """A backend cannot run here, or cannot run this model."""


class Span(NamedTuple):
    """One sequence's consecutive rows in a batch: a prefill chunk, or a decode and its drafts."""

    start: int
    """The position of the first row. All earlier positions are already in the cache."""
    length: int
    blocks: Sequence[int]
    """The sequence's block table, up to the block of its last row."""
    samples: int
    """How many of its last rows need logits."""


class PendingTokens(NamedTuple):
    """Input tokens that the previous step is still sampling. A GPU reads them with no host sync."""

    samples: "Samples"
    rows: Mapping[int, int]
    """Maps a row of this batch to the index of its token in `samples`."""


@dataclass(frozen=True, slots=True)
class Batch:
    """The input of a step: the rows of all its spans, concatenated."""

    token_ids: Sequence[int]
    """One for each row. An id of `-1 - i` stands for `embeddings[i]`."""
    spans: Sequence[Span]
    embeddings: torch.Tensor | None = None  # [count, hidden]: input embeddings, such as an image's
    pending: PendingTokens | None = None
    adapters: Sequence[int] = ()
    """Each row's LoRA adapter index, or -1 for none. Empty if no row has an adapter."""

    def sampled_rows(self) -> list[int]:
        ends = zip(accumulate(span.length for span in self.spans), self.spans, strict=True)
        return [row for end, span in ends for row in range(end - span.samples, end)]

    def all_token_ids(self) -> Sequence[int]:
        """`token_ids`, with those from the previous step filled in. This waits for that step."""
        if self.pending is None:
            return self.token_ids
        token_ids, samples = list(self.token_ids), self.pending.samples.wait()
        for row, index in self.pending.rows.items():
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
    """The shape of one token's keys, and of its values, in one layer."""

    kv_heads: int
    head_dim: int


@dataclass(slots=True)
class SamplingRow:
    """How to sample a token from one row of logits.

    In order: penalties, bias, mask, temperature, top-k, top-p, min-p. Tokens that tie at a cutoff
    are all kept. `uniform` then selects from the cumulative distribution, in order of token id.
    """

    uniform: float = 0.0
    """In [0, 1). The caller supplies the randomness, so sampling is a pure function."""
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    prompt: Sequence[int] = ()
    """Token ids that only the repetition penalty applies to."""
    output: Sequence[int] = ()
    """Token ids that all three penalties apply to."""
    bias: Mapping[int, float] = field(default_factory=dict)
    mask: NDArray[np.int32] | None = None
    """Token `i` may be sampled only if bit `i % 32` of word `i // 32` is set."""
    logprobs: int | None = None
    """How many top logprobs to report. None also omits the sampled token's logprob."""


class Sample(NamedTuple):
    """A sampled token. Logprobs come from the raw logits, before penalties or temperature."""

    token_id: int
    logprob: float | None
    top_logprobs: Sequence[tuple[int, float]]


class Samples(Protocol):
    """A batch's sampled tokens, which the device may still be computing."""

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
    """The operations of one forward pass, bound to its batch. Only the KV cache is mutated."""

    def embed(self, table: Matrix) -> Rows:
        """Each token's row of `table`, or its input embedding from the batch."""

    def linear(self, x: Rows, matrix: Matrix) -> Rows:
        """`x @ weight.T + bias`."""

    def columns(self, x: Rows, order: torch.Tensor) -> Rows:
        """`x[:, order]`."""

    def host_call(self, x: Rows, function: TensorFunction, width: int) -> Rows:
        """`function(x)`, which returns `[rows, width]`. On a GPU, a CUDA graph captures it."""

    def experts(
        self, x: Rows, scores: Rows, gate_up: Stack, down: Stack, top_k: int, normalize: bool
    ) -> Rows:
        """MoE: for each row, the weighted sum of the `top_k` gated MLPs with the highest scores.

        The weights are the softmax of all the scores. `normalize` makes the chosen ones sum to 1.
        """

    def adapters(self) -> Rows:
        """Each row's LoRA adapter index. Pass it only to `add_adapted` or `sampled_rows`."""

    def add_adapted(self, y: Rows, x: Rows, adapters: Rows, down: Stack, up: Stack) -> Rows:
        """LoRA: `y + x @ down[i].T @ up[i].T`, where `i` is the row's adapter, if it has one."""

    def head_norm(self, x: Rows, weights: torch.Tensor, eps: float) -> Rows:
        """QK-norm: `rms_norm` of each of the first heads, with `[heads, head_dim]` weights."""

    def rms_norm(self, x: Rows, weight: torch.Tensor, eps: float) -> Rows:
        """Scale each row to a root mean square of 1, then by `weight`."""

    def add_rms_norm(
        self, x: Rows, residual: Rows, weight: torch.Tensor, eps: float
    ) -> tuple[Rows, Rows]:
        """The norm of `x + residual`, and that sum."""

    def gated_silu(self, gate_up: Rows) -> Rows:
        """SiLU of each row's first half, times its second half."""

    def rope_and_store(self, qkv: Rows, rotations: torch.Tensor, cache: Cache) -> Rows:
        """Apply RoPE to queries and keys, cache the keys and values, and return the queries.

        A row of `qkv` is the query heads, then the key heads, then the value heads. `rotations`
        is `[positions, head_dim]`: the cosines, then the sines.
        """

    def attention(
        self, queries: Rows, cache: Cache, scale: float, window: int | None = None
    ) -> Rows:
        """Causal attention of each row over its sequence's cached tokens, or the last `window`."""

    def sampled_rows(self, x: Rows) -> Rows:
        """The rows that need logits."""


Forward: TypeAlias = Callable[[Operations[Any]], Any]
Program: TypeAlias = Callable[[Batch], torch.Tensor]
"""Starts a forward pass. The result may end in padding rows, and is valid until the next call."""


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
        """Copy in weights of one shape and format, for `experts` and `add_adapted`."""

    def constant(self, values: torch.Tensor) -> torch.Tensor:
        """Copy in a norm's weight, a RoPE table, or the indexes for `columns`."""

    def cache(self, shape: CacheShape, blocks: int) -> Cache:
        """Reserve one layer's KV cache. On a CPU, only pages that get written take memory."""

    def block_bytes(self, shape: CacheShape) -> int:
        """The size of one block of such a cache."""

    def record(self, forward: Forward, capacity: Capacity) -> Program:
        """Prepare `forward` for batches up to this size. It must not branch on their values."""

    def sample(self, logits: torch.Tensor, sampling_rows: Sequence[SamplingRow]) -> Samples:
        """Start sampling a token for each sampling row, from the same row of `logits`."""

    def synchronize(self) -> None:
        """Wait for all queued work. This raises if the device has failed for good."""
