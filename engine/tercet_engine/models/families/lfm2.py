"""LFM2 and LFM3: mostly short gated convolutions, with attention between."""

from collections.abc import Sequence
from typing import Any

from tercet_engine.models.architecture import Architecture, FeedForward
from tercet_engine.models.families.common import (
    architecture,
    attention,
    biases,
    by_layer_type,
    experts,
)
from tercet_engine.models.layers.convolution import GatedConvolution
from tercet_engine.models.layers.mlp import MLP
from tercet_engine.models.layers.moe import MoE
from tercet_engine.models.layers.residual import Layer, Norms, RMSNorm
from tercet_engine.types.errors import LoadError
from tercet_kernels.interface import Routing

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
    return _lfm2(config, [MLP(size)] * config.num_hidden_layers)


def lfm2_moe(config: Any) -> Architecture:
    top_k, dense = config.num_experts_per_tok, MLP(config.intermediate_size)
    moe = MoE(
        experts=experts(config.num_experts, top_k, config.moe_intermediate_size),
        routing=Routing(top_k, config.norm_topk_prob, "sigmoid"),
        choice_bias="expert_bias" if config.use_expert_bias else "",
        routed_scale=config.routed_scaling_factor,
    )
    layers = range(config.num_hidden_layers)
    return _lfm2(config, [dense if at < config.num_dense_layers else moe for at in layers])


def lfm3(config: Any) -> Architecture:
    """It adds windows, a gate for each head of attention, and norms after each part of a layer."""
    shared = {"qk_norm": True, "gates_per_head": int(config.use_attention_gate), **biases(config)}
    windows = {"full_attention": None, "sliding_attention": config.sliding_window}
    kinds = windows.keys() & set(config.layer_types)
    for kind in kinds:
        _restate_partial_rope(config.rope_parameters[kind])
    attentions = {kind: attention(config, kind, window=windows[kind], **shared) for kind in kinds}
    conv = GatedConvolution(config.conv_L_cache, config.conv_bias)
    # Its attention has a `gate_proj` too, so the MLP's name cannot be changed for the whole model.
    mlp = MLP(config.intermediate_size, module="feed_forward", projections=("w1", "w3", "w2"))
    norms = Norms("operator_norm", None, "ffn_norm")
    if config.use_sandwich_norm:
        norms = norms._replace(after_mixer="post_operator_norm", after_mlp="post_ffn_norm")
    layers = (Layer(mixer, mlp, norms) for mixer in by_layer_type(config, conv=conv, **attentions))
    return architecture(config, layers, final_norm=RMSNorm("embedding_norm"))


def _restate_partial_rope(rope: dict[str, Any]) -> None:
    """LFM3's own code zeroes the lowest frequencies, which transformers calls `proportional`."""
    if rope.get("partial_rotary_factor") in (None, 1):
        return
    if (kind := rope["rope_type"]) not in ("default", "proportional"):
        raise LoadError(f"LFM3's partial_rotary_factor is not supported for the RoPE type {kind!r}")
    rope["rope_type"] = "proportional"


def _lfm2(config: Any, mlps: Sequence[FeedForward]) -> Architecture:
    mixers = by_layer_type(
        config,
        conv=GatedConvolution(config.conv_L_cache, config.conv_bias),
        full_attention=attention(config, qk_norm=True),
    )
    return architecture(config, map(Layer, mixers, mlps), names=_NAMES, norm_eps=config.norm_eps)
