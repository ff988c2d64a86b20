"""Traces a model's forward pass once, recording each operation and giving it an output buffer."""

import weakref
from collections import defaultdict
from dataclasses import dataclass

import torch

from tercet_kernels.cpu import _native
from tercet_kernels.cpu.memory import Arena
from tercet_kernels.interface import Batch, Program, TensorFunction

_NO_WINDOW = 2**30

Stack = list[_native.Matrix]


@dataclass(eq=False)
class Buffer:
    """A placeholder for activations, which each replay fills in."""

    tensor: torch.Tensor  # [max rows, width]
    sampled: bool
    """Whether it holds only the rows that sample."""

    @property
    def width(self) -> int:
        return self.tensor.shape[1]

    @property
    def rows(self) -> _native.Rows:
        return _native.Rows(self.tensor.numpy(), self.sampled)


class Recorder:
    """`Operations` that append to a C++ program instead of computing."""

    def __init__(
        self, processor: _native.Processor, arena: Arena, max_rows: int, max_spans: int
    ) -> None:
        self._program = _native.Program(processor, max_rows, max_spans)
        self._arena = arena
        self._max_rows = max_rows
        self._max_spans = max_spans
        self._unused: defaultdict[tuple[bool, int], list[torch.Tensor]] = defaultdict(list)

    def embed(self, table: _native.Matrix) -> Buffer:
        out = self._buffer(table.inputs, sampled=False)
        self._program.embed(table, out.rows)
        return out

    def linear(self, x: Buffer, matrix: _native.Matrix) -> Buffer:
        out = self._buffer(matrix.outputs, x.sampled)
        self._program.linear(x.rows, matrix, out.rows)
        return out

    def columns(self, x: Buffer, order: torch.Tensor) -> Buffer:
        out = self._buffer(len(order), x.sampled)
        self._program.columns(x.rows, order.tolist(), out.rows)
        return out

    def host_call(self, x: Buffer, function: TensorFunction, width: int) -> Buffer:
        out = self._buffer(width, x.sampled)
        source, target = x.tensor, out.tensor  # capturing the Buffers would prevent their reuse

        def call(rows: int) -> None:
            target[:rows] = function(source[:rows])

        self._program.host_call(x.rows, call)
        return out

    def experts(
        self, x: Buffer, scores: Buffer, gate_up: Stack, down: Stack, top_k: int, normalize: bool
    ) -> Buffer:
        out = self._buffer(x.width, x.sampled)
        self._program.experts(x.rows, scores.rows, gate_up, down, top_k, normalize, out.rows)
        return out

    def adapters(self) -> Buffer:
        out = self._buffer(1, sampled=False)
        self._program.adapters(out.rows)
        return out

    def add_adapted(self, y: Buffer, x: Buffer, adapters: Buffer, down: Stack, up: Stack) -> Buffer:
        out = self._buffer(y.width, y.sampled)
        self._program.add_adapted(y.rows, x.rows, adapters.rows, down, up, out.rows)
        return out

    def head_norm(self, x: Buffer, weights: torch.Tensor, eps: float) -> Buffer:
        out = self._buffer(x.width, x.sampled)
        self._program.head_norm(x.rows, weights.numpy(), eps, out.rows)
        return out

    def rms_norm(self, x: Buffer, weight: torch.Tensor, eps: float) -> Buffer:
        out = self._buffer(x.width, x.sampled)
        self._program.rms_norm(x.rows, weight.numpy(), eps, out.rows)
        return out

    def add_rms_norm(
        self, x: Buffer, residual: Buffer, weight: torch.Tensor, eps: float
    ) -> tuple[Buffer, Buffer]:
        out, total = self._buffer(x.width, x.sampled), self._buffer(x.width, x.sampled)
        self._program.add_rms_norm(x.rows, residual.rows, weight.numpy(), eps, out.rows, total.rows)
        return out, total

    def gated_silu(self, gate_up: Buffer) -> Buffer:
        out = self._buffer(gate_up.width // 2, gate_up.sampled)
        self._program.gated_silu(gate_up.rows, out.rows)
        return out

    def rope_and_store(self, qkv: Buffer, rotations: torch.Tensor, cache: _native.Cache) -> Buffer:
        out = self._buffer(qkv.width - 2 * cache.kv_heads * cache.head_dim, sampled=False)
        self._program.rope_and_store(qkv.rows, rotations.numpy(), cache, out.rows)
        return out

    def attention(
        self, queries: Buffer, cache: _native.Cache, scale: float, window: int | None = None
    ) -> Buffer:
        out = self._buffer(queries.width, sampled=False)
        self._program.attention(
            queries.rows, cache, scale, min(window or _NO_WINDOW, _NO_WINDOW), out.rows
        )
        return out

    def sampled_rows(self, x: Buffer) -> Buffer:
        out = self._buffer(x.width, sampled=True)
        self._program.sampled_rows(x.rows, out.rows)
        return out

    def finish(self, output: Buffer) -> Program:
        program = self._program
        # Sliced ahead of time, because each call into torch can release the GIL.
        views = [output.tensor[:count] for count in range(len(output.tensor) + 1)]

        def replay(batch: Batch) -> torch.Tensor:
            embeddings = None if batch.embeddings is None else batch.embeddings.float().numpy()
            sampled = program.run(batch.all_token_ids(), batch.spans, embeddings, batch.adapters)
            return views[sampled if output.sampled else len(batch.token_ids)]

        return replay

    def _buffer(self, width: int, sampled: bool) -> Buffer:
        shape = (self._max_spans if sampled else self._max_rows, width)
        unused = self._unused[sampled, width]
        buffer = Buffer(
            unused.pop() if unused else self._arena.zeros(*shape, dtype=torch.float32), sampled
        )
        # Once the model drops a Buffer, no later operation can read it, so its tensor is reused.
        # All layers then share a few tensors, which stay in the CPU's cache.
        weakref.finalize(buffer, unused.append, buffer.tensor)
        return buffer
