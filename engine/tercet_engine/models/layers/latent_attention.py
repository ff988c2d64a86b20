"""DeepSeek's multi-head latent attention (MLA), over the compressed cache.

`kv_b_proj` would expand a token's latent vector to each head's key and value. Here its key half is
absorbed into the queries and its value half into the results, so all heads read the latent itself.
"""

from dataclasses import dataclass

import torch

from tercet_engine.models.builder import Builder, head_rows
from tercet_engine.models.layers.rope import QueryScale, Rope
from tercet_engine.models.step import Forward, Rows, Step
from tercet_kernels.caches import LatentSpec

_NORM_EPS = 1e-6  # transformers does not take this one from the config


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    heads: int
    query_rank: int | None
    kv_rank: int
    nope_dim: int
    value_dim: int
    rope: Rope
    scale: float
    biased: bool
    query_scale: QueryScale | None = None

    def load(self, layer: Builder) -> tuple[Forward, Forward]:
        here, rank, nope_dim = layer.at("self_attn"), self.kv_rank, self.nope_dim
        heads, rope_dim = here.shard.heads(self.heads), self.rope.head_dim
        queries, count = self._queries(here, heads), len(heads)
        rows = torch.cat([torch.arange(rank), rank + self.rope.head_order()])
        compress = here.linear(
            {"kv_a_proj_with_mqa": len(rows)}, here.hidden, rows, biased=self.biased, min_bits=8
        )
        norm = here.norm("kv_a_layernorm", rank, _NORM_EPS)
        absorb, expand = self._halves(here, heads)
        rope, scale = here.step_input(self.rope), here.cache_scale("k")
        cache = here.cache(LatentSpec(rank + rope_dim, rank, (scale, scale)))
        query_scale = self.query_scale and here.step_input(self.query_scale)

        def mix(step: Step, x: Rows) -> Rows:
            ops, rotations = step.ops, step.inputs[rope]
            latent, key = ops.split(compress(step, x), rank, rope_dim)
            ops.store(
                ops.concat([norm(step, latent), ops.rope(key, rotations)]), step.caches[cache]
            )
            if step.only_writes_caches:
                return x
            nope, rotated = ops.split(queries(step, x), count * nope_dim, count * rope_dim)
            y = ops.concat([absorb(step, nope), ops.rope(rotated, rotations)], count)
            y = ops.multiply(y, step.inputs[query_scale]) if query_scale else y
            return expand(step, ops.attention(y, step.caches[cache], self.scale))

        return mix, here.output("o_proj", count * self.value_dim, biased=self.biased)

    def _halves(self, here: Builder, heads: torch.Tensor) -> tuple[Forward, Forward]:
        """`kv_b_proj`'s key half, transposed, and its value half. GGUF stores them that way."""
        rank, nope_dim, value_dim = self.kv_rank, self.nope_dim, self.value_dim
        if here.has("k_b_proj.weight") and not here.has("kv_b_proj.weight"):
            keys, values = head_rows(heads, rank), head_rows(heads, value_dim)
            return (
                here.by_head("k_b_proj", (self.heads * rank, nope_dim), keys),
                here.by_head("v_b_proj", (self.heads * value_dim, rank), values),
            )
        shape = self.heads * (nope_dim + value_dim), rank
        rows = head_rows(heads, nope_dim + value_dim)
        return (
            here.by_head("kv_b_proj", shape, rows[:, :nope_dim], transposed=True),
            here.by_head("kv_b_proj", shape, rows[:, nope_dim:]),
        )

    def _queries(self, here: Builder, heads: torch.Tensor) -> Forward:
        """Every head's dimensions without RoPE, and then every head's with it."""
        head_dim = self.nope_dim + self.rope.head_dim
        nope, rotated = head_rows(heads, head_dim).tensor_split([self.nope_dim], dim=1)
        rows = torch.cat([nope.flatten(), rotated[:, self.rope.head_order()].flatten()])
        if self.query_rank is None:
            return here.linear({"q_proj": self.heads * head_dim}, here.hidden, rows)
        down = here.linear({"q_a_proj": self.query_rank}, here.hidden, biased=self.biased)
        norm = here.norm("q_a_layernorm", self.query_rank, _NORM_EPS)
        up = here.linear({"q_b_proj": self.heads * head_dim}, self.query_rank, rows)
        return lambda step, x: up(step, norm(step, down(step, x)))
