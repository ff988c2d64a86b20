from collections.abc import Callable, Sequence
from enum import Enum
from typing import TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

from tercet_kernels.interface import SamplingRow, Span

_Floats: TypeAlias = NDArray[np.float32]
_Stack: TypeAlias = list[Matrix]

PANEL: int
STRIP: int
MAX_HEAD_DIM: int
SCREEN_RATIO: float

def move_pages(addresses: Sequence[int], nodes: Sequence[int], /) -> list[int]: ...
def built_variants() -> list[str]: ...
def processor_vendor() -> str: ...
def processor_features() -> list[str]: ...
def passes_self_check(variant: str, /) -> bool: ...
def block_bytes(
    kind: CacheKind, kv_heads: int, head_dim: int, group_size: int, int8: bool, /
) -> int: ...

class Processor:
    def __init__(self, variant: str, threads: int, /) -> None: ...
    def pin(self, thread: int, cpus: Sequence[int], /) -> bool: ...
    def start_trace(self) -> None: ...
    def end_trace(self) -> list[list[float]]: ...
    def compress(self, format: Format, inputs: int, words: NDArray[np.int32], /) -> bytearray: ...
    def sample(
        self, logits: _Floats, sampling_rows: Sequence[SamplingRow], /
    ) -> list[tuple[int, float | None, list[tuple[int, float]]] | None]: ...

class Rows:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, values: _Floats, sampled: bool, /) -> None: ...
    def columns(self, first: int, width: int, /) -> Rows: ...

class Format(Enum):
    bfloat16 = ...
    fp8 = ...
    int4 = ...
    int5 = ...
    int6 = ...
    int8 = ...
    iq4 = ...
    fp4 = ...
    nvfp4 = ...
    float32 = ...
    compressed = ...

class ScaleType(Enum):
    float32 = ...
    float16 = ...
    bfloat16 = ...
    int8 = ...
    uint8 = ...
    float8_e4m3fn = ...
    float8_e8m0fnu = ...

class Matrix:
    inputs: int
    outputs: int
    def __init__(
        self,
        format: Format,
        inputs: int,
        outputs: int,
        words: NDArray[np.int32],
        bias: _Floats | None,
        scales: Sequence[tuple[ScaleType, NDArray[np.uint8]] | None],
        codebooks: NDArray[np.int32] | None,
    ) -> None: ...

class CacheKind(Enum):
    kv = 0
    latent = 1
    index = 2

class Cache:
    kv_heads: int
    head_dim: int
    value_dim: int
    def __init__(
        self,
        pool: NDArray[np.uint8],
        place: tuple[int, int, int],
        kind: CacheKind,
        kv_heads: int,
        head_dim: int,
        group_size: int,
        int8: bool,
        value_dim: int,
        /,
    ) -> None: ...

class State:
    def __init__(self, pool: _Floats, first: int, size: int, state_blocks: int, /) -> None: ...

class Function(Enum):
    silu = 0
    gelu = 1
    sigmoid = 2
    tanh = 3
    signed_sqrt = 4
    clamped_swiglu = 5
    gelu_erf = 6
    relu2 = 7

class Activation:
    def __init__(self, function: Function, alpha: float, limit: float, /) -> None: ...

class Routing:
    def __init__(
        self,
        top_k: int,
        normalize: bool,
        sigmoid: bool,
        bias: Sequence[float],
        groups: int,
        top_groups: int,
        scales: Sequence[float],
        /,
    ) -> None: ...

class Program:
    def __init__(
        self, processor: Processor, max_rows: int, max_spans: int, max_positions: int, /
    ) -> None: ...
    def embed(
        self, table: Matrix, scale: float, first_token: int, image_token: int, out: Rows, /
    ) -> None: ...
    def input_features(self, first: int, out: Rows, /) -> None: ...
    def token_column(self, image_token: int, out: Rows, /) -> None: ...
    def by_position(self, values: Rows, out: Rows, /) -> None: ...
    def rotations(
        self, frequencies: Rows, magnitudes: Rows, axes: Sequence[int], out: Rows, /
    ) -> None: ...
    def adapters(self, out: Rows, /) -> None: ...
    def sampled_rows(self, x: Rows, out: Rows, /) -> None: ...
    def concat(self, parts: Sequence[Rows], heads: int, out: Rows, /) -> None: ...
    def columns(self, x: Rows, order: Sequence[int], out: Rows, /) -> None: ...
    def host_call(self, x: Rows, call: Callable[[int], None], /) -> None: ...
    def add(self, x: Rows, y: Rows, out: Rows, /) -> None: ...
    def scale(self, x: Rows, factor: float, out: Rows, /) -> None: ...
    def multiply(self, x: Rows, y: Rows, out: Rows, /) -> None: ...
    def head_sums(self, x: Rows, out: Rows, /) -> None: ...
    def activate(self, x: Rows, function: Function, out: Rows, /) -> None: ...
    def gated(self, gate_up: Rows, activation: Activation, out: Rows, /) -> None: ...
    def rms_norm(self, x: Rows, weight: Rows, eps: float, out: Rows, /) -> None: ...
    def layer_norm(self, x: Rows, weight: Rows, bias: Rows, eps: float, out: Rows, /) -> None: ...
    def head_norm(self, x: Rows, weights: Rows, eps: float, out: Rows, /) -> None: ...
    def rope(self, x: Rows, rotations: Rows, out: Rows, /) -> None: ...
    def linear(self, x: Rows, matrix: Matrix, out: Rows, /) -> None: ...
    def screened_linear(
        self, x: Rows, head: Matrix, copy: Matrix, errors: Matrix, out: Rows, /
    ) -> None: ...
    def head_linear(self, x: Rows, matrices: _Stack, out: Rows, /) -> None: ...
    def experts(
        self,
        x: Rows,
        logits: Rows,
        gate_up: _Stack,
        down: _Stack,
        routing: Routing,
        activation: Activation,
        weights: Rows,
        out: Rows,
        /,
    ) -> None: ...
    def add_adapted(
        self, y: Rows, x: Rows, adapters: Rows, down: _Stack, up: _Stack, out: Rows, /
    ) -> None: ...
    def rope_and_store(self, qkv: Rows, rotations: Rows, cache: Cache, out: Rows, /) -> None: ...
    def store(self, keys: Rows, cache: Cache, /) -> None: ...
    def top_groups(self, queries: Rows, cache: Cache, out: Rows, /) -> None: ...
    def attention(
        self,
        queries: Rows,
        cache: Cache,
        scale: float,
        window: int,
        sinks: Rows,
        bidirectional: bool,
        groups: Rows,
        group_size: int,
        out: Rows,
        /,
    ) -> None: ...
    def span_attention(
        self,
        queries: Rows,
        keys: Rows,
        values: Rows,
        head_dim: int,
        scale: float,
        causal: bool,
        window: int,
        in_float32: bool,
        out: Rows,
        /,
    ) -> None: ...
    def causal_conv(
        self, x: Rows, weights: Rows, state: State, bias: Rows, dilation: int, out: Rows, /
    ) -> None: ...
    def gated_delta_rule(
        self,
        queries: Rows,
        keys: Rows,
        values: Rows,
        ba: Rows,
        decay: Rows,
        state: State,
        key_heads: int,
        prepared: Rows,
        out: Rows,
        /,
    ) -> None: ...
    def selective_scan(
        self,
        c: Rows,
        b: Rows,
        x: Rows,
        dt: Rows,
        constants: Rows,
        state: State,
        groups: int,
        prepared: Rows,
        out: Rows,
        /,
    ) -> None: ...
    def run(
        self,
        token_ids: Sequence[int],
        spans: Sequence[Span],
        embeddings: _Floats | None,
        adapters: Sequence[int],
        rope_positions: Sequence[tuple[int, int, int]],
        visible_ends: Sequence[int],
        top_logits: int,
    ) -> int: ...
