"""Short causal convolutions, whose state is their last few inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tercet_engine.models.builder import Builder
from tercet_engine.models.step import Forward, Rows, Step
from tercet_kernels.caches import StateSpec


def causal_conv(
    here: Builder, weights: Tensor, bias: Tensor | None = None, dilation: int = 1
) -> Forward:
    """`weights` is `[taps, channels]`."""
    taps, channels = weights.shape
    state = here.cache(StateSpec((taps - 1) * dilation * channels))
    weights, bias = here.constant(weights), None if bias is None else here.constant(bias)
    return lambda step, x: step.ops.causal_conv(x, weights, step.caches[state], bias, dilation)


def conv_weights(here: Builder, module: str, channels: int, taps: int) -> Tensor:
    """A depthwise `Conv1d`'s weight, as `[taps, channels]`."""
    return here.tensor(f"{module}.weight", channels, 1, taps)[:, 0].T


@dataclass(frozen=True)
class GatedConvolution:
    """LFM2's mixer: `C * conv(B * x)`, where all three are projections of the input."""

    taps: int
    biased: bool

    def load(self, layer: Builder) -> tuple[Forward, Forward]:
        here, hidden = layer.at("conv"), layer.hidden
        channels = here.shard.heads(hidden, "channels")
        rows = torch.cat([channels + part * hidden for part in range(3)])
        project = here.linear({"in_proj": 3 * hidden}, hidden, rows, biased=self.biased)
        bias = here.tensor("conv.bias", hidden)[channels] if self.biased else None
        conv = causal_conv(here, conv_weights(here, "conv", hidden, self.taps)[:, channels], bias)

        def mix(step: Step, x: Rows) -> Rows:
            b, c, x = step.ops.split(project(step, x), *[len(channels)] * 3)
            return step.ops.multiply(c, conv(step, step.ops.multiply(b, x)))

        return mix, here.output("out_proj", len(channels), biased=self.biased)
