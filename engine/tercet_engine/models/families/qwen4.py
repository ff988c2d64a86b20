"""Qwen4: Qwen3.5 with sparse attention, several residual streams, and n-gram embeddings."""

from dataclasses import replace
from typing import Any

from tercet_engine.models.architecture import Architecture
from tercet_engine.models.families.common import architecture, by_layer_type
from tercet_engine.models.families.qwen3 import feed_forwards
from tercet_engine.models.families.qwen3_5 import delta_net, gated_attention
from tercet_engine.models.layers.hyper_connections import HyperConnection, HyperLayer
from tercet_engine.models.layers.indexer import Indexer
from tercet_engine.models.layers.ngram_embedding import NgramEmbedding


def qwen4(wrapper: Any) -> Architecture:
    config = wrapper.get_text_config()
    dense = gated_attention(config)
    indexer = Indexer(
        heads=config.indexer_n_heads,
        rope=replace(dense.rope, head_dim=config.indexer_head_dim),
        group_size=config.indexer_compress_ratio,
        budget=config.indexer_budget,
    )
    mixers = by_layer_type(
        config,
        linear_attention=delta_net(config, gate=config.output_gate_type or "silu"),
        indexed_attention=replace(dense, indexer=indexer),
    )
    connection = HyperConnection(config.hc_count, config.hc_lowrank)
    with_ngrams = getattr(config, "ple_layer_ids", None) or ()  # counted from 1
    mlps = feed_forwards(config)
    layers = (
        HyperLayer(
            mixer=mixer,
            mlp=mlp,
            connection=connection,
            is_first=number == 1,
            ngrams=_ngrams(wrapper, config) if number in with_ngrams else None,
        )
        for number, (mixer, mlp) in enumerate(zip(mixers, mlps, strict=True), 1)
    )
    # It goes without its indexer, whose recurrent state a draft could not go back to.
    head = HyperLayer(mixer=dense, mlp=mlps[-1], connection=connection, is_first=False)
    return architecture(config, layers, final_norm=connection, norm_offset=1, mtp_layer=head)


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
