"""InternLM2: a Llama with other names. transformers has no class for it, so Llama's reads it."""

from typing import Any

from tercet_engine.models.architecture import Architecture
from tercet_engine.models.families.common import architecture, attention
from tercet_engine.models.layers.mlp import MLP
from tercet_engine.models.layers.residual import Layer

_NAMES = {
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


def internlm2(config: Any) -> Architecture:
    bias = getattr(config, "bias", True)
    mixer = attention(config, stored_as="by KV head", qkv_bias=bias, output_bias=bias)
    layer = Layer(mixer, MLP(config.intermediate_size))
    return architecture(config, [layer] * config.num_hidden_layers, names=_NAMES)
