"""gpt-oss: attention sinks, windows in every other layer, and clamped experts with biases."""

from typing import Any

from tercet_engine.models.architecture import Architecture
from tercet_engine.models.families.common import (
    architecture,
    attention,
    biases,
    experts,
    with_windows,
)
from tercet_engine.models.layers.moe import MoE
from tercet_engine.models.layers.residual import Layer
from tercet_kernels.interface import ClampedSwiGLU, Routing


def gpt_oss(config: Any) -> Architecture:
    top_k, sizes = config.num_experts_per_tok, config.intermediate_size
    swiglu = ClampedSwiGLU(
        getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7)
    )
    moe = MoE(
        experts=experts(
            config.num_local_experts, top_k, sizes, activation=swiglu, gpt_oss_layout=True
        ),
        routing=Routing(top_k, normalize=True),
        router_bias=True,
    )
    mixers = with_windows(config, attention(config, sinks=True, **biases(config)))
    return architecture(config, (Layer(mixer, moe) for mixer in mixers), names={"gate": "router"})
