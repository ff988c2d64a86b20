"""Muse Glimmer: Gemma's norms, gated attention, and windows between layers that have no RoPE."""

from dataclasses import replace
from typing import Any

from tercet_engine.models.architecture import Architecture
from tercet_engine.models.families.common import architecture, attention_layers, biases, disputed
from tercet_engine.models.families.gemma import NORMS
from tercet_engine.models.layers.mlp import MLP
from tercet_engine.models.layers.residual import Layer, RMSNorm
from tercet_engine.models.layers.rope import Rope


def muse_glimmer(config: Any) -> Architecture:
    if set(config.layer_rope_theta) - {0, config.rope_parameters["rope_theta"]}:
        raise disputed("layer_rope_theta", config)
    mixers = attention_layers(
        config,
        scale=config.qk_scale_factor * config.head_dim**-0.5,
        qk_norm=True,
        weighted_qk_norm=False,
        gates_per_head=config.head_dim,
        **biases(config),
    )
    mlp, layers = MLP(config.intermediate_size), []
    for mixer, theta in zip(mixers, config.layer_rope_theta, strict=True):
        rope = mixer.rope if theta else Rope(config.head_dim, ())
        layers.append(
            Layer(replace(mixer, rope=rope), mlp, NORMS, output_norm_eps=config.post_norm_eps)
        )
    return architecture(
        config,
        layers,
        final_norm=RMSNorm(has_offset=False),
        norm_offset=1,
        normalizes_embeddings=True,
        logit_scale=config.output_multiplier,
        logit_softcap=config.final_logit_softcapping,
    )
