"""The families that our own decoder computes. Each lists only how it differs from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import ROPE_INIT_FUNCTIONS

from tercet_engine.models.architecture import Architecture, Experts, WeightLayout
from tercet_engine.models.configs import check_settings, read_config, usable_positions, windows_of
from tercet_engine.models.weights.awq_gptq import read_quantization_config
from tercet_engine.types.errors import LoadError, one_line


@dataclass(frozen=True, kw_only=True)
class Family:
    """Each bias is True, False, or the name of the config setting that decides."""

    read_as: str | None = None
    """The model type whose config class reads it, if transformers has none of its own."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    layout: WeightLayout = field(default_factory=WeightLayout)
    qkv_bias: bool | str = False
    output_bias: bool | str = False
    mlp_bias: bool | str = False
    windows: bool = False
    head_norms: bool = False
    output_norms: bool = False
    experts: Callable[[Any], Experts | None] = lambda config: None


def _qwen_experts(config: Any) -> Experts | None:
    layers = frozenset(
        index
        for index in range(config.num_hidden_layers)
        if index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0
    )
    sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
    return Experts(*sizes, config.norm_topk_prob, layers) if config.num_experts else None


_ATTENTION_BIAS: dict[str, Any] = {"qkv_bias": "attention_bias", "output_bias": "attention_bias"}
_GLM = WeightLayout(gate_up="fused", interleaved_rope=True)
_INTERNLM2 = WeightLayout(
    qkv="by KV head",
    renamed={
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
    },
)

FAMILIES = {
    "llama": Family(**_ATTENTION_BIAS, mlp_bias="mlp_bias"),
    "mistral": Family(windows=True),
    "qwen2": Family(qkv_bias=True, windows=True),
    "qwen3": Family(**_ATTENTION_BIAS, windows=True, head_norms=True),
    "qwen3_moe": Family(**_ATTENTION_BIAS, windows=True, head_norms=True, experts=_qwen_experts),
    "glm": Family(layout=_GLM, qkv_bias="attention_bias"),
    "glm4": Family(layout=_GLM, qkv_bias="attention_bias", output_norms=True),
    "phi3": Family(layout=WeightLayout(qkv="fused", gate_up="fused"), windows=True),
    "internlm2": Family(
        read_as="llama",
        defaults={"bias": True},
        layout=_INTERNLM2,
        qkv_bias="bias",
        output_bias="bias",
    ),
}


def has_family(settings: Mapping[str, Any]) -> bool:
    is_silu = settings.get("hidden_act", "silu") == "silu"
    return bool(is_silu) and str(settings.get("model_type")) in FAMILIES


def read_architecture(settings: Mapping[str, Any]) -> Architecture:
    """Translate a `config.json`, or say what in it we cannot compute."""
    if not has_family(settings):
        raise LoadError(f"our own decoder cannot compute this {settings.get('model_type')!r} model")
    family = FAMILIES[settings["model_type"]]
    config = read_config({**family.defaults, **settings}, family.read_as)
    check_settings(config)
    heads, layers = config.num_attention_heads, config.num_hidden_layers
    if min(heads, layers, config.num_key_value_heads) < 1:
        raise LoadError("config.json needs at least one layer, one head and one key head")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if head_dim % 2 or heads % config.num_key_value_heads:
        raise LoadError("config.json needs an even head_dim, and key heads that divide the heads")
    frequencies, magnitude = _rope(config, head_dim)

    def has(bias: bool | str) -> bool:
        return bool(getattr(config, bias)) if isinstance(bias, str) else bias

    return Architecture(
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        layers=layers,
        heads=heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        max_positions=usable_positions(config),
        windows=windows_of(config) if family.windows else (None,) * layers,
        norm_eps=config.rms_norm_eps,
        head_norms=family.head_norms,
        output_norms=family.output_norms,
        qkv_bias=has(family.qkv_bias),
        output_bias=has(family.output_bias),
        mlp_bias=has(family.mlp_bias),
        tied_embeddings=config.tie_word_embeddings,
        rope_frequencies=frequencies,
        rope_magnitude=magnitude,
        experts=family.experts(config),
        layout=family.layout,
        quantization=read_quantization_config(settings.get("quantization_config")),
    )


def _rope(config: Any, head_dim: int) -> tuple[torch.Tensor, float]:
    """For dynamic scaling and LongRoPE, these are the values for short sequences."""
    parameters = config.rope_parameters
    if (kind := parameters["rope_type"]) == "default":
        rotated = int(head_dim * parameters.get("partial_rotary_factor", 1.0))
        exponents = torch.arange(0, rotated, 2).float() / rotated
        return 1.0 / parameters["rope_theta"] ** exponents, 1.0
    if kind not in ROPE_INIT_FUNCTIONS:
        raise LoadError(f"RoPE scaling of type {kind!r} is not supported")
    try:
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config)
    except (KeyError, TypeError, ValueError) as error:
        raise LoadError(f"config.json has invalid RoPE settings: {one_line(error)}") from error
    return frequencies, magnitude
