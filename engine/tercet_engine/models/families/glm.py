"""GLM-4, and GLM-4.5 to 4.7, which have DeepSeek's experts. 4.7-Flash has its attention too."""

from dataclasses import replace
from typing import Any

from tercet_engine.models.architecture import Architecture
from tercet_engine.models.families.common import architecture, attention
from tercet_engine.models.families.deepseek import latent_attention, with_experts
from tercet_engine.models.layers.mlp import MLP
from tercet_engine.models.layers.residual import Layer, Norms


def glm(config: Any) -> Architecture:
    norms = Norms()
    if config.model_type == "glm4":
        norms = Norms(after_mixer="post_self_attn_layernorm", after_mlp="post_mlp_layernorm")
    mixer = attention(config, qkv_bias=config.attention_bias)
    mixer = replace(mixer, rope=replace(mixer.rope, interleaved=True))
    layer = Layer(mixer, MLP(config.intermediate_size, fused=True), norms)
    return architecture(config, [layer] * config.num_hidden_layers)


def glm4_moe(config: Any) -> Architecture:
    mixer = attention(config, qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm)
    return with_experts(config, mixer)


def glm4_moe_lite(config: Any) -> Architecture:
    sparse = [kind == "sparse" for kind in config.mlp_layer_types]
    return with_experts(config, latent_attention(config), sparse)
