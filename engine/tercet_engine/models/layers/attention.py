"""Grouped-query attention over a paged KV cache."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from tercet_engine.models.builder import Builder, head_rows
from tercet_engine.models.layers.indexer import Indexer
from tercet_engine.models.layers.rope import QueryScale, Rope
from tercet_engine.models.step import Forward, Rows, Step
from tercet_kernels.caches import KVSpec


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: int
    kv_heads: int
    rope: Rope
    scale: float
    window: int | None = None
    stored_as: Literal["separate", "fused", "by KV head", "keys as values"] = "separate"
    """How the checkpoint has the query, key and value projections."""
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    weighted_qk_norm: bool = True
    value_norm: bool = False
    """Whether values are normalized too, with no weight."""
    output_gate: bool = False
    """Whether each head of `q_proj` also gives a sigmoid gate for that head's result."""
    gates_per_head: int = 0
    """Or how many such gates a `gate_proj` gives each head: one, or one for each of its values."""
    sinks: bool = False
    shares_kv: bool = False
    """Whether it has only queries, and reads the cache of the last layer of its kind."""
    bidirectional_images: bool = False
    query_scale: QueryScale | None = None
    indexer: Indexer | None = None

    def load(self, layer: Builder) -> tuple[Forward, Forward]:
        here, head_dim = layer.at("self_attn"), self.rope.head_dim
        heads = here.shard.heads(self.heads)
        kv_heads = here.shard.heads(self.kv_heads, "key heads", replicate=True)
        width, kv_width = len(heads) * head_dim, 2 * len(kv_heads) * head_dim
        qkv = self._projection(here, heads, kv_heads)
        norm = self._norm(here, len(heads), len(kv_heads)) if self.qk_norm else None
        gates = self._gates(here, heads) if self.gates_per_head else None
        rope = here.step_input(self.rope)
        query_scale = self.query_scale and here.step_input(self.query_scale)
        scales = here.cache_scale("k"), here.cache_scale("v")
        spec = KVSpec(len(kv_heads), head_dim, self.window, scales)
        cache = here.earlier_cache(spec) if self.shares_kv else here.cache(spec)
        choose_groups = self.indexer and self.indexer.load(here.at("indexer"))
        options: dict[str, Any] = {"bidirectional": True} if self.bidirectional_images else {}
        if self.sinks:
            options["sinks"] = here.constant(here.tensor("sinks", self.heads)[heads])

        def mix(step: Step, x: Rows) -> Rows:
            ops, y = step.ops, qkv(step, x)
            if self.output_gate:
                gate, y = ops.split(y, width, width + kv_width)
            y = norm(step, y) if norm else y
            if self.shares_kv:
                y = ops.rope(y, step.inputs[rope])
            else:
                y = ops.rope_and_store(y, step.inputs[rope], step.caches[cache])
            if step.only_writes_caches:
                return y
            y = ops.multiply(y, step.inputs[query_scale]) if query_scale else y
            named = options | {"groups": choose_groups(step, x)} if choose_groups else options
            y = ops.attention(y, step.caches[cache], self.scale, self.window, **named)
            if gates:
                return ops.multiply(y, ops.activate(gates(step, x), "sigmoid"))
            return ops.multiply(y, ops.activate(gate, "sigmoid")) if self.output_gate else y

        return mix, here.output("o_proj", width, biased=self.output_bias)

    def _projection(self, here: Builder, heads: Tensor, kv_heads: Tensor) -> Forward:
        """One matmul for this rank's gates, queries, keys and values, in that order."""
        dim, order = self.rope.head_dim, self.rope.head_order()
        stored_heads = self.heads * (1 + self.output_gate)
        modules = {"q_proj": stored_heads * dim, "k_proj": self.kv_heads * dim}
        # The numbers of the heads, as the checkpoint has them one after another.
        gates, queries, keys = heads[:0], heads, stored_heads + kv_heads
        values = keys + self.kv_heads
        if self.output_gate:
            gates, queries = 2 * heads + 1, 2 * heads
        if self.shares_kv:
            here.ignore("k_proj", "v_proj", "k_norm", "v_norm")
            modules, keys, values = {"q_proj": stored_heads * dim}, heads[:0], heads[:0]
        elif self.stored_as == "separate":
            modules["v_proj"] = self.kv_heads * dim
        elif self.stored_as == "keys as values":
            values = keys
        else:
            modules = {"qkv_proj": (self.heads + 2 * self.kv_heads) * dim}
        if self.stored_as == "by KV head":  # for each KV head: its queries, key and value
            group = self.heads // self.kv_heads
            queries, keys = heads + heads // group * 2, kv_heads * (group + 2) + group
            values = keys + 1
        rotated = head_rows(torch.cat([queries, keys]), dim)[:, order]
        rows = torch.cat([head_rows(gates, dim), rotated, head_rows(values, dim)])
        return here.linear(modules, here.hidden, rows.flatten(), biased=self.qkv_bias)

    def _gates(self, here: Builder, heads: Tensor) -> Forward:
        each = self.gates_per_head
        modules, rows = {"gate_proj": self.heads * each}, head_rows(heads, each).flatten()
        return here.linear(modules, here.hidden, rows, min_bits=16 if each == 1 else 4)

    def _norm(self, here: Builder, heads: int, kv_heads: int) -> Forward:
        dim = self.rope.head_dim
        if not self.weighted_qk_norm:
            return here.head_norm(torch.ones(heads + kv_heads, dim))
        weights = [here.norm_weight("q_norm", dim).expand(heads, dim)]
        if not self.shares_kv:
            weights.append(here.norm_weight("k_norm", dim).expand(kv_heads, dim))
            weights.append(weights[0].new_ones(kv_heads if self.value_norm else 0, dim))
        return here.head_norm(torch.cat(weights)[:, self.rope.head_order()])
