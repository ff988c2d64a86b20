"""Mistral, Ministral 3 and Mixtral; and Mistral Small 4, which is much like DeepSeek-V3."""

from dataclasses import replace
from typing import Any

from tercet_engine.models.architecture import Architecture
from tercet_engine.models.families.common import (
    architecture,
    attention_layers,
    experts,
    query_scale,
)
from tercet_engine.models.families.deepseek import latent_attention, with_experts
from tercet_engine.models.layers.mlp import MLP
from tercet_engine.models.layers.moe import MoE
from tercet_engine.models.layers.residual import Layer
from tercet_engine.models.layers.rope import QueryScale
from tercet_kernels.interface import Routing

_MIXTRAL_NAMES = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def mistral(config: Any, scale: QueryScale | None = None) -> Architecture:
    mixers = attention_layers(config, query_scale=scale)
    return architecture(config, (Layer(mixer, MLP(config.intermediate_size)) for mixer in mixers))


def ministral3(config: Any) -> Architecture:
    return mistral(config, query_scale(config))


def mistral4(config: Any) -> Architecture:
    mixer = replace(latent_attention(config), query_scale=query_scale(config))
    return with_experts(config, mixer, scoring="softmax")


def mixtral(config: Any) -> Architecture:
    top_k = config.num_experts_per_tok
    moe = MoE(
        experts=experts(config.num_local_experts, top_k, config.intermediate_size),
        routing=Routing(top_k, normalize=True),
    )
    layers = (Layer(mixer, moe) for mixer in attention_layers(config))
    return architecture(config, layers, names=_MIXTRAL_NAMES)
