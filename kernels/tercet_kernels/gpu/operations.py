"""`Operations` over one bucket's rows, padding included. None reads a value back to the host."""

from torch import Tensor

from tercet_kernels.capture import RunOnHost
from tercet_kernels.gpu import experts, indexer, matmul, recurrent, rows
from tercet_kernels.gpu.attention import Attention
from tercet_kernels.gpu.caches import PagedCache, StateCache
from tercet_kernels.gpu.padding import Inputs
from tercet_kernels.gpu.tiles import Target
from tercet_kernels.gpu.weights import Matrix, look_up
from tercet_kernels.interface import Activation, RopeTable, Routing, TensorFunction
from tercet_kernels.reference.operations import ElementwiseOperations, rotations_at


class TritonOperations(ElementwiseOperations):
    activate = staticmethod(rows.activate)
    gated = staticmethod(rows.gated)
    head_norm = staticmethod(rows.head_norm)
    head_sums = staticmethod(rows.head_sums)
    layer_norm = staticmethod(rows.layer_norm)
    add_rms_norm = staticmethod(rows.add_rms_norm)

    def __init__(self, inputs: Inputs, target: Target, run_on_host: RunOnHost) -> None:
        self._inputs, self._columns = inputs, inputs.columns
        self._target = target
        self._run_on_host = run_on_host
        self._attention = Attention(inputs, target)
        self._has_sampled = False
        self._lora_routes: tuple[Tensor, matmul.Routes] | None = None

    def embed(
        self,
        table: Matrix,
        scale: float = 1.0,
        first_token: int | None = None,
        image_token: int | None = None,
    ) -> Tensor:
        ids = self._inputs.token_ids()
        ids = ids if image_token is None else ids.where(ids >= 0, image_token)
        ready = self._inputs.buffers.embeddings(table.inputs if image_token is None else 1)
        return look_up(table, ids, ready, scale, first_token or 0)

    def input_features(self, first: int, width: int) -> Tensor:
        ids, ready = self._inputs.token_ids(), self._inputs.buffers.embeddings(first + width)
        return ready[(-1 - ids).clamp(min=0), first:].masked_fill(ids[:, None] >= 0, 0)

    def token_column(self, image_token: int) -> Tensor:
        ids = self._inputs.token_ids()
        return ids.where(ids >= 0, image_token)[:, None].float()

    def by_position(self, values: Tensor) -> Tensor:
        return values[self._columns.positions, None]

    def rotations(self, table: RopeTable) -> Tensor:
        return rotations_at(self._columns.rope_positions.index_select(1, table.axes), table)

    def adapters(self) -> Tensor:
        return self._columns.adapters - 1

    def sampled_rows(self, x: Tensor) -> Tensor:
        self._has_sampled = True
        return x.index_select(0, self._columns.sampled_rows)

    def host_call(
        self, x: Tensor, function: TensorFunction, width: int, *, reads_values: bool = False
    ) -> Tensor:
        if not reads_values:
            return function(x)
        out = self._inputs.buffers.embeddings(0).new_empty(len(x), width)
        self._run_on_host(lambda: out.copy_(function(x)))
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rows.add_rms_norm(x, None, weight, eps)[0]

    def rope(self, x: Tensor, rotations: Tensor) -> Tensor:
        return rows.rope(x, rotations, None, self._columns)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return matmul.linear(x, matrix, self._target)

    def head_linear(self, x: Tensor, matrices: Matrix) -> Tensor:
        return matmul.head_linear(x, matrices, self._target)

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        gate_up: Matrix,
        down: Matrix,
        routing: Routing,
        activation: Activation = "silu",
    ) -> Tensor:
        is_real = self._columns.is_sampled if self._is_sampled(x) else self._columns.owners
        return experts.experts(x, logits, is_real, gate_up, down, routing, activation, self._target)

    def add_adapted(
        self, y: Tensor, x: Tensor, adapters: Tensor, down: Matrix, up: Matrix
    ) -> Tensor:
        if self._lora_routes is None or self._lora_routes[0] is not adapters:  # sort once a step
            self._lora_routes = adapters, experts.sort_routes(adapters, down.count)
        routes, target = self._lora_routes[1], self._target
        inner = matmul.grouped_linear(x, down, routes, x.new_empty(len(x), down.outputs), target)
        return y + matmul.grouped_linear(inner, up, routes, y.new_zeros(y.shape), target)

    def rope_and_store(self, qkv: Tensor, rotations: Tensor, cache: PagedCache) -> Tensor:
        return rows.rope(qkv, rotations, cache, self._columns)

    def store(self, keys: Tensor, cache: PagedCache) -> None:
        rows.store(keys, cache, self._columns)

    def top_groups(self, queries: Tensor, cache: PagedCache, count: int) -> Tensor:
        sampled = self._is_sampled(queries)
        return indexer.top_groups(
            queries, cache, count, self._inputs, self._target, sampled=sampled
        )

    def attention(
        self,
        queries: Tensor,
        cache: PagedCache,
        scale: float,
        window: int | None = None,
        *,
        sinks: Tensor | None = None,
        bidirectional: bool = False,
        groups: tuple[Tensor, int] | None = None,
    ) -> Tensor:
        sampled = self._is_sampled(queries)
        return self._attention(queries, cache, scale, window, sinks, groups, bidirectional, sampled)

    def causal_conv(
        self,
        x: Tensor,
        weights: Tensor,
        state: StateCache,
        bias: Tensor | None = None,
        dilation: int = 1,
    ) -> Tensor:
        return recurrent.causal_conv(x, weights, state, bias, dilation, self._columns)

    def gated_delta_rule(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        ba: Tensor,
        decay: Tensor,
        state: StateCache,
        key_heads: int,
    ) -> Tensor:
        qkv = queries, keys, values
        return recurrent.gated_delta_rule(qkv, ba, decay, state, key_heads, self._columns)

    def selective_scan(
        self,
        c: Tensor,
        b: Tensor,
        x: Tensor,
        dt: Tensor,
        constants: Tensor,
        state: StateCache,
        groups: int,
    ) -> Tensor:
        others = constants, state, groups, self._columns
        return recurrent.gated_delta_rule((c, b, x), dt, *others, is_scan=True)

    def _is_sampled(self, x: Tensor) -> bool:
        """A bucket may have as many spans as rows, but a model never returns to all its rows."""
        return self._has_sampled and len(x) == self._inputs.bucket.spans
