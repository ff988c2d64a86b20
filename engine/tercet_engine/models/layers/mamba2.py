"""Mamba-2, a state-space mixer. Each head's state is a matrix of `state_size` by its values."""

from dataclasses import dataclass

import torch

from tercet_engine.models.builder import Builder, head_rows
from tercet_engine.models.layers.convolution import causal_conv, conv_weights
from tercet_engine.models.step import Forward, Rows, Step
from tercet_kernels.caches import StateSpec


@dataclass(frozen=True, kw_only=True)
class Mamba2:
    heads: int
    head_dim: int
    groups: int
    """A group of heads shares its `B`, its `C` and its norm, so a rank takes whole groups."""
    state_size: int
    conv_taps: int
    conv_bias: bool
    biased: bool

    def load(self, layer: Builder) -> tuple[Forward, Forward]:
        here, all_values = layer.at("mixer"), self.heads * self.head_dim
        groups = here.shard.heads(self.groups, "groups of Mamba heads")
        heads = head_rows(groups, self.heads // self.groups).flatten()
        values, keys = (
            head_rows(heads, self.head_dim).flatten(),
            head_rows(groups, self.state_size).flatten(),
        )
        # The outputs are the gates, then `x`, `B` and `C`, which are convolved, and then `dt`.
        all_keys = self.groups * self.state_size
        all_channels = all_values + 2 * all_keys
        channels = torch.cat([values, all_values + keys, all_values + all_keys + keys])
        rows = torch.cat([values, all_values + channels, all_values + all_channels + heads])
        outputs = {"in_proj": all_values + all_channels + self.heads}
        project = here.linear(outputs, here.hidden, rows, biased=self.biased)
        weights = conv_weights(here, "conv1d", all_channels, self.conv_taps)[:, channels]
        bias = here.tensor("conv1d.bias", all_channels)[channels] if self.conv_bias else None
        conv = causal_conv(here, weights, bias)
        log_rates, *others = (
            here.tensor(n, self.heads).float()[heads] for n in ("A_log", "dt_bias", "D")
        )
        constants = here.constant(torch.stack([log_rates.exp(), *others]))
        state = here.cache(StateSpec(len(values) * self.state_size))
        norm = here.head_norm(here.tensor("norm.weight", all_values)[values].view(len(groups), -1))

        def mix(step: Step, x: Rows) -> Rows:
            ops = step.ops
            gates, xbc, dt = ops.split(project(step, x), len(values), len(channels), len(heads))
            xbc = ops.activate(conv(step, xbc), "silu")
            x, b, c = ops.split(xbc, len(values), len(keys), len(keys))
            y = ops.selective_scan(c, b, x, dt, constants, step.caches[state], len(groups))
            return norm(step, ops.multiply(y, ops.activate(gates, "silu")))

        return mix, here.output("out_proj", len(values), biased=self.biased)
