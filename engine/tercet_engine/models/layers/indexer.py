"""Qwen4's sparse attention: a small indexer chooses the groups of tokens that each row sees."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tercet_engine.models.builder import Builder, head_rows
from tercet_engine.models.layers.convolution import causal_conv
from tercet_engine.models.layers.rope import Rope
from tercet_engine.models.step import Rows, Step
from tercet_kernels.caches import IndexSpec


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """Every rank computes all of it, so that they choose alike."""

    heads: int
    rope: Rope
    group_size: int
    budget: int  # in tokens

    def load(self, here: Builder) -> Callable[[Step, Rows], tuple[Rows, int]]:
        dim, order, size = self.rope.head_dim, self.rope.head_order(), self.group_size
        rows = head_rows(torch.arange(self.heads + 1), dim)[:, order].flatten()
        project = here.linear({"index_qk_proj": len(rows)}, here.hidden, rows, min_bits=8)
        query_weight = here.norm_weight("q_layernorm", dim)[order]
        query_norm = here.head_norm(query_weight.repeat(self.heads, 1))
        key_norm = here.head_norm(here.norm_weight("k_layernorm", dim)[None, order])
        # A group's key is the mean of its tokens' keys, rotated as its first token is. Every row
        # computes that of the group that would end with it, and `store` keeps the right ones.
        mean = causal_conv(here, torch.full((size, dim), 1 / size))
        first = causal_conv(here, torch.eye(size, 1).expand(size, dim))
        rope, cache = here.step_input(self.rope), here.cache(IndexSpec(dim, size))

        def choose(step: Step, x: Rows) -> tuple[Rows, int]:
            ops, rotations = step.ops, step.inputs[rope]
            queries, keys = ops.split(project(step, x), self.heads * dim, dim)
            keys = ops.rope(key_norm(step, mean(step, keys)), first(step, rotations))
            ops.store(keys, step.caches[cache])
            queries = ops.rope(query_norm(step, queries), rotations)
            return ops.top_groups(queries, step.caches[cache], self.budget // size), size

        return choose
