from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tercet_kernels.interface import SamplingRow, Span

_Floats: TypeAlias = NDArray[np.float32]
_Stack: TypeAlias = list[Matrix]

PANEL: int
STRIP: int
MAX_HEAD_DIM: int

def variants() -> list[str]: ...
def block_bytes(kv_heads: int, head_dim: int, /) -> int: ...

class Processor:
    def __init__(self, variant: str, threads: int, /) -> None: ...
    def sample(
        self, logits: _Floats, sampling_rows: Sequence[SamplingRow], /
    ) -> list[tuple[int, float | None, list[tuple[int, float]]] | None]: ...

class Rows:
    def __init__(self, values: _Floats, sampled: bool, /) -> None: ...

class Matrix:
    inputs: int
    outputs: int
    def __init__(
        self,
        words: NDArray[np.int32],
        groups: NDArray[np.uint8] | None,
        bias: _Floats | None,
        inputs: int,
        outputs: int,
        bits: int,
    ) -> None: ...

class Cache:
    kv_heads: int
    head_dim: int
    def __init__(self, memory: NDArray[np.uint8], kv_heads: int, head_dim: int, /) -> None: ...

class Program:
    def __init__(self, processor: Processor, max_rows: int, max_spans: int, /) -> None: ...
    def embed(self, table: Matrix, out: Rows, /) -> None: ...
    def linear(self, x: Rows, matrix: Matrix, out: Rows, /) -> None: ...
    def columns(self, x: Rows, order: Sequence[int], out: Rows, /) -> None: ...
    def host_call(self, x: Rows, call: Callable[[int], None], /) -> None: ...
    def experts(
        self,
        x: Rows,
        scores: Rows,
        gate_up: _Stack,
        down: _Stack,
        top_k: int,
        normalize: bool,
        out: Rows,
        /,
    ) -> None: ...
    def adapters(self, out: Rows, /) -> None: ...
    def add_adapted(
        self, y: Rows, x: Rows, adapters: Rows, down: _Stack, up: _Stack, out: Rows, /
    ) -> None: ...
    def head_norm(self, x: Rows, weights: _Floats, eps: float, out: Rows, /) -> None: ...
    def rms_norm(self, x: Rows, weight: _Floats, eps: float, out: Rows, /) -> None: ...
    def add_rms_norm(
        self, x: Rows, residual: Rows, weight: _Floats, eps: float, out: Rows, total: Rows, /
    ) -> None: ...
    def gated_silu(self, gate_up: Rows, out: Rows, /) -> None: ...
    def rope_and_store(self, qkv: Rows, rotations: _Floats, cache: Cache, out: Rows, /) -> None: ...
    def attention(
        self, queries: Rows, cache: Cache, scale: float, window: int, out: Rows, /
    ) -> None: ...
    def sampled_rows(self, x: Rows, out: Rows, /) -> None: ...
    def run(
        self,
        token_ids: Sequence[int],
        spans: Sequence[Span],
        embeddings: _Floats | None,
        adapters: Sequence[int],
    ) -> int: ...
