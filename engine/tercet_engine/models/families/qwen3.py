"""Qwen2, Qwen3, Qwen3-MoE and Qwen3-VL."""

from typing import Any

from tercet_engine.models.architecture import Architecture, DecoderLayer, FeedForward
from tercet_engine.models.families.common import (
    architecture,
    attention,
    attention_layers,
    biases,
    experts,
    with_mrope,
)
from tercet_engine.models.layers.mlp import MLP
from tercet_engine.models.layers.moe import MoE
from tercet_engine.models.layers.per_layer_inputs import DeepStackLayer
from tercet_engine.models.layers.residual import Layer
from tercet_kernels.interface import Routing


def qwen2(config: Any) -> Architecture:
    mixers = attention_layers(config, qkv_bias=True)
    return architecture(config, (Layer(mixer, MLP(config.intermediate_size)) for mixer in mixers))


def qwen3(config: Any) -> Architecture:
    mixers = attention_layers(config, qk_norm=True, **biases(config))
    return architecture(config, map(Layer, mixers, feed_forwards(config)))


def qwen3_vl(wrapper: Any) -> Architecture:
    config, levels = wrapper.text_config, len(wrapper.vision_config.deepstack_visual_indexes)
    mixer = with_mrope(config, attention(config, qk_norm=True, **biases(config)), [24, 20, 20])
    layers: list[DecoderLayer] = [Layer(mixer, mlp) for mlp in feed_forwards(config)]
    layers[:levels] = [DeepStackLayer(layer, level) for level, layer in enumerate(layers[:levels])]
    return architecture(config, layers)


def feed_forwards(config: Any) -> list[FeedForward]:
    """For every Qwen from Qwen3 on. A setting that its config class lacks has a fixed value."""
    known, layers = type(config), range(config.num_hidden_layers)
    if not (hasattr(known, "moe_intermediate_size") and config.num_experts):
        return [MLP(config.intermediate_size) for _ in layers]
    top_k, shared = config.num_experts_per_tok, None
    if hasattr(known, "shared_expert_intermediate_size"):
        shared = MLP(config.shared_expert_intermediate_size, module="shared_expert")
    moe = MoE(
        experts=experts(config.num_experts, top_k, config.moe_intermediate_size),
        routing=Routing(top_k, config.norm_topk_prob if hasattr(known, "norm_topk_prob") else True),
        shared=shared,
        shared_gate=True,
    )
    if not hasattr(known, "decoder_sparse_step"):
        return [moe for _ in layers]
    sparse = set(layers[config.decoder_sparse_step - 1 :: config.decoder_sparse_step])
    sparse -= set(config.mlp_only_layers)
    return [moe if index in sparse else MLP(config.intermediate_size) for index in layers]
