"""Restates a GGUF file's metadata as the `config.json` of its family.

Where llama.cpp's converter records nothing, the value here is the one that llama.cpp assumes.
"""

from collections.abc import Callable, Mapping
from itertools import cycle
from typing import Any

from gguf import ExpertGatingFuncType

from tercet_engine.checkpoints.gguf.metadata import Metadata
from tercet_engine.types.errors import LoadError

Config = dict[str, Any]
Family = Callable[[Metadata], Config]

_MAX_POSITIONS = 2**24
_GEMMA3_27B_LAYERS = 62
# These repeat what the tensors' shapes say, or are read elsewhere.
_REDUNDANT = (
    *("vocab_size", "attention.value_length", "attention.value_length_swa"),
    *("rope.dimension_count_swa", "rope.dimension_sections", "n_deepstack_layers"),
    *("rope.scaling.finetuned", "rope.scaling.original_context_length", "tensor_data_layout"),
    *("pooling_type", "attention.causal"),  # which tell an encoder from a decoder
)
# The converter copies these from any config.json, also for a family that has no use for them.
_LEFT_OVER = (
    *("attention.layer_norm_epsilon", "expert_count", "expert_used_count"),
    *("expert_group_count", "expert_group_used_count", "expert_gating_func"),
)


def restate_config(meta: Metadata, families: Mapping[str, Family]) -> Config:
    _check_kind(meta, families)
    config = families[meta.architecture](meta)
    for key in *_REDUNDANT, *_LEFT_OVER:
        meta.get(key, None)
    if unsupported := [key for key in meta.unread() if not _has_no_effect(meta, key, config)]:
        flags = " ".join(f"--remove-metadata {key}" for key in unsupported)
        raise LoadError(
            f"the GGUF metadata has {', '.join(unsupported)}, which is not supported; if the model "
            f"does not need it, copy the file with `gguf-new-metadata {flags}`"
        )
    return config


def _has_no_effect(meta: Metadata, key: str, config: Config) -> bool:
    value = meta.file.metadata[key]
    if key.endswith(".attention.sliding_window") and isinstance(value, int):
        return not 0 < value < config["max_position_embeddings"]
    return not value or (".rope." in key and value == 1)


def _check_kind(meta: Metadata, families: Mapping[str, Family]) -> None:
    if (kind := meta.file.metadata.get("general.type", "model")) != "model":
        raise LoadError(f"this GGUF file is of the type {kind!r}, and holds no language model")
    if meta.architecture not in families:
        raise LoadError(
            f"the GGUF architecture {meta.architecture!r} is not supported; "
            f"these are: {', '.join(sorted(families))}"
        )
    if key := next((key for key in meta.file.metadata if key.startswith("prism.")), None):
        raise LoadError(f"the GGUF metadata has {key}: transformed weights are not supported")


def _decoder(meta: Metadata, model_type: str) -> Config:
    """What every family has."""
    if (embeddings := meta.file.tensors.get("token_embd.weight")) is None:
        raise LoadError("the weights lack the tensor token_embd.weight")
    extra = meta.get("nextn_predict_layers", 0)  # they are counted among the blocks
    layers = meta.get("block_count") - extra
    if layers <= 0 or extra < 0 or layers + extra >= len(meta.file.tensors):
        raise LoadError(f"the GGUF metadata has {layers} layers, which does not fit its tensors")
    hidden, heads = meta.size("embedding_length"), meta.size("attention.head_count")
    head_dim = meta.size("attention.key_length", hidden // max(heads, 1))
    rotated = meta.size("rope.dimension_count", head_dim)
    return {
        "model_type": model_type,
        "vocab_size": embeddings.shape[0],
        "hidden_size": hidden,
        "intermediate_size": _dense_width(meta, hidden),
        "num_hidden_layers": layers,
        "extra_blocks": extra,
        "num_attention_heads": heads,
        "num_key_value_heads": max(meta.sizes("attention.head_count_kv", heads)),
        "head_dim": head_dim,
        "rms_norm_eps": meta.get("attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": min(meta.positive("context_length"), _MAX_POSITIONS),
        "rope_parameters": _rope(meta, rotated / max(head_dim, 1)),
        "rope_divisors": meta.vector("rope_freqs.weight"),
        "attention_bias": meta.has_tensor("attn_q.bias") or meta.has_tensor("attn_qkv.bias"),
        "mlp_bias": meta.has_tensor("ffn_down.bias"),
        "tie_word_embeddings": "output.weight" not in meta.file.tensors,
        "sliding_window": None,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }


def _dense_width(meta: Metadata, default: int) -> int:
    """A model with experts in every layer may state a width that no tensor has, or none."""
    if meta.has_tensor("ffn_down.weight"):
        return meta.sizes("feed_forward_length")[0]
    meta.get("feed_forward_length", None)
    return default


def _rope(meta: Metadata, rotated_share: float) -> Config:
    rope: Config = {"rope_type": "default", "rope_theta": meta.positive("rope.freq_base", 10000.0)}
    if rotated_share != 1:
        rope["partial_rotary_factor"] = rotated_share
    factor = meta.get("rope.scaling.factor", None) or meta.get("rope.scale_linear", None)
    kind = meta.get("rope.scaling.type", "linear" if factor else "none")
    if kind in ("", "none", "longrope"):  # LongRoPE shows in its tensors
        return rope
    rope |= {"rope_type": kind, "factor": factor or 1.0}
    if kind != "yarn":
        return rope
    original = meta.get("rope.scaling.original_context_length", meta.get("context_length"))
    stated = {key: meta.get(f"rope.scaling.yarn_{key}", None) for key in ("beta_fast", "beta_slow")}
    # The converter gives one key to transformers' `attention_factor`, which is YaRN's whole
    # magnitude, and to vLLM's `attn_factor`, which checkpoints use to reduce the usual one.
    if magnitude := meta.get("rope.scaling.yarn_attn_factor", None):
        stated["attn_factor" if magnitude < 1 else "attention_factor"] = magnitude
    stated["truncate"] = meta.get("rope.scaling.yarn_truncate", meta.architecture != "gpt-oss")
    stated["extrapolation_factor"] = meta.get("rope.scaling.yarn_ext_factor", None)
    stated["original_max_position_embeddings"] = original
    return rope | {key: value for key, value in stated.items() if value is not None}


def _every(period: int, layers: int) -> list[bool]:
    """False for the last layer of each period."""
    return [(index + 1) % period != 0 for index in range(layers)]


def _layer_types(meta: Metadata, config: Config, period: int) -> Config:
    window, layers = meta.get("attention.sliding_window", 0), config["num_hidden_layers"]
    pattern = meta.get("attention.sliding_window_pattern", period if window else 1)
    sliding = pattern if isinstance(pattern, list) else _every(pattern, layers)
    kinds = ["sliding_attention" if slides else "full_attention" for slides in sliding]
    return {"sliding_window": window or None, "layer_types": kinds}


def _experts(meta: Metadata, count_key: str = "num_experts") -> Config:
    return {
        count_key: meta.size("expert_count"),
        "num_experts_per_tok": meta.size("expert_used_count"),
        "moe_intermediate_size": meta.size("expert_feed_forward_length", _expert_width(meta)),
    }


def _expert_width(meta: Metadata) -> int:
    tensors = meta.file.tensors.items()
    return next((t.shape[-1] for name, t in tensors if name.endswith("ffn_down_exps.weight")), 0)


def _llama(meta: Metadata) -> Config:
    """Mistral, Mixtral, InternLM2 and some Qwens are stored as Llamas."""
    if not meta.get("expert_count", 0):
        is_qwen = meta.has_tensor("attn_q.bias") and not meta.has_tensor("attn_output.bias")
        return _decoder(meta, "qwen2" if is_qwen else "llama")
    experts = _experts(meta, "num_local_experts") | {"intermediate_size": _expert_width(meta)}
    return _decoder(meta, "mixtral") | experts


def _smollm3(meta: Metadata) -> Config:
    config = _decoder(meta, "smollm3")
    with_rope = meta.get("attention.rope_pattern", _every(4, config["num_hidden_layers"]))
    return config | {"no_rope_layers": [*map(int, with_rope)]}


def _granite(meta: Metadata) -> Config:
    config = _decoder(meta, "granite")
    if not meta.get("rope.scaling.finetuned", True):  # its switch for RoPE
        raise LoadError("a Granite without RoPE is not supported")
    return config | {
        "attention_multiplier": meta.get("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": meta.get("embedding_scale", 1.0),
        "residual_multiplier": meta.get("residual_scale", 1.0),
        "logits_scaling": meta.get("logit_scale", 1.0),
    }


def _mistral3(meta: Metadata) -> Config:
    config = _decoder(meta, "mistral")
    if (rope := config["rope_parameters"])["rope_type"] != "yarn":
        return config
    rope["llama_4_scaling_beta"] = meta.get("attention.temperature_scale", 0.0)
    rope |= {"mscale": 1.0, "mscale_all_dim": meta.get("rope.scaling.yarn_log_multiplier", 0.0)}
    return config | {"model_type": "ministral3"}


def _phi3(meta: Metadata) -> Config:
    config = _decoder(meta, "phi3")
    original = meta.get("rope.scaling.original_context_length", config["max_position_embeddings"])
    if short := meta.vector("rope_factors_short.weight"):
        config["rope_parameters"] |= {
            "rope_type": "longrope",
            "short_factor": short,
            "long_factor": meta.vector("rope_factors_long.weight"),
            "attention_factor": meta.get("rope.scaling.attn_factor", 1.0),
            "original_max_position_embeddings": original,
        }
    window = meta.get("attention.sliding_window", 0) or None
    return config | {"sliding_window": window, "original_max_position_embeddings": original}


def _qwen3_moe(meta: Metadata) -> Config:
    meta.get("expert_shared_feed_forward_length", None)  # some state it, though there is none
    return _decoder(meta, "qwen3_moe") | _experts(meta) | {"norm_topk_prob": True}


def _delta_net(meta: Metadata, model_type: str) -> Config:
    config, value_heads = _decoder(meta, model_type), meta.size("ssm.time_step_rank")
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    layers, period = config["num_hidden_layers"], meta.get("full_attention_interval", 4)
    recurrent = meta.get("attention.recurrent_layers", _every(period, layers))[:layers]
    if meta.get("expert_count", 0):
        shared = meta.size("expert_shared_feed_forward_length")
        config |= _experts(meta) | {"shared_expert_intermediate_size": shared}
    return config | {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_conv_kernel_dim": meta.size("ssm.conv_kernel"),
        "linear_num_key_heads": meta.size("ssm.group_count"),
        "linear_key_head_dim": meta.size("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": meta.size("ssm.inner_size") // value_heads,
    }


def _gemma(meta: Metadata, model_type: str) -> Config:
    config = _decoder(meta, model_type)
    local = {"rope_type": "default", "rope_theta": meta.positive("rope.freq_base_swa", 10000.0)}
    return config | {
        **_layer_types(meta, config, period=6),
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": local,
        },
        "final_logit_softcapping": meta.get("final_logit_softcapping", None) or None,
    }


def _gemma3(meta: Metadata) -> Config:
    config = _gemma(meta, "gemma3_text")
    is_27b = config["num_hidden_layers"] == _GEMMA3_27B_LAYERS
    scalar = (
        config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    )
    return config | {"query_pre_attn_scalar": scalar}


def _gemma4(meta: Metadata) -> Config:
    config = _gemma(meta, "gemma4_text")
    # The pairs of dimensions that do not turn have a huge divisor.
    divisors, kinds = config.pop("rope_divisors") or [1.0], config["layer_types"]
    share = {
        "rope_type": "proportional",
        "partial_rotary_factor": divisors.count(1) / len(divisors),
    }
    config["rope_parameters"]["full_attention"] |= share
    kv_heads = dict(zip(kinds, cycle(meta.sizes("attention.head_count_kv")), strict=False))
    if meta.get("expert_count", 0):
        config |= _experts(meta) | {"enable_moe_block": True}
        config["top_k_experts"] = config.pop("num_experts_per_tok")
    full = {"head_dim": config["head_dim"], "num_key_value_heads": kv_heads["full_attention"]}
    first_full = kinds.index("full_attention")
    values = {f"blk.{first_full}.attn_{name}.weight" for name in ("v", "qkv")}
    table = meta.file.tensors.get("per_layer_token_embd.weight")
    return config | {
        "head_dim": meta.size("attention.key_length_swa"),
        "num_key_value_heads": kv_heads["sliding_attention"],
        "per_layer_config": {i: full for i, kind in enumerate(kinds) if kind == "full_attention"},
        "attention_k_eq_v": values.isdisjoint(meta.file.tensors),
        "num_kv_shared_layers": meta.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": len(set(meta.sizes("feed_forward_length"))) > 1,
        "hidden_size_per_layer_input": meta.size("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": table.shape[0] if table else config["vocab_size"],
    }


def _gpt_oss(meta: Metadata) -> Config:
    config = _decoder(meta, "gpt_oss") | _experts(meta, "num_local_experts")
    width = config.pop("moe_intermediate_size")
    return config | _layer_types(meta, config, period=2) | {"intermediate_size": width}


def _lfm2(meta: Metadata) -> Config:
    config, kv_heads = _decoder(meta, "lfm2"), meta.sizes("attention.head_count_kv")
    return config | {
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": meta.size("shortconv.l_cache"),
        "conv_bias": meta.has_tensor("shortconv.in_proj.bias"),
    }


def _glm(meta: Metadata, model_type: str) -> Config:
    config = _decoder(meta, model_type)
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    # For a model with a vision tower, the converter reorders q and k, to suit M-RoPE.
    if model_type == "glm4" and any(meta.get("rope.dimension_sections", ())):
        raise LoadError("GLM-4V is not supported as GGUF")
    return config


def _grouped_experts(meta: Metadata) -> Config:
    """DeepSeek-V3's. Files of GLM-4.7-Flash may not state the gating function."""
    is_sigmoid = meta.get("expert_gating_func", 0) in (0, ExpertGatingFuncType.SIGMOID)
    if not (is_sigmoid and meta.has_tensor("exp_probs_b.bias")):
        raise LoadError("only DeepSeek-V3's kind of router is supported for this architecture")
    return _experts(meta, "n_routed_experts") | {
        "n_shared_experts": meta.size("expert_shared_count", 0),
        "n_group": meta.size("expert_group_count", 1) or 1,
        "topk_group": meta.size("expert_group_used_count", 1) or 1,
        "first_k_dense_replace": meta.get("leading_dense_block_count", 0),
        "routed_scaling_factor": meta.get("expert_weights_scale", 1.0),
        "norm_topk_prob": meta.get("expert_weights_norm", False),
    }


def _glm4_moe(meta: Metadata) -> Config:
    qk_norm = {"use_qk_norm": meta.has_tensor("attn_q_norm.weight")}
    return _glm(meta, "glm4_moe") | _grouped_experts(meta) | qk_norm


def _deepseek(meta: Metadata) -> Config:
    config, rotated = _decoder(meta, "deepseek_v3"), meta.size("rope.dimension_count")
    rope = config["rope_parameters"]
    rope.pop("partial_rotary_factor", None)
    if rope["rope_type"] == "yarn":  # the converter stores a tenth of it
        mscale = 10 * meta.get("rope.scaling.yarn_log_multiplier", 0.0)
        rope |= {"mscale": mscale, "mscale_all_dim": mscale}
    # Older files have the heads' own sizes under the plain keys.
    key_dim = meta.size("attention.key_length_mla", config.pop("head_dim"))
    return config | {
        **_grouped_experts(meta),
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": meta.size("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": meta.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key_dim - rotated,
        "v_head_dim": meta.size("attention.value_length_mla", meta.size("attention.value_length")),
        "attention_bias": meta.has_tensor("attn_kv_a_mqa.bias"),
        "rope_interleave": True,
    }


# For text, M-RoPE is plain RoPE, so a vision model's decoder is that of its text family.
DECODERS: dict[str, Family] = {
    "llama": _llama,
    "internlm2": _llama,
    "smollm3": _smollm3,
    "granite": _granite,
    "mistral3": _mistral3,
    "phi3": _phi3,
    "qwen2": lambda meta: _decoder(meta, "qwen2"),
    "qwen2vl": lambda meta: _decoder(meta, "qwen2"),
    "qwen3": lambda meta: _decoder(meta, "qwen3"),
    "qwen3vl": lambda meta: _decoder(meta, "qwen3"),
    "qwen3moe": _qwen3_moe,
    "qwen3vlmoe": _qwen3_moe,
    "qwen3next": lambda meta: _delta_net(meta, "qwen3_next"),
    "qwen35": lambda meta: _delta_net(meta, "qwen3_5_text"),
    "qwen35moe": lambda meta: _delta_net(meta, "qwen3_5_moe_text"),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "lfm2": _lfm2,
    "chatglm": lambda meta: _glm(meta, "glm"),
    "glm4": lambda meta: _glm(meta, "glm4"),
    "glm4moe": _glm4_moe,
    "deepseek2": _deepseek,
}
