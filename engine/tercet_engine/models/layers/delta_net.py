"""Gated DeltaNet, Qwen's linear attention. Each head's state is a matrix of keys by values."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tercet_engine.models.builder import Builder, head_rows
from tercet_engine.models.layers.convolution import causal_conv, conv_weights
from tercet_engine.models.step import Forward, Rows, Step
from tercet_kernels.caches import StateSpec
from tercet_kernels.interface import Function


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int
    gate: Function = "silu"
    by_key_head: bool = False
    """Whether the checkpoint fuses its projections, grouped by key head, as Qwen3-Next's do."""

    def load(self, layer: Builder) -> tuple[Forward, Forward]:
        here, total = layer.at("linear_attn"), self.value_heads
        heads = here.shard.heads(total, "linear attention heads")
        key_heads = here.shard.heads(self.key_heads, "linear attention key heads", replicate=True)
        keys, values = len(key_heads) * self.key_dim, len(heads) * self.value_dim
        all_keys = self.key_heads * self.key_dim
        qkv_width = 2 * all_keys + total * self.value_dim
        # The outputs are all the heads' queries, then their keys, their values, and their `z`.
        key_rows = head_rows(key_heads, self.key_dim).flatten()
        value_rows = head_rows(heads, self.value_dim).flatten()
        channels = torch.cat([key_rows, all_keys + key_rows, 2 * all_keys + value_rows])
        rows = torch.cat([channels, qkv_width + value_rows])
        qkvz, ba = self._projections(here, qkv_width, rows, torch.cat([heads, total + heads]))
        weights = conv_weights(here, "conv1d", qkv_width, self.conv_taps)
        conv = causal_conv(here, weights[:, channels])
        rates, dt_bias = (here.tensor(name, total).float()[heads] for name in ("A_log", "dt_bias"))
        decay = here.constant(torch.stack([rates.exp(), dt_bias]))
        state = here.cache(StateSpec(values * self.key_dim))
        norm = here.head_norm(here.tensor("norm.weight", self.value_dim).repeat(len(heads), 1))

        def mix(step: Step, x: Rows) -> Rows:
            ops = step.ops
            qkv, z = ops.split(qkvz(step, x), len(channels), values)
            q, k, v = ops.split(ops.activate(conv(step, qkv), "silu"), keys, keys, values)
            y = ops.gated_delta_rule(
                q, k, v, ba(step, x), decay, step.caches[state], len(key_heads)
            )
            return ops.multiply(norm(step, y), ops.activate(z, self.gate))

        return mix, here.output("out_proj", values)

    def _projections(
        self, here: Builder, qkv_width: int, qkvz_rows: Tensor, ba_rows: Tensor
    ) -> tuple[Forward, Forward]:
        """`b` and `a` stay apart, as floats: they are few, and their errors add up in the state."""
        total, group = self.value_heads, self.value_heads // self.key_heads
        qkvz = {"in_proj_qkv": qkv_width, "in_proj_z": total * self.value_dim}
        ba = {"in_proj_b": total, "in_proj_a": total}
        if self.by_key_head and not here.has("in_proj_qkv.weight"):  # GGUF has them apart
            qkvz, ba = {"in_proj_qkvz": sum(qkvz.values())}, {"in_proj_ba": 2 * total}
            widths = [self.key_dim] * 2 + [group * self.value_dim] * 2
            qkvz_rows = self._ungrouped(widths)[qkvz_rows]
            ba_rows = self._ungrouped([group] * 2)[ba_rows]
        return (
            here.linear(qkvz, here.hidden, qkvz_rows),
            here.linear(ba, here.hidden, ba_rows, min_bits=16),
        )

    def _ungrouped(self, widths: list[int]) -> Tensor:
        """Each part's outputs, if every key head has these widths of the parts in turn."""
        outputs = torch.arange(self.key_heads * sum(widths)).view(self.key_heads, -1)
        return torch.cat([part.flatten() for part in torch.split(outputs, widths, dim=1)])
