"""Qwen3-Next, Qwen3.5 and Qwen3.6: mostly Gated DeltaNet, with gated attention between."""

from typing import Any

from tercet_engine.models.architecture import Architecture
from tercet_engine.models.families.common import (
    architecture,
    attention,
    biases,
    by_layer_type,
    with_mrope,
)
from tercet_engine.models.families.qwen3 import feed_forwards
from tercet_engine.models.layers.attention import Attention
from tercet_engine.models.layers.delta_net import GatedDeltaNet
from tercet_engine.models.layers.residual import Layer
from tercet_engine.types.errors import LoadError


def qwen3_5(config: Any) -> Architecture:
    linear = delta_net(config, by_key_head=config.model_type == "qwen3_next")
    mixers = by_layer_type(config, linear_attention=linear, full_attention=gated_attention(config))
    mlps = feed_forwards(config)
    head = Layer(gated_attention(config), mlps[-1])
    return architecture(config, map(Layer, mixers, mlps), norm_offset=1, mtp_layer=head)


def gated_attention(config: Any) -> Attention:
    mixer = attention(config, qk_norm=True, output_gate=True, **biases(config))
    return with_mrope(config, mixer, [11, 11, 10])


def delta_net(config: Any, **others: Any) -> GatedDeltaNet:
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise LoadError("config.json needs linear_num_key_heads to divide linear_num_value_heads")
    return GatedDeltaNet(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_taps=config.linear_conv_kernel_dim,
        **others,
    )
