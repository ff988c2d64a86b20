"""Finds a `config.json`'s family, whether it is a text model or is wrapped with a tower."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tercet_engine.checkpoints.configs import check_settings, read_config
from tercet_engine.checkpoints.weights.quantization import read_quantization_config
from tercet_engine.models.architecture import Architecture
from tercet_engine.models.families import (
    deepseek,
    gemma,
    glm,
    gpt_oss,
    internlm,
    lfm2,
    llama,
    minicpm,
    mistral,
    muse,
    nemotron,
    qwen3,
    qwen3_5,
    qwen4,
)
from tercet_engine.types.errors import LoadError

Family = Callable[[Any], Architecture]

# A family that is listed under a wrapper's type gets the wrapper's config.
FAMILIES: dict[str, Family] = {
    "llama": llama.llama,
    "phi3": llama.phi3,
    "mistral": mistral.mistral,
    "qwen2": qwen3.qwen2,
    "qwen2_vl_text": qwen3.qwen2,
    "qwen2_5_vl_text": qwen3.qwen2,
    "qwen3": qwen3.qwen3,
    "qwen3_moe": qwen3.qwen3,
    "glm": glm.glm,
    "glm4": glm.glm,
    "internlm2": internlm.internlm2,
    "smollm3": llama.smollm3,
    "granite": llama.granite,
    "ministral3": mistral.ministral3,
    "mistral4": mistral.mistral4,
    "mixtral": mistral.mixtral,
    "qwen3_vl": qwen3.qwen3_vl,
    "qwen3_vl_moe": qwen3.qwen3_vl,
    "qwen3_next": qwen3_5.qwen3_5,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_5_moe_text": qwen3_5.qwen3_5,
    "qwen4_text": qwen4.qwen4,
    "qwen4_moe_text": qwen4.qwen4,
    "qwen4_moe": qwen4.qwen4,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma.gemma4,
    "gemma4_unified_text": gemma.gemma4,
    "gpt_oss": gpt_oss.gpt_oss,
    "lfm2": lfm2.lfm2,
    "lfm2_moe": lfm2.lfm2_moe,
    "lfm3": lfm2.lfm3,
    "minicpm5_moe": minicpm.minicpm5_moe,
    "muse_glimmer_text": muse.muse_glimmer,
    "nemotron_h": nemotron.nemotron_h,
    "glm4_moe": glm.glm4_moe,
    "glm4_moe_lite": glm.glm4_moe_lite,
    "deepseek_v3": deepseek.deepseek_v3,
}


def find_architecture(settings: Mapping[str, Any]) -> Architecture | None:
    """None if our decoder lacks the family, or its activation function."""
    inner = settings.get("llm_config") or settings  # InternVL's own format has no config class
    kind = inner.get("model_type")
    config = read_config(inner, "llama" if kind == "internlm2" else None)
    text = config.get_text_config()
    if kind not in FAMILIES:
        config, kind = text, text.model_type
    if kind not in FAMILIES or not has_its_familys_activation(text):
        return None
    check_settings(text)
    if text.num_hidden_layers < 1:
        raise LoadError("config.json needs at least one layer")
    arch = FAMILIES[kind](config)
    # A wrapper's config and its text model's often disagree on this. A stored head decides.
    tied = arch.tied_embeddings or bool(settings.get("tie_word_embeddings"))
    quantization = settings.get("quantization_config") or inner.get("quantization_config")
    quantization = quantization or getattr(text, "quantization_config", None)
    return replace(
        arch,
        tied_embeddings=tied,
        mtp_layers=max(arch.mtp_layers, settings.get("extra_blocks", 0)),
        quantization=read_quantization_config(quantization),
    )


def read_architecture(settings: Mapping[str, Any]) -> Architecture:
    if (arch := find_architecture(settings)) is None:
        raise LoadError(f"our own decoder cannot compute this {settings.get('model_type')!r} model")
    return arch


def has_its_familys_activation(config: Any) -> bool:
    if config.model_type.startswith("gemma"):
        return bool(config.hidden_activation == "gelu_pytorch_tanh")
    key = "hidden_activation" if config.model_type.startswith("muse") else "hidden_act"
    return bool(getattr(config, key, "silu") in ("silu", "swish"))
