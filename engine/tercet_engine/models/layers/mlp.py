"""The MLP, which is gated unless its activation is `relu2`."""

from dataclasses import dataclass

import torch

from tercet_engine.models.builder import Builder
from tercet_engine.models.step import Forward
from tercet_kernels.interface import Activation


@dataclass(frozen=True)
class MLP:
    intermediate: int
    activation: Activation = "silu"
    biased: bool = False
    fused: bool = False
    """Whether the checkpoint has one `gate_up_proj`."""
    module: str = "mlp"
    projections: tuple[str, str, str] = "gate_proj", "up_proj", "down_proj"

    def load(self, layer: Builder) -> Forward:
        partial_sum = self.load_shard(layer)
        return lambda step, x: step.all_reduce(partial_sum(step, x), layer.hidden)

    def load_shard(self, parent: Builder) -> Forward:
        """Its result is this rank's part of the sum."""
        here, size = parent.at(self.module), self.intermediate
        *inputs, output = self.projections
        modules = {"gate_up_proj": 2 * size} if self.fused else dict.fromkeys(inputs, size)
        gates = here.shard.own_rows(size)
        rows = torch.cat([gates, size + gates])
        if self.activation == "relu2":
            modules, rows = {inputs[1]: size}, gates
        gate_up = here.linear(modules, here.hidden, rows, biased=self.biased)
        down = here.row_parallel(output, here.shard.widths(size), biased=self.biased)
        return lambda step, x: down(step, step.ops.gated(gate_up(step, x), self.activation))
