"""gpt-oss: attention sinks, windows in every other layer, and clamped experts with biases."""

from typing import Any

from tercet_engine.models.architecture import Architecture
from tercet_engine.models.families.common import architecture, attention_layers, biases, experts
from tercet_engine.models.layers.moe import MoE
from tercet_engine.models.layers.residual import Layer
from tercet_kernels.interface import ClampedSwiGLU, Routing


def gpt_oss(config: Any) -> Architecture:
    total, top_k = config.num_local_experts, config.num_experts_per_tok
    alpha, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7)
    swiglu = ClampedSwiGLU(alpha, limit)
    routed = experts(total, top_k, config.intermediate_size, activation=swiglu, gpt_oss_layout=True)
    moe = MoE(experts=routed, routing=Routing(top_k, normalize=True), router_bias=True)
    mixers = attention_layers(config, sinks=True, **biases(config))
    return architecture(config, (Layer(mixer, moe) for mixer in mixers), names={"gate": "router"})
