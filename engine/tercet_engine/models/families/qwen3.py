"""Every Qwen from Qwen2 on. Each generation adds to the one before."""

from dataclasses import replace
from typing import Any

from tercet_engine.models.architecture import Architecture, DecoderLayer, FeedForward
from tercet_engine.models.families.common import (
    architecture,
    attention,
    attention_layers,
    biases,
    by_layer_type,
    experts,
    with_mrope,
)
from tercet_engine.models.layers.attention import Attention
from tercet_engine.models.layers.delta_net import GatedDeltaNet
from tercet_engine.models.layers.hyper_connections import HyperConnection, HyperLayer
from tercet_engine.models.layers.indexer import Indexer
from tercet_engine.models.layers.mlp import MLP
from tercet_engine.models.layers.moe import MoE
from tercet_engine.models.layers.ngram_embedding import NgramEmbedding
from tercet_engine.models.layers.per_layer_inputs import DeepStackLayer
from tercet_engine.models.layers.residual import Layer
from tercet_engine.types.errors import LoadError
from tercet_kernels.interface import Routing


def qwen2(config: Any) -> Architecture:
    mixers = attention_layers(config, qkv_bias=True)
    return architecture(config, (Layer(mixer, MLP(config.intermediate_size)) for mixer in mixers))


def qwen3(config: Any) -> Architecture:
    mixers = attention_layers(config, qk_norm=True, **biases(config))
    return architecture(config, map(Layer, mixers, _feed_forwards(config)))


def qwen3_vl(wrapper: Any) -> Architecture:
    config, levels = wrapper.text_config, len(wrapper.vision_config.deepstack_visual_indexes)
    mixer = with_mrope(config, attention(config, qk_norm=True, **biases(config)), [24, 20, 20])
    layers: list[DecoderLayer] = [Layer(mixer, mlp) for mlp in _feed_forwards(config)]
    layers[:levels] = [DeepStackLayer(layer, level) for level, layer in enumerate(layers[:levels])]
    return architecture(config, layers)


def _feed_forwards(config: Any) -> list[FeedForward]:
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


def qwen3_5(config: Any) -> Architecture:
    """Qwen3-Next, Qwen3.5 and Qwen3.6: mostly Gated DeltaNet, with gated attention between."""
    linear = _delta_net(config, by_key_head=config.model_type == "qwen3_next")
    mixers = by_layer_type(config, linear_attention=linear, full_attention=_gated_attention(config))
    return architecture(config, map(Layer, mixers, _feed_forwards(config)), norm_offset=1)


def _gated_attention(config: Any) -> Attention:
    mixer = attention(config, qk_norm=True, output_gate=True, **biases(config))
    return with_mrope(config, mixer, [11, 11, 10])


def _delta_net(config: Any, **others: Any) -> GatedDeltaNet:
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


def qwen4(wrapper: Any) -> Architecture:
    """Qwen3.5 with sparse attention, several residual streams, and n-gram embeddings."""
    config = wrapper.get_text_config()
    dense = _gated_attention(config)
    indexer = Indexer(
        heads=config.indexer_n_heads,
        rope=replace(dense.rope, head_dim=config.indexer_head_dim),
        group_size=config.indexer_compress_ratio,
        budget=config.indexer_budget,
    )
    mixers = by_layer_type(
        config,
        linear_attention=_delta_net(config, gate=config.output_gate_type or "silu"),
        indexed_attention=replace(dense, indexer=indexer),
    )
    connection = HyperConnection(config.hc_count, config.hc_lowrank)
    with_ngrams = getattr(config, "ple_layer_ids", None) or ()  # counted from 1
    layers = (
        HyperLayer(
            mixer=mixer,
            mlp=mlp,
            connection=connection,
            is_first=number == 1,
            ngrams=_ngrams(wrapper, config) if number in with_ngrams else None,
        )
        for number, (mixer, mlp) in enumerate(zip(mixers, _feed_forwards(config), strict=True), 1)
    )
    return architecture(config, layers, final_norm=connection, norm_offset=1)


def _ngrams(wrapper: Any, config: Any) -> NgramEmbedding:
    end = config.eos_token_id
    return NgramEmbedding(
        longest=config.ngram_size,
        heads_per_length=config.heads_per_ngram,
        width=config.ple_embed_dim,
        table_parts=config.split_ngram_parts,
        conv_taps=config.ple_conv_kernel_size,
        streams=config.hc_count,
        end_token=end[0] if isinstance(end, list) else end,
        image_token=getattr(wrapper, "image_token_id", 0),
    )
