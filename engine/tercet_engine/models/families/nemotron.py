"""Nemotron-H: each layer is one of Mamba-2, attention without RoPE, an MLP, or experts."""

from typing import Any

from tercet_engine.models.architecture import Architecture
from tercet_engine.models.families.common import (
    architecture,
    attention,
    by_layer_type,
    disputed,
    experts,
)
from tercet_engine.models.families.deepseek import grouped_routing
from tercet_engine.models.layers.mamba2 import Mamba2
from tercet_engine.models.layers.mlp import MLP
from tercet_engine.models.layers.moe import MoE
from tercet_engine.models.layers.residual import FeedForwardLayer, MixerLayer, RMSNorm
from tercet_engine.models.layers.rope import Rope
from tercet_engine.types.errors import LoadError

_NAMES = {"embed_tokens": "embeddings", "self_attn": "mixer", "mlp": "mixer"}
_COMPUTED = {"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu"}


def nemotron_h(config: Any) -> Architecture:
    if key := next((k for k, value in _COMPUTED.items() if getattr(config, k) != value), None):
        raise LoadError(
            f"config.json sets {key} to {getattr(config, key)!r}, which is not supported"
        )
    lowest, highest = config.time_step_limit
    if lowest > 0 or highest < 1e30:  # some state that for infinity, which JSON lacks
        raise LoadError("config.json sets a time_step_limit, which is not supported")
    if config.sliding_window:
        raise disputed("sliding_window", config)
    layers = by_layer_type(
        config,
        linear_attention=MixerLayer(_mamba2(config)),
        full_attention=MixerLayer(attention(config, rope=Rope(config.head_dim, ()))),
        mlp=FeedForwardLayer(MLP(config.intermediate_size, "relu2", config.mlp_bias)),
        moe=FeedForwardLayer(_moe(config)) if "moe" in config.layer_types else None,
    )
    eps = config.layer_norm_epsilon
    return architecture(config, layers, final_norm=RMSNorm("norm_f"), norm_eps=eps, names=_NAMES)


def _mamba2(config: Any) -> Mamba2:
    if config.mamba_num_heads % config.n_groups:
        raise LoadError("config.json needs n_groups to divide mamba_num_heads")
    return Mamba2(
        heads=config.mamba_num_heads,
        head_dim=config.mamba_head_dim,
        groups=config.n_groups,
        state_size=config.ssm_state_size,
        conv_taps=config.conv_kernel,
        conv_bias=config.use_conv_bias,
        biased=config.use_bias,
    )


def _moe(config: Any) -> MoE:
    sizes = config.n_routed_experts, config.num_experts_per_tok, config.moe_intermediate_size
    shared = config.moe_shared_expert_intermediate_size
    return MoE(
        experts=experts(*sizes, activation="relu2", latent=config.moe_latent_size or 0),
        routing=grouped_routing(config, "sigmoid"),
        choice_bias="gate.e_score_correction_bias",
        routed_scale=config.routed_scaling_factor,
        shared=MLP(shared, "relu2", config.mlp_bias, module="shared_experts"),
    )
