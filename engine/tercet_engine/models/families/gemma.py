"""Gemma 3 and 4: mostly sliding windows, a RoPE for each kind of layer, and norms on both sides."""

from dataclasses import replace
from typing import Any

from tercet_engine.checkpoints.configs import windows_of
from tercet_engine.models.architecture import Architecture
from tercet_engine.models.families.common import architecture, attention, biases, disputed, experts
from tercet_engine.models.layers.attention import Attention
from tercet_engine.models.layers.mlp import MLP
from tercet_engine.models.layers.moe import DenseAndExperts
from tercet_engine.models.layers.per_layer_inputs import Gemma4Layer, PerLayerEmbeddings
from tercet_engine.models.layers.residual import Layer, Norms
from tercet_engine.types.errors import LoadError

NORMS = Norms(
    after_mixer="post_attention_layernorm",
    before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
)


def gemma3(config: Any) -> Architecture:
    if config.attn_logit_softcapping:
        raise disputed("attn_logit_softcapping", config)
    scale, mlp = config.query_pre_attn_scalar**-0.5, MLP(config.intermediate_size, "gelu")
    mixers = (
        _attention(config, kind, window=window, scale=scale, bidirectional_images=True)
        for kind, window in zip(config.layer_types, windows_of(config), strict=True)
    )
    return _gemma(config, [Layer(mixer, mlp, NORMS) for mixer in mixers], norm_offset=1)


def gemma4(config: Any) -> Architecture:
    """The 12B's config class, `gemma4_unified`, has neither experts nor per-layer embeddings."""
    embeddings, layers = _per_layer_embeddings(config), []
    first_to_share = config.num_hidden_layers - config.num_kv_shared_layers
    if set(config.layer_types[:first_to_share]) != set(config.layer_types):
        raise LoadError("num_kv_shared_layers leaves a kind of layer with no keys to share")
    for index, window in enumerate(windows_of(config)):
        kind, shares_kv = config.layer_types[index], index >= first_to_share
        sliding = kind == "sliding_attention"
        mixer = _attention(
            config.per_layer_config[index],
            kind,
            window=window,
            scale=1.0,
            stored_as="keys as values" if config.attention_k_eq_v and not sliding else "separate",
            value_norm=True,
            shares_kv=shares_kv,
            bidirectional_images=sliding and config.use_bidirectional_attention == "vision",
        )
        widening = 2 if shares_kv and config.use_double_wide_mlp else 1
        mlp = MLP(config.intermediate_size * widening, "gelu")
        layer = Layer(mixer, mlp, NORMS)
        if getattr(config, "enable_moe_block", False):
            top_k = config.top_k_experts
            routed = experts(config.num_experts, top_k, config.moe_intermediate_size)
            both = DenseAndExperts(mlp, replace(routed, activation="gelu"), top_k)
            layer = Layer(mixer, both, NORMS._replace(before_mlp=None))
        layers.append(Gemma4Layer(layer, index, embeddings))
    return _gemma(config, layers)


def _per_layer_embeddings(config: Any) -> PerLayerEmbeddings | None:
    if not getattr(config, "hidden_size_per_layer_input", 0):
        return None
    if config.vocab_size_per_layer_input < config.vocab_size:
        raise LoadError("vocab_size_per_layer_input does not cover the vocabulary")
    return PerLayerEmbeddings(
        layers=config.num_hidden_layers,
        width=config.hidden_size_per_layer_input,
        stored_rows=config.vocab_size_per_layer_input,
        image_token=config.pad_token_id or 0,
    )


def _attention(config: Any, layer_type: str, **others: Any) -> Attention:
    return attention(config, layer_type, qk_norm=True, **biases(config), **others)


def _gemma(config: Any, layers: list[Any], **others: Any) -> Architecture:
    # transformers skips the cap under Gemma 3's vision tower, but no published checkpoint sets one.
    scale, cap = config.hidden_size**0.5, config.final_logit_softcapping
    return architecture(config, layers, embedding_scale=scale, logit_softcap=cap, **others)
