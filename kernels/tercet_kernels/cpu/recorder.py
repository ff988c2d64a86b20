"""Traces a model's forward pass once, recording each operation and giving it an output buffer."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import TypeVarTuple

import torch

from tercet_kernels.cpu import _native
from tercet_kernels.cpu.memory import Arena
from tercet_kernels.cpu.screening import ScreenedHead
from tercet_kernels.interface import (
    Activation,
    Batch,
    Capacity,
    ClampedSwiGLU,
    Function,
    Program,
    RopeTable,
    Routing,
    TensorFunction,
)

_NO_WINDOW = 2**30

Stack = list[_native.Matrix]
_Inputs = TypeVarTuple("_Inputs")


@dataclass(eq=False)
class Buffer:
    """A placeholder for activations, which each replay fills in."""

    tensor: torch.Tensor  # [max rows, width]
    rows: _native.Rows
    sampled: bool
    """Whether it holds only the rows that sample."""
    parent: "Buffer | None" = None
    """Of a view. This reference keeps the parent's memory from being reused."""

    @property
    def width(self) -> int:
        return self.tensor.shape[1]


class Recorder:
    """`EncoderOperations` that append to a C++ program instead of computing."""

    def __init__(
        self, processor: _native.Processor, arena: Arena, capacity: Capacity, dtype: torch.dtype
    ) -> None:
        self.matrices: list[_native.Matrix] = []
        """Those that its products read."""
        self._processor = processor
        self._program = _native.Program(processor, *capacity)
        self._arena = arena
        self._capacity = capacity
        self._dtype = dtype
        self._unused: defaultdict[tuple[bool, int], list[tuple[torch.Tensor, _native.Rows]]]
        self._unused = defaultdict(list)

    def embed(
        self,
        table: _native.Matrix,
        scale: float = 1.0,
        first_token: int | None = None,
        image_token: int | None = None,
    ) -> Buffer:
        first, image = (-1 if token is None else token for token in (first_token, image_token))
        return self._append(self._program.embed, table, scale, first, image, width=table.inputs)

    def input_features(self, first: int, width: int) -> Buffer:
        return self._append(self._program.input_features, first, width=width)

    def token_column(self, image_token: int) -> Buffer:
        return self._append(self._program.token_column, image_token, width=1)

    def by_position(self, values: torch.Tensor) -> Buffer:
        return self._append(self._program.by_position, _constant(values), width=1)

    def rotations(self, table: RopeTable) -> Buffer:
        inputs = _constant(table.frequencies), _constant(table.magnitudes), table.axes.tolist()
        return self._append(self._program.rotations, *inputs, width=2 * len(table.frequencies))

    def adapters(self) -> Buffer:
        return self._append(self._program.adapters, width=1)

    def sampled_rows(self, x: Buffer) -> Buffer:
        out = self._buffer(x.width, sampled=True)
        self._program.sampled_rows(x.rows, out.rows)
        return out

    def split(self, x: Buffer, *widths: int) -> Sequence[Buffer]:
        parts = zip(x.tensor.split_with_sizes(widths, dim=1), accumulate(widths), strict=True)
        return [
            Buffer(part, x.rows.columns(end - part.shape[1], part.shape[1]), x.sampled, x)
            for part, end in parts
        ]

    def concat(self, parts: Sequence[Buffer], heads: int = 1) -> Buffer:
        rows, width = [part.rows for part in parts], sum(part.width for part in parts)
        return self._append(self._program.concat, rows, heads, like=parts[0], width=width)

    def columns(self, x: Buffer, order: torch.Tensor) -> Buffer:
        return self._append(self._program.columns, x.rows, order.tolist(), like=x, width=len(order))

    def host_call(
        self, x: Buffer, function: TensorFunction, width: int, *, reads_values: bool = False
    ) -> Buffer:
        out = self._buffer(width, x.sampled)
        source, target = x.tensor, out.tensor  # capturing the Buffers would prevent their reuse

        def call(rows: int) -> None:
            target[:rows] = function(source[:rows])

        self._program.host_call(x.rows, call)
        return out

    def add(self, x: Buffer, y: Buffer) -> Buffer:
        return self._append(self._program.add, x.rows, y.rows, like=x)

    def scale(self, x: Buffer, factor: float) -> Buffer:
        return self._append(self._program.scale, x.rows, factor, like=x)

    def multiply(self, x: Buffer, y: Buffer) -> Buffer:
        return self._append(self._program.multiply, x.rows, y.rows, like=x)

    def head_sums(self, x: Buffer, heads: int) -> Buffer:
        return self._append(self._program.head_sums, x.rows, like=x, width=heads)

    def activate(self, x: Buffer, function: Function) -> Buffer:
        return self._append(self._program.activate, x.rows, _native.Function[function], like=x)

    def gated(self, gate_up: Buffer, activation: Activation) -> Buffer:
        inputs = gate_up.rows, _activation(activation)
        width = gate_up.width if activation == "relu2" else gate_up.width // 2
        return self._append(self._program.gated, *inputs, like=gate_up, width=width)

    def rms_norm(self, x: Buffer, weight: torch.Tensor, eps: float) -> Buffer:
        return self._append(self._program.rms_norm, x.rows, _constant(weight), eps, like=x)

    def add_rms_norm(
        self, x: Buffer, residual: Buffer, weight: torch.Tensor, eps: float
    ) -> tuple[Buffer, Buffer]:
        total = self.add(x, residual)
        return self.rms_norm(total, weight, eps), total

    def layer_norm(
        self, x: Buffer, weight: torch.Tensor, bias: torch.Tensor | None, eps: float
    ) -> Buffer:
        inputs = x.rows, _constant(weight), _constant(bias), eps
        return self._append(self._program.layer_norm, *inputs, like=x)

    def head_norm(self, x: Buffer, weights: torch.Tensor, eps: float) -> Buffer:
        return self._append(self._program.head_norm, x.rows, _constant(weights), eps, like=x)

    def rope(self, x: Buffer, rotations: Buffer) -> Buffer:
        return self._append(self._program.rope, x.rows, rotations.rows, like=x)

    def linear(self, x: Buffer, matrix: _native.Matrix | ScreenedHead) -> Buffer:
        if isinstance(matrix, ScreenedHead):
            self.matrices += matrix
            width = matrix.head.outputs
            return self._append(self._program.screened_linear, x.rows, *matrix, like=x, width=width)
        self.matrices.append(matrix)
        return self._append(self._program.linear, x.rows, matrix, like=x, width=matrix.outputs)

    def head_linear(self, x: Buffer, matrices: Stack) -> Buffer:
        width = sum(matrix.outputs for matrix in matrices)
        return self._append(self._program.head_linear, x.rows, matrices, like=x, width=width)

    def experts(
        self,
        x: Buffer,
        logits: Buffer,
        gate_up: Stack,
        down: Stack,
        routing: Routing,
        activation: Activation = "silu",
    ) -> Buffer:
        self.matrices += *gate_up, *down
        weights = self._buffer(routing.top_k, x.sampled)
        inputs = x.rows, logits.rows, gate_up, down, _routing(routing), _activation(activation)
        return self._append(self._program.experts, *inputs, weights.rows, like=x)

    def add_adapted(self, y: Buffer, x: Buffer, adapters: Buffer, down: Stack, up: Stack) -> Buffer:
        inputs = y.rows, x.rows, adapters.rows, down, up
        return self._append(self._program.add_adapted, *inputs, like=y)

    def rope_and_store(self, qkv: Buffer, rotations: Buffer, cache: _native.Cache) -> Buffer:
        inputs = qkv.rows, rotations.rows, cache
        width = qkv.width - 2 * cache.kv_heads * cache.head_dim
        return self._append(self._program.rope_and_store, *inputs, width=width)

    def store(self, keys: Buffer, cache: _native.Cache) -> None:
        self._program.store(keys.rows, cache)

    def top_groups(self, queries: Buffer, cache: _native.Cache, count: int) -> Buffer:
        return self._append(
            self._program.top_groups, queries.rows, cache, like=queries, width=count
        )

    def attention(
        self,
        queries: Buffer,
        cache: _native.Cache,
        scale: float,
        window: int | None = None,
        *,
        sinks: torch.Tensor | None = None,
        bidirectional: bool = False,
        groups: tuple[Buffer, int] | None = None,
    ) -> Buffer:
        out = self._buffer(queries.width // cache.head_dim * cache.value_dim, queries.sampled)
        window = min(window or _NO_WINDOW, _NO_WINDOW)
        if groups and queries.sampled and not groups[0].sampled:
            groups = self.sampled_rows(groups[0]), groups[1]
        sparse = (groups[0].rows, groups[1]) if groups else (_native.Rows(), 1)
        self._program.attention(
            queries.rows, cache, scale, window, _constant(sinks), bidirectional, *sparse, out.rows
        )
        return out

    def span_attention(
        self,
        queries: Buffer,
        keys: Buffer,
        values: Buffer,
        head_dim: int,
        scale: float,
        *,
        causal: bool = False,
        window: int | None = None,
    ) -> Buffer:
        inputs = queries.rows, keys.rows, values.rows, head_dim, scale
        options = causal, min(window or _NO_WINDOW, _NO_WINDOW), self._dtype == torch.float32
        return self._append(self._program.span_attention, *inputs, *options, width=queries.width)

    def causal_conv(
        self,
        x: Buffer,
        weights: torch.Tensor,
        state: _native.State,
        bias: torch.Tensor | None = None,
        dilation: int = 1,
    ) -> Buffer:
        inputs = x.rows, _constant(weights), state, _constant(bias), dilation
        return self._append(self._program.causal_conv, *inputs, width=x.width)

    def gated_delta_rule(
        self,
        queries: Buffer,
        keys: Buffer,
        values: Buffer,
        ba: Buffer,
        decay: torch.Tensor,
        state: _native.State,
        key_heads: int,
    ) -> Buffer:
        prepared = self._buffer(queries.width + keys.width + ba.width, sampled=False)
        inputs = queries.rows, keys.rows, values.rows, ba.rows, _constant(decay)
        others = state, key_heads, prepared.rows
        return self._append(self._program.gated_delta_rule, *inputs, *others, width=values.width)

    def selective_scan(
        self,
        c: Buffer,
        b: Buffer,
        x: Buffer,
        dt: Buffer,
        constants: torch.Tensor,
        state: _native.State,
        groups: int,
    ) -> Buffer:
        prepared = self._buffer(c.width + b.width + 2 * dt.width, sampled=False)
        inputs = c.rows, b.rows, x.rows, dt.rows, _constant(constants), state, groups
        return self._append(self._program.selective_scan, *inputs, prepared.rows, width=x.width)

    def finish(self, output: Buffer) -> Program:
        """Later operations go into a new program, which reuses this one's buffers."""
        if output.parent:
            output = self.concat([output])  # the sampler reads contiguous rows
        program, self._program = self._program, _native.Program(self._processor, *self._capacity)
        tensor, only_sampled = output.tensor, output.sampled
        # Each size is sliced once, because each call into torch can release the GIL.
        first_rows = cache(lambda count: tensor[:count])

        def replay(batch: Batch) -> torch.Tensor:
            sampled = program.run(
                batch.all_token_ids(),
                batch.spans,
                None if batch.embeddings is None else batch.embeddings.float().numpy(),
                batch.adapters,
                batch.rope_positions,
                batch.visible_ends,
                batch.top_logits,
            )
            return first_rows(sampled if only_sampled else len(batch.token_ids))

        return replay

    def _append(
        self,
        operation: Callable[[*_Inputs, _native.Rows], None],
        *inputs: *_Inputs,
        like: Buffer | None = None,
        width: int | None = None,
    ) -> Buffer:
        """Its output is a new buffer, with the rows of `like` or else with all the batch's."""
        its_width, sampled = (like.width, like.sampled) if like else (0, False)
        out = self._buffer(its_width if width is None else width, sampled)
        operation(*inputs, out.rows)
        return out

    def _buffer(self, width: int, sampled: bool) -> Buffer:
        unused = self._unused[sampled, width]
        if not unused:
            capacity = self._capacity.spans if sampled else self._capacity.rows
            tensor = self._arena.zeros(capacity, width, dtype=torch.float32)
            unused.append((tensor, _native.Rows(tensor.numpy(), sampled)))
        memory = unused.pop()
        buffer = Buffer(*memory, sampled)
        # Once the model drops a Buffer, no later operation can read it, so its tensor is reused.
        # All layers then share a few tensors, which stay in the CPU's cache. Reuse keeps the width,
        # so that in a fused operation a row still overwrites only itself.
        weakref.finalize(buffer, unused.append, memory)
        return buffer


def _constant(values: torch.Tensor | None) -> _native.Rows:
    if values is None:
        return _native.Rows()
    return _native.Rows(torch.atleast_2d(values.float().contiguous()).numpy(), False)


def _activation(activation: Activation) -> _native.Activation:
    if isinstance(activation, ClampedSwiGLU):
        return _native.Activation(_native.Function.clamped_swiglu, *activation)
    return _native.Activation(_native.Function[activation], 0, 0)


def _routing(routing: Routing) -> _native.Routing:
    bias = [] if routing.bias is None else routing.bias.tolist()
    scales = [] if routing.scales is None else routing.scales.tolist()
    sigmoid = routing.scoring == "sigmoid"
    return _native.Routing(
        routing.top_k, routing.normalize, sigmoid, bias, routing.groups, routing.top_groups, scales
    )
