"""The operations that a backend implements, and a step's input, in which a row is one token."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, repeat
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from tercet_kernels.caches import CacheLayout, CacheSpec
from tercet_kernels.quantized import Quantized

Rows = TypeVar("Rows")
"""Activations, `[rows, width]`: a tensor, or a placeholder for one while recording."""

Record = TypeVar("Record", bound=tuple[Any, ...])

Weight: TypeAlias = torch.Tensor | Quantized
TensorFunction: TypeAlias = Callable[[torch.Tensor], torch.Tensor]

# Opaque handles: each backend has its own layout, and a model only passes them back to it.
Matrix: TypeAlias = Any
Stack: TypeAlias = Any  # matrices of one shape: one for each expert, head or LoRA adapter
Cache: TypeAlias = Any

CHUNK_ROWS = 2048
"""How many rows of a large weight are converted at a time."""


def from_columns(kind: type[Record], *columns: Iterable[Any]) -> Iterator[Record]:
    """A named tuple for each row, given every field. Their constructor would take twice as long."""
    return map(tuple.__new__, repeat(kind), zip(*columns, strict=False))


class Caches(list[Cache]):
    """Each spec's cache, and the memory that they lie in."""

    def __init__(self, caches: Iterable[Cache], planes: Iterable[torch.Tensor]) -> None:
        super().__init__(caches)
        self.planes = [plane.flatten(1).view(torch.uint8) for plane in planes]
        """Each is `[blocks, bytes]`. A block is its row in all of them."""


class BackendError(Exception):
    """A backend cannot run here, or cannot run this model."""


class Span(NamedTuple):
    """One sequence's consecutive rows in a batch: a prefill chunk, or a decode and its drafts."""

    start: int
    """The position of the first row. All earlier positions are already in the cache."""
    length: int
    tables: Sequence[Sequence[int]]
    """A block table for each cache group, up to the last row. Behind a window, it may have -1."""
    samples: int
    """How many of its last rows need logits."""
    state: Sequence[int] = ()
    """The blocks that hold the recurrent state before the first row. Empty stands for zeros."""
    saves: Sequence[tuple[int, Sequence[int]]] = ()
    """After how many rows, in rising order, to write the state, and to which other blocks."""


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
    embeddings: torch.Tensor | None = None
    """Input embeddings, such as an image's: `[count, hidden]`, or wider for `input_features`."""
    pending: PendingTokens | None = None
    adapters: Sequence[int] = ()
    """Each row's LoRA adapter index, or -1 for none. Empty if no row has an adapter."""
    rope_positions: Sequence[tuple[int, int, int]] = ()
    """M-RoPE: each row's position in time, height and width. Empty if all equal its position."""
    visible_ends: Sequence[int] = ()
    """For each row, where the tokens end that it sees in bidirectional attention: after the row;
    after its image, which ends in the same span; or, in cross-attention, after the cached keys,
    which all of its span's tables must then reach. Empty if every row is causal."""
    top_logits: int = 0
    """If not 0, only this many of a row's highest logits must be exact. The rest may be lower."""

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


class RopeTable(NamedTuple):
    """How RoPE turns each pair of dimensions, `i` and `i + head_dim / 2`. These are constants."""

    frequencies: torch.Tensor
    magnitudes: torch.Tensor
    """These multiply the cosines and the sines."""
    axes: torch.Tensor
    """Which of a row's three `rope_positions` the angle follows."""


Function: TypeAlias = Literal["silu", "gelu", "gelu_erf", "sigmoid", "tanh", "signed_sqrt"]
"""`gelu` is the tanh approximation, and `gelu_erf` the exact one, which is for encoders.
`signed_sqrt` is `sign(x) * sqrt(max(|x|, 1e-6))`."""


class ClampedSwiGLU(NamedTuple):
    """gpt-oss's `g * sigmoid(alpha * g) * (u + 1)`, with `g <= limit` and `|u| <= limit`."""

    alpha: float
    limit: float


Activation: TypeAlias = Literal["silu", "gelu", "gelu_erf", "relu2"] | ClampedSwiGLU
"""Of an MLP. `relu2`, the square of ReLU, has no gate: its projection has only `up`."""


class Routing(NamedTuple):
    """How a router's logits become a choice of experts, and their weights."""

    top_k: int
    normalize: bool
    """Whether the chosen experts' scores are divided by their sum."""
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    bias: torch.Tensor | None = None
    """A constant, `[experts]`, that is added to the scores for the choice, but not the weights."""
    groups: int = 1
    top_groups: int = 1
    """Only the best groups' experts are chosen. A group scores the sum of its two best."""
    scales: torch.Tensor | None = None
    """A constant, `[experts]`, that multiplies the weights last."""


@dataclass(slots=True)
class SamplingRow:
    """How to sample a token from one row of logits.

    In order: penalties, bias, mask, temperature, top-k, top-p, min-p. Tokens that tie at a cutoff
    are all kept. The draw is Gumbel-max: the token with the highest weight over its exponential
    noise wins. So two models with like distributions mostly draw the same token from one seed.
    """

    seed: int = 0
    """64 bits. Token `i`'s noise is `-log(1 - u)`, where `u` is output `i` of SplitMix64."""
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


def _token_id(sample: Sample | None) -> int:
    return sample.token_id if sample else 0


class Operations(Protocol[Rows]):
    """The operations of one forward pass, bound to its batch. Only the caches are mutated.

    Those that take no cache, and `attention`, also take the result of `sampled_rows`. After that
    call, a model goes on with those rows alone.
    """

    # The batch's inputs.

    def embed(
        self,
        table: Matrix,
        scale: float = 1.0,
        first_token: int | None = None,
        image_token: int | None = None,
    ) -> Rows:
        """`scale` times each token's row of `table`, or its input embedding from the batch.

        With `first_token`, the table is a shard of the vocabulary, and other tokens get zeros, as
        do input embeddings that the batch leaves out. With `image_token`, that token stands in
        for the input embeddings.
        """

    def input_features(self, first: int, width: int) -> Rows:
        """These columns of each row's input embedding, or zeros for a row that has none."""

    def token_column(self, image_token: int) -> Rows:
        """Each row's token id, as `[rows, 1]` in float32."""

    def by_position(self, values: torch.Tensor) -> Rows:
        """`values[position]` of a constant, as `[rows, 1]`."""

    def rotations(self, table: RopeTable) -> Rows:
        """Each row's cosines and then sines, `[rows, head_dim]` in float32."""

    def adapters(self) -> Rows:
        """Each row's LoRA adapter index, or -1: for `add_adapted`, `sampled_rows`, `host_call`."""

    # Rearranging.

    def sampled_rows(self, x: Rows) -> Rows:
        """The rows that need logits."""

    def split(self, x: Rows, *widths: int) -> Sequence[Rows]:
        """Consecutive ranges of columns, without a copy."""

    def concat(self, parts: Sequence[Rows], heads: int = 1) -> Rows:
        """Cut each part into `heads`, and join the parts' first heads, then their second, ..."""

    def columns(self, x: Rows, order: torch.Tensor) -> Rows:
        """`x[:, order]`."""

    def host_call(
        self, x: Rows, function: TensorFunction, width: int, *, reads_values: bool = False
    ) -> Rows:
        """`function(x)`, which returns `[rows, width]`. On a GPU, a CUDA graph captures it.

        If it `reads_values` on the host, the step's graph is cut in two, and it runs between them.
        """

    # Arithmetic within a row.

    def add(self, x: Rows, y: Rows) -> Rows: ...

    def scale(self, x: Rows, factor: float) -> Rows: ...

    def multiply(self, x: Rows, y: Rows) -> Rows:
        """Elementwise. If `y` is narrower, each of its values multiplies one head of `x`."""

    def head_sums(self, x: Rows, heads: int) -> Rows:
        """The sum of each head's values: `[rows, heads]`."""

    def activate(self, x: Rows, function: Function) -> Rows: ...

    def gated(self, gate_up: Rows, activation: Activation) -> Rows:
        """The activation of each row's first half, times its second half; but see `relu2`."""

    def rms_norm(self, x: Rows, weight: torch.Tensor, eps: float) -> Rows:
        """Scale each row to a root mean square of 1, then by `weight`."""

    def add_rms_norm(
        self, x: Rows, residual: Rows, weight: torch.Tensor, eps: float
    ) -> tuple[Rows, Rows]:
        """The norm of `x + residual`, and that sum."""

    def layer_norm(
        self, x: Rows, weight: torch.Tensor, bias: torch.Tensor | None, eps: float
    ) -> Rows:
        """`rms_norm` of each row less its mean, plus `bias`."""

    def head_norm(self, x: Rows, weights: torch.Tensor, eps: float) -> Rows:
        """`rms_norm` of each of the first heads, with `[heads, head_dim]` weights."""

    def rope(self, x: Rows, rotations: Rows) -> Rows:
        """Apply RoPE to every head."""

    # Matrix products.

    def linear(self, x: Rows, matrix: Matrix) -> Rows:
        """`x @ weight.T + bias`."""

    def head_linear(self, x: Rows, matrices: Stack) -> Rows:
        """Each head of `x` through its own matrix."""

    def experts(
        self,
        x: Rows,
        logits: Rows,
        gate_up: Stack,
        down: Stack,
        routing: Routing,
        activation: Activation = "silu",
    ) -> Rows:
        """MoE: for each row, the weighted sum of the gated MLPs that the router's logits choose."""

    def add_adapted(self, y: Rows, x: Rows, adapters: Rows, down: Stack, up: Stack) -> Rows:
        """LoRA: `y + x @ down[i].T @ up[i].T`, where `i` is the row's adapter, if it has one."""

    # Mixing tokens.

    def rope_and_store(self, qkv: Rows, rotations: Rows, cache: Cache) -> Rows:
        """Apply RoPE to queries and keys, cache the keys and values, and return the queries.

        A row of `qkv` is the query heads, then the key heads, then the value heads.
        """

    def store(self, keys: Rows, cache: Cache) -> None:
        """Write to a latent cache, or, from the rows that end a group, to an indexer's cache."""

    def top_groups(self, queries: Rows, cache: Cache, count: int) -> Rows:
        """An indexer's choice among the complete groups of tokens up to each row, for `attention`.

        A group scores `relu(query . key)`, summed over the heads. Ties go to the earlier group.
        """

    def attention(
        self,
        queries: Rows,
        cache: Cache,
        scale: float,
        window: int | None = None,
        *,
        sinks: torch.Tensor | None = None,
        bidirectional: bool = False,
        groups: tuple[Rows, int] | None = None,
    ) -> Rows:
        """Causal attention of each row over its sequence's cached tokens, or the last `window`.

        - `sinks`, a constant, is one more logit in each head's softmax, which has no value.
        - `bidirectional` lets a row see ahead, up to the batch's `visible_ends`.
        - `groups` is a result of `top_groups` and the group size. A row then sees only those
          groups, and the tokens after its last complete group.
        """

    def causal_conv(
        self,
        x: Rows,
        weights: torch.Tensor,
        state: Cache,
        bias: torch.Tensor | None = None,
        dilation: int = 1,
    ) -> Rows:
        """A depthwise convolution along each sequence, in float32.

        `weights` is a constant, `[taps, width]`, whose last tap is for the row itself. The state
        is the last `(taps - 1) * dilation` rows.
        """

    def gated_delta_rule(
        self,
        queries: Rows,
        keys: Rows,
        values: Rows,
        ba: Rows,
        decay: torch.Tensor,
        state: Cache,
        key_heads: int,
    ) -> Rows:
        """Gated DeltaNet, in float32. Adjacent value heads share a query head and a key head.

        `ba` has each value head's `b`, then each one's `a`. `decay` is a constant, `[2, heads]`:
        `A`, then `dt_bias`. Queries and keys are scaled by `rsqrt(sum of squares + 1e-6)`. With
        a head's state `S`, `[key_dim, value_dim]`, each row computes:

            S *= exp(-A * softplus(a + dt_bias))
            S += outer(k, sigmoid(b) * (v - k @ S))
            result = q @ S / sqrt(key_dim)
        """

    def selective_scan(
        self,
        c: Rows,
        b: Rows,
        x: Rows,
        dt: Rows,
        constants: torch.Tensor,
        state: Cache,
        groups: int,
    ) -> Rows:
        """Mamba-2, in float32. Adjacent heads of `x` share one of the `groups` of `b` and `c`.

        `constants` is `[3, heads]`: `A`, `dt_bias` and `D`. With a head's state `S`:

            step = softplus(dt + dt_bias)
            S = S * exp(-A * step) + outer(b, step * x)
            result = c @ S + D * x
        """


class EncoderOperations(Operations[Rows], Protocol):
    """What encoders and vision towers need besides. `cpu` and `reference` have them."""

    def span_attention(
        self,
        queries: Rows,
        keys: Rows,
        values: Rows,
        head_dim: int,
        scale: float,
        *,
        causal: bool = False,
        window: int | None = None,
    ) -> Rows:
        """Attention over the rows of each row's own span, or those under `window` rows away.

        It uses no cache. Adjacent query heads may share a KV head.
        """


Forward: TypeAlias = Callable[[Any], Any]
"""Computes with a backend's `Operations`, or its `EncoderOperations`."""
Program: TypeAlias = Callable[[Batch], torch.Tensor]
"""Starts a forward pass. The result may end in padding rows, and is valid until the next call."""


class Backend(Protocol):
    """Holds a model's tensors and runs its steps. One thread uses it at a time."""

    name: str
    device: torch.device
    dtype: torch.dtype
    asynchronous: bool
    """Whether a step and its sampling return before they have run, so that steps can overlap."""
    compresses: bool = False
    """Whether bfloat16 weights take 12 bits, and `lm_head` adds a screen."""

    def matrix(self, weight: Weight, bias: torch.Tensor | None = None) -> Matrix:
        """Copy in a `[outputs, inputs]` weight, for `linear` and `embed`."""

    def matrix_from_chunks(self, chunks: Iterable[Weight], outputs: int) -> Matrix:
        """The same, from `CHUNK_ROWS` of its rows at a time."""

    def stack(self, weights: Iterable[Weight], biases: torch.Tensor | None = None) -> Stack:
        """Copy in weights of one shape and format. `biases` is `[matrices, outputs]`."""

    def lm_head(self, matrix: Matrix, cached: Callable[[Callable[[], Stack]], Stack]) -> Matrix:
        """A matrix for `linear` that may gain from `Batch.top_logits`, at a cost in memory.

        `cached(make)` gives what `make` returns, or what it did in an earlier load.
        """
        return matrix

    def constant(self, values: torch.Tensor) -> torch.Tensor:
        """Copy in a small tensor, such as a norm's weight, as float32 or int32."""
        dtype = torch.float32 if values.is_floating_point() else torch.int32
        return values.to(self.device, dtype, copy=True).contiguous()

    def cache_layout(self, specs: Sequence[CacheSpec]) -> CacheLayout:
        """How these caches would share a pool of blocks."""

    def caches(self, layout: CacheLayout, blocks: int) -> Caches:
        """Reserve the pool, and give each spec's cache. On a CPU, memory is taken once written."""

    def record(self, forward: Forward, capacity: Capacity) -> Program:
        """Prepare `forward` for batches up to this size. It must not branch on their values."""

    def sample(self, logits: torch.Tensor, sampling_rows: Sequence[SamplingRow]) -> Samples:
        """Start sampling a token for each sampling row, from the same row of `logits`."""

    def synchronize(self) -> None:
        """Wait for all queued work. This raises if the device has failed for good."""
        if self.device.type == "cuda":  # to wait for the device would spoil another model's capture
            torch.cuda.current_stream(self.device).synchronize()
