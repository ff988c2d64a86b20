"""Mixtures of experts."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tercet_engine.checkpoints.weights.fused_experts import FusedExpert
from tercet_engine.models.builder import Builder
from tercet_engine.models.layers.mlp import MLP
from tercet_engine.models.projections import WeightSource
from tercet_engine.models.step import Forward, Rows, Step
from tercet_kernels.interface import Activation, Routing


@dataclass(frozen=True)
class Experts:
    """Every rank has a shard of every expert."""

    total: int
    intermediate: int
    activation: Activation = "silu"
    gpt_oss_layout: bool = False
    """Whether they have biases, and their gate and up outputs alternate when fused."""
    latent: int = 0
    """The width of their inputs and outputs, if it is not the model's."""

    def parameters(self, hidden: int) -> int:
        """Of one expert."""
        return (
            (2 if self.activation == "relu2" else 3) * (self.latent or hidden) * self.intermediate
        )

    def load(self, here: Builder, routing: Routing) -> Callable[[Step, Rows, Rows], Rows]:
        """It takes the rows and their router logits, and gives this rank's part of the sum."""
        hidden, size, odd = self.latent or here.hidden, self.intermediate, self.gpt_oss_layout
        gates, widths = here.shard.own_rows(size), here.shard.widths(size)
        is_gated = self.activation != "relu2"
        fused = is_gated and (here.has("gate_up_proj") or here.has("gate_up_proj_blocks"))
        rows = torch.cat([2 * gates, 2 * gates + 1] if odd and fused else [gates, size + gates])
        rows, halves = (rows, ["gate", "up"]) if is_gated else (gates, ["up"])

        def sources(number: int) -> tuple[WeightSource, WeightSource]:
            prefix = "" if fused else f"{number}."
            gate_up = {f"{prefix}{half}_proj": size for half in halves}
            gate_up = {"gate_up_proj": 2 * size} if fused else gate_up
            expert = FusedExpert(number, self.total, hidden) if fused else None
            down = {f"{prefix}down_proj": hidden}
            return (
                WeightSource(gate_up, hidden, rows, biased=odd, expert=expert),
                WeightSource(down, size, split=widths, biased=odd, expert=expert),
            )

        gate_up, down = map(here.stack, zip(*map(sources, range(self.total)), strict=True))
        return lambda step, x, logits: step.ops.experts(
            x, logits, gate_up, down, routing, self.activation
        )


@dataclass(frozen=True, kw_only=True)
class MoE:
    experts: Experts
    routing: Routing
    choice_bias: str = ""
    """The tensor that is added to the scores for the choice alone, as in DeepSeek-V3."""
    routed_scale: float = 1.0
    router_bias: bool = False
    shared: MLP | None = None
    """An expert that every token passes through."""
    shared_gate: bool = False

    def load(self, layer: Builder) -> Forward:
        here, total, routing = layer.at("mlp"), self.experts.total, self.routing
        # The router is never quantized: it is small, and errors would change the chosen experts.
        router = here.linear({"gate": total}, here.hidden, biased=self.router_bias, min_bits=16)
        if self.choice_bias:
            routing = routing._replace(bias=here.constant(here.tensor(self.choice_bias, total)))
        if self.routed_scale != 1:
            routing = routing._replace(scales=here.constant(torch.ones(total) * self.routed_scale))
        experts = self._experts(here, routing)
        shared = self._shared(here)

        def forward(step: Step, x: Rows) -> Rows:
            y = experts(step, x, router(step, x))
            return step.all_reduce(step.ops.add(y, shared(step, x)) if shared else y, here.hidden)

        return forward

    def _experts(self, here: Builder, routing: Routing) -> Callable[[Step, Rows, Rows], Rows]:
        experts, latent = self.experts.load(here.at("experts"), routing), self.experts.latent
        if not latent:
            return experts
        down = here.linear({"fc1_latent_proj": latent}, here.hidden)
        up = here.linear({"fc2_latent_proj": here.hidden}, latent)
        return lambda step, x, logits: up(step, experts(step, down(step, x), logits))

    def _shared(self, here: Builder) -> Forward | None:
        mlp = self.shared.load_shard(here) if self.shared else None
        if mlp is None or not self.shared_gate:
            return mlp
        gate = here.linear({"shared_expert_gate": 1}, here.hidden, min_bits=16)
        return lambda step, x: step.ops.multiply(
            mlp(step, x), step.ops.activate(gate(step, x), "sigmoid")
        )


@dataclass(frozen=True)
class DenseAndExperts:
    """Gemma 4's feed-forward network: an MLP beside experts. Each has its own norms."""

    dense: MLP
    experts: Experts
    top_k: int

    def load(self, layer: Builder) -> Forward:
        hidden, total = layer.hidden, self.experts.total
        router_scale = layer.tensor("router.scale", hidden).float()
        router_norm = layer.head_norm(router_scale[None] / hidden**0.5)
        router = layer.linear({"router.proj": total}, hidden, min_bits=16)
        scales = layer.constant(layer.tensor("router.per_expert_scale", total))
        experts = self.experts.load(layer.at("experts"), Routing(self.top_k, True, scales=scales))
        dense = self.dense.load(layer)
        before_dense, after_dense, before_experts, after_experts = (
            layer.norm(f"{when}_feedforward_layernorm{which}")
            for when, which in [("pre", ""), ("post", "_1"), ("pre", "_2"), ("post", "_2")]
        )

        def forward(step: Step, x: Rows) -> Rows:
            routed = experts(step, before_experts(step, x), router(step, router_norm(step, x)))
            routed = after_experts(step, step.all_reduce(routed, hidden))
            return step.ops.add(after_dense(step, dense(step, before_dense(step, x))), routed)

        return forward
