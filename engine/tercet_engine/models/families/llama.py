"""Llama, and the families that differ from it in a setting or two."""

from dataclasses import replace
from typing import Any

from tercet_engine.models.architecture import Architecture
from tercet_engine.models.families.common import (
    architecture,
    attention,
    attention_layers,
    biases,
    experts,
)
from tercet_engine.models.layers.mlp import MLP
from tercet_engine.models.layers.moe import MoE
from tercet_engine.models.layers.residual import Layer
from tercet_engine.models.layers.rope import QueryScale, Rope
from tercet_kernels.interface import Routing

_MIXTRAL_NAMES = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_INTERNLM_NAMES = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention",
    "qkv_proj": "wqkv",
    "o_proj": "wo",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


def llama(config: Any) -> Architecture:
    mlp = MLP(config.intermediate_size, biased=config.mlp_bias)
    layer = Layer(attention(config, **biases(config)), mlp)
    return architecture(config, [layer] * config.num_hidden_layers)


def smollm3(config: Any) -> Architecture:
    """Some layers have no RoPE. Despite its name, `no_rope_layers` has 1 for those that do."""
    mlp, layers = MLP(config.intermediate_size, biased=config.mlp_bias), []
    for index, mixer in enumerate(attention_layers(config, **biases(config))):
        rope = mixer.rope if config.no_rope_layers[index] else Rope(mixer.rope.head_dim, ())
        layers.append(Layer(replace(mixer, rope=rope), mlp))
    return architecture(config, layers)


def granite(config: Any) -> Architecture:
    mixer = attention(config, scale=config.attention_multiplier, **biases(config))
    mlp = MLP(config.intermediate_size, biased=config.mlp_bias)
    layer = Layer(mixer, mlp, residual_scale=config.residual_multiplier)
    return architecture(
        config,
        [layer] * config.num_hidden_layers,
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def phi3(config: Any) -> Architecture:
    mixers = attention_layers(config, stored_as="fused")
    mlp = MLP(config.intermediate_size, fused=True)
    return architecture(config, (Layer(mixer, mlp) for mixer in mixers))


def mistral(config: Any, query_scale: QueryScale | None = None) -> Architecture:
    mixers = attention_layers(config, query_scale=query_scale)
    return architecture(config, (Layer(mixer, MLP(config.intermediate_size)) for mixer in mixers))


def ministral3(config: Any) -> Architecture:
    rope = config.rope_parameters
    beta = rope.get("llama_4_scaling_beta")
    return mistral(config, beta and QueryScale(beta, rope["original_max_position_embeddings"]))


def mixtral(config: Any) -> Architecture:
    top_k = config.num_experts_per_tok
    moe = MoE(
        experts=experts(config.num_local_experts, top_k, config.intermediate_size),
        routing=Routing(top_k, normalize=True),
    )
    layers = (Layer(mixer, moe) for mixer in attention_layers(config))
    return architecture(config, layers, names=_MIXTRAL_NAMES)


def internlm2(config: Any) -> Architecture:
    """A Llama with other names. transformers has no class for it, so Llama's reads it."""
    bias = getattr(config, "bias", True)
    mixer = attention(config, stored_as="by KV head", qkv_bias=bias, output_bias=bias)
    layer = Layer(mixer, MLP(config.intermediate_size))
    return architecture(config, [layer] * config.num_hidden_layers, names=_INTERNLM_NAMES)
