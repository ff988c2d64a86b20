"""Finds the family of an embedder or a reranker, which may be a decoder's."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tercet_engine.checkpoints.configs import check_settings, usable_positions
from tercet_engine.models.builder import Builder
from tercet_engine.models.encoder import EncoderArchitecture, TokenEmbeddings, read_dense
from tercet_engine.models.families import bert, modernbert
from tercet_engine.models.families.registry import FAMILIES, has_its_familys_activation
from tercet_engine.models.heads import Head
from tercet_engine.models.layers.residual import Layer
from tercet_engine.models.layers.span_attention import SpanAttention


def find_encoder(config: Any, *, classifies: bool) -> EncoderArchitecture | None:
    """None if our layers lack the family, or one of its settings."""
    check_settings(config.get_text_config(), is_encoder=True)  # transformers would ignore them too
    family = _FAMILIES.get(config.model_type)
    if not family or getattr(config, "quantization_config", None) or config.num_hidden_layers < 1:
        return None
    arch = family(config)
    if usable_positions(config) < config.max_position_embeddings:
        return None  # LongRoPE's frequencies change on the way
    if classifies and family is _decoder and not _is_causal(config):
        return None  # `skipped_padding` would change what the other tokens see
    return arch


def _decoder(config: Any) -> EncoderArchitecture | None:
    if not has_its_familys_activation(config):
        return None
    causal, body, layers = _is_causal(config), FAMILIES[config.model_type](config), []
    if body.logit_softcap:
        return None
    for layer in body.layers:
        assert isinstance(layer, Layer)
        mixer = SpanAttention(**vars(layer.mixer), causal=causal)
        if mixer.window and not causal:  # it is then the farthest that a token sees
            mixer = replace(mixer, window=mixer.window + 1)
        layers.append(replace(layer, mixer=mixer))
    return EncoderArchitecture(
        body=replace(body, layers=layers),
        input_layer=TokenEmbeddings,
        classifier=_score,
        skipped_padding=config.pad_token_id,
    )


def _is_causal(config: Any) -> bool:
    both_ways = config.model_type == "gemma3_text" and config.use_bidirectional_attention
    return bool(getattr(config, "is_causal", True) and not both_ways)


def _score(root: Builder) -> Head:
    return Head(["lasttoken"], [read_dense(root, "score", 1, biased=False)])


_FAMILIES: dict[str, Callable[[Any], EncoderArchitecture | None]] = {
    "bert": bert.bert,
    **dict.fromkeys(["roberta", "xlm-roberta", "camembert"], bert.roberta),
    "modernbert": modernbert.modernbert,
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "gemma3_text"], _decoder),
}
