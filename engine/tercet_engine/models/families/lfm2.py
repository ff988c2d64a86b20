"""LFM2: mostly short gated convolutions, with attention between."""

from typing import Any

from tercet_engine.models.architecture import Architecture
from tercet_engine.models.families.common import architecture, attention, by_layer_type
from tercet_engine.models.layers.convolution import GatedConvolution
from tercet_engine.models.layers.mlp import MLP
from tercet_engine.models.layers.residual import Layer

_NAMES = {
    "norm": "embedding_norm",
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "o_proj": "out_proj",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


def lfm2(config: Any) -> Architecture:
    size = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        size = 2 * size // 3
        if config.block_ffn_dim_multiplier is not None:
            size = int(config.block_ffn_dim_multiplier * size)
            size += -size % config.block_multiple_of
    mixers = by_layer_type(
        config,
        conv=GatedConvolution(config.conv_L_cache, config.conv_bias),
        full_attention=attention(config, qk_norm=True),
    )
    layers = (Layer(mixer, MLP(size)) for mixer in mixers)
    return architecture(config, layers, names=_NAMES, norm_eps=config.norm_eps)
