"""Reads the settings that most of transformers' configs spell alike."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

import torch
from transformers import ROPE_INIT_FUNCTIONS

from tercet_engine.checkpoints.configs import longrope_switch, usable_positions, windows_of
from tercet_engine.models.architecture import Architecture, DecoderLayer
from tercet_engine.models.layers.attention import Attention
from tercet_engine.models.layers.moe import Experts
from tercet_engine.models.layers.residual import RMSNorm
from tercet_engine.models.layers.rope import QueryScale, Rope
from tercet_engine.types.errors import LoadError, one_line

ACTIVATIONS: Mapping[str, Literal["silu", "gelu", "gelu_erf"]] = {
    "gelu": "gelu_erf",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "silu": "silu",
    "swish": "silu",
}
"""Our names for transformers' activation functions."""

_PARTIAL_ROPE = "phi3|glm.*|qwen3_next|qwen3_5.*|qwen4.*"


def architecture(config: Any, layers: Iterable[DecoderLayer], **others: Any) -> Architecture:
    eps = getattr(config, "rms_norm_eps", None)
    usual: dict[str, Any] = {"final_norm": RMSNorm(), "norm_eps": eps}
    return Architecture(
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        max_positions=usable_positions(config, chooses_longrope=True),
        short_context=longrope_switch(config),
        layers=tuple(layers),
        tied_embeddings=bool(getattr(config, "tie_word_embeddings", False)),
        **usual | others,
    )


def attention(config: Any, layer_type: str | None = None, **others: Any) -> Attention:
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if min(heads, kv_heads) < 1:
        raise LoadError("config.json needs at least one head and one key head")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if head_dim % 2 or heads % kv_heads:
        raise LoadError("config.json needs an even head_dim, and key heads that divide the heads")
    its_rope = others.get("rope") or rope(config, head_dim, layer_type)
    usual: dict[str, Any] = {"rope": its_rope, "scale": head_dim**-0.5}
    return Attention(heads=heads, kv_heads=kv_heads, **usual | others)


def attention_layers(config: Any, **others: Any) -> list[Attention]:
    """`attention` for each layer, with that layer's sliding window."""
    mixer = attention(config, **others)
    return [replace(mixer, window=window) for window in windows_of(config)]


def biases(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def experts(total: int, top_k: int, intermediate: int, **others: Any) -> Experts:
    if not 0 < top_k <= total:
        raise LoadError(f"config.json chooses {top_k} of {total} experts")
    return Experts(total, intermediate, **others)


def by_layer_type(config: Any, **parts: Any) -> list[Any]:
    """For each layer, the part that is named as its entry in `layer_types`."""
    if unknown := set(config.layer_types) - set(parts):
        raise LoadError(f"{config.model_type} has no layers of the kind {min(unknown)!r}")
    return [parts[kind] for kind in config.layer_types]


def rope(config: Any, head_dim: int, layer_type: str | None = None) -> Rope:
    """For dynamic scaling, these are the values for short sequences."""
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if (kind := parameters["rope_type"]) == "default":
        rotated = int(head_dim * (parameters.get("partial_rotary_factor") or 1.0))
        if rotated != head_dim and not re.fullmatch(_PARTIAL_ROPE, config.model_type):
            raise disputed("partial_rotary_factor", config)
        exponents = torch.arange(0, rotated, 2).float() / rotated
        frequencies, magnitude = 1.0 / parameters["rope_theta"] ** exponents, 1.0
    elif kind not in ROPE_INIT_FUNCTIONS:
        raise LoadError(f"RoPE scaling of type {kind!r} is not supported")
    else:
        try:
            frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
        except (KeyError, TypeError, ValueError) as error:
            raise LoadError(f"config.json has invalid RoPE settings: {one_line(error)}") from error
    if divisors := getattr(config, "rope_divisors", None):  # how GGUF states Llama 3's scaling
        frequencies = frequencies / torch.tensor(divisors)
    found = Rope(head_dim, tuple(frequencies.tolist()), magnitude)
    if kind == "longrope":
        past = longrope_switch(config) + 1
        long, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=past, layer_type=layer_type)
        return replace(found, long_frequencies=tuple(long.tolist()))
    return found


def query_scale(config: Any) -> QueryScale | None:
    parameters = config.rope_parameters
    beta = parameters.get("llama_4_scaling_beta")
    return QueryScale(beta, parameters["original_max_position_embeddings"]) if beta else None


def disputed(key: str, config: Any) -> LoadError:
    """For a setting that transformers ignores, and that other servers apply."""
    return LoadError(
        f"config.json sets {key}, which is not supported for the model type "
        f"{config.model_type!r}; transformers ignores it, so remove it if it was trained there"
    )


def with_mrope(config: Any, mixer: Attention, default_sections: list[int]) -> Attention:
    """The frequencies follow time, height and width in turn, until a section is used up."""
    sections = config.rope_parameters.get("mrope_section", default_sections)
    pairs = range(len(mixer.rope.frequencies))
    axes = tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in pairs)
    return replace(mixer, rope=replace(mixer.rope, axes=axes))
