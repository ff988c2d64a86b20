"""Reads a `config.json` with transformers' classes, which know each family's defaults."""

import copy
import logging
import math
import re
from collections.abc import Mapping
from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, MODEL_MAPPING

from tercet_engine.checkpoints.checkpoint import generates
from tercet_engine.types.errors import LoadError

logger = logging.getLogger(__name__)

_RETIRED_TYPES = {
    "qwen": "Qwen 1's format is retired: use a Qwen2, Qwen2.5 or Qwen3 checkpoint",
    "chatglm": "ChatGLM's format is retired: use GLM-4 in transformers' format, such as "
    "glm-4-9b-chat-hf or GLM-4-9B-0414",
}

# The RoPE parameters that each `rope_type` reads, beside those that any may have.
_ROPE_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "dynamic": {"factor"},
    "proportional": {"factor"},
    "llama3": {"factor"},
    "yarn": {"factor", "attention_factor", "mscale", "mscale_all_dim", "truncate"},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor"},
}
_ANY_ROPE_KEYS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor"),
    *("mrope_section", "mrope_interleaved"),  # for text, M-RoPE is plain RoPE
    *("original_max_position_embeddings", "max_position_embeddings", "finetuned"),
    # Often left behind when the type is edited. No implementation reads them for another type.
    *("low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow"),
}
_ROPE_MULTIPLIERS = {"factor", "attention_factor", "attn_factor", "extrapolation_factor", "mscale"}
_OWN_ROPE_KEYS = {
    "mistral4": {"llama_4_scaling_beta"},
    "phimoe": {"short_mscale", "long_mscale"},
    "hunyuan_v1_dense": {"alpha", "mscale_all_dim"},
    "hunyuan_v1_moe": {"alpha", "mscale_all_dim"},
}

_ONE_WINDOW = "mixtral|ministral3|phi3|qwen3_moe"  # in transformers, these ignore `layer_types`

# The only values that we compute, whatever the model.
_CAUSAL: Mapping[str, list[Any]] = {
    "is_causal": [True],
    "use_bidirectional_attention": [False, "vision"],
}
# Keys that other servers or a checkpoint's own code follow, by a pattern for the model type. Where
# transformers' config class does not declare one, its model computes only these values.
_IGNORED_SETTINGS: Mapping[str, Mapping[str, list[Any]]] = {
    ".*": {
        "attention_chunk_size": [],
        "sparse_attention_config": [{}],
        "sparse_config": [{}],
        "llama_4_scaling": [{}],
        "alibi": [False],
        "clip_qkv": [],
        "attn_logit_softcapping": [0],
        "final_logit_softcapping": [0],
        "attention_multiplier": [],
        "embedding_multiplier": [1],
        "residual_multiplier": [1],
        "logits_scaling": [1],
        "logit_scale": [1],
    },
    "bert|roberta|xlm-roberta|camembert": {"position_embedding_type": ["absolute"]},
    "llama": {"layer_types": ["full_attention"]},
    "llama|mistral|qwen2|qwen3|smollm3": {"rope_interleaved": [False], "no_rope_layers": [1]},
    "deepseek_v2|mistral4|mixtral|qwen.*": {"scoring_func": ["softmax"], "moe_layer_freq": [1]},
    "deepseek_v3|glm4_moe.*|minicpm5_moe|nemotron_h": {
        "scoring_func": ["sigmoid"],
        "topk_method": ["noaux_tc"],
        "moe_layer_freq": [1],
    },
    "qwen3_next|qwen3_5.*|qwen4.*": {
        "attn_output_gate": [True],
        "output_gate_type": ["silu", "swish"],
    },
}


def read_config(settings: Mapping[str, Any], model_type: str | None = None) -> Any:
    kind = model_type or str(settings.get("model_type"))
    if kind in _RETIRED_TYPES:
        raise LoadError(_RETIRED_TYPES[kind])
    if kind not in CONFIG_MAPPING:
        why = "it needs code of its own, which is never run"
        why = why if "auto_map" in settings else "this version of transformers lacks it"
        raise LoadError(f"the model type {kind!r} is not supported: {why}")
    try:
        stated = {**copy.deepcopy(dict(settings)), "model_type": kind}
        for rope in filter(None, map(stated.get, ("rope_scaling", "rope_parameters"))):
            if rope.get("rope_type", rope.get("type")) == "default":
                rope.pop("factor", None)  # left behind when the scaling was turned off
        config = CONFIG_MAPPING[kind].from_dict(stated)
        text = config.get_text_config()
        for rope in _ropes(text):
            if rope.get("rope_type") == "yarn":
                _apply_attn_factor(rope, text.max_position_embeddings)
    except Exception as error:
        raise LoadError(f"config.json is not valid: {' '.join(str(error).split())}") from error
    return config


def check_generator(settings: Mapping[str, Any]) -> None:
    """A classifier or a draft head has a language model's type, and most of its tensors."""
    # `read_config` has better advice for a retired type.
    kind = str(settings.get("model_type"))
    if not (generates(settings) or kind in _RETIRED_TYPES or _is_tied_base_model(settings, kind)):
        raise LoadError(
            f"the architecture {settings['architectures']} is not supported: a model must "
            "generate text, be a ForSequenceClassification reranker, or be a "
            "sentence-transformers model with a modules.json"
        )


def _is_tied_base_model(settings: Mapping[str, Any], kind: str) -> bool:
    """A decoder that was saved without its head, which is the same as its embeddings."""
    if not (settings.get("tie_word_embeddings") and kind in CONFIG_MAPPING):
        return False
    base = getattr(MODEL_MAPPING.get(CONFIG_MAPPING[kind], None), "__name__", None)
    is_decoder = CONFIG_MAPPING[kind] not in MODEL_FOR_MASKED_LM_MAPPING
    return is_decoder and settings["architectures"] == [base]


def check_own_code(config: Any, tokenizer_config: Mapping[str, Any], auto_class: str) -> None:
    """Refuse an encoder that transformers' class may compute wrongly with the same tensors.

    A decoder's own code often makes it bidirectional, and its tokenizer's adds the pooled token.
    """
    if not (auto_map := getattr(config, "auto_map", None)):
        return
    is_decoder = type(config) not in MODEL_FOR_MASKED_LM_MAPPING
    if (is_decoder and {"AutoModel", auto_class} & set(auto_map)) or "auto_map" in tokenizer_config:
        raise LoadError("this model needs code of its own, which is never run")
    logger.warning("the model's own code is not run; transformers' is, for its type")


def check_settings(config: Any, *, is_encoder: bool = False) -> None:
    """Refuse a text config with a key that changes the arithmetic, and that would be ignored."""
    computed = {} if is_encoder else dict(_CAUSAL)
    declared = set(dir(type(config))).union(config.attribute_map)
    for pattern, table in _IGNORED_SETTINGS.items():
        if re.fullmatch(pattern, config.model_type):
            computed |= {key: table[key] for key in table if key not in declared}
    for key, allowed in computed.items():
        value = getattr(config, key, None)
        by_layer = value if isinstance(value, list) else [value]
        if any(item not in [None, *allowed] for item in by_layer):
            raise LoadError(
                f"config.json sets {key} to {value!r}, "
                f"which is not supported for the model type {config.model_type!r}"
            )
    if re.fullmatch(_ONE_WINDOW, config.model_type) and len(set(windows_of(config))) > 1:
        raise LoadError(
            f"config.json has mixed layer_types, which the model type {config.model_type!r} lacks"
        )
    _check_ropes(config)


def _check_ropes(config: Any) -> None:
    known = _ANY_ROPE_KEYS | _OWN_ROPE_KEYS.get(config.model_type, set())
    known |= set(type(config).ignore_keys_at_rope_validation or ())  # its model reads these
    for rope in _ropes(config):
        if (kind := rope.get("rope_type", "default")) not in _ROPE_KEYS:
            continue  # refused where the frequencies are computed
        for key in sorted(rope.keys() - known - _ROPE_KEYS[kind]):
            if rope[key] not in (None, 1 if key in _ROPE_MULTIPLIERS else None):
                raise LoadError(
                    f"config.json sets the RoPE parameter {key} to {rope[key]!r}, "
                    f"which is not supported for the RoPE type {kind!r}"
                )


def longrope_switch(config: Any) -> int:
    """The longest context for LongRoPE's short factors, or 0 if there are none."""
    ropes = (rope for rope in _ropes(config) if rope.get("rope_type") == "longrope")
    lengths = (rope.get("original_max_position_embeddings") for rope in ropes)
    return min((int(each or config.max_position_embeddings) for each in lengths), default=0)


def usable_positions(config: Any, *, chooses_longrope: bool = False) -> int:
    """The longest context over which the RoPE frequencies stay fixed, so cached keys stay valid.

    Dynamic scaling changes them past the configured length. So does LongRoPE past its original
    length, unless the caller chooses one set of its factors for all positions.
    """
    positions: int = config.max_position_embeddings
    for rope in _ropes(config):
        original = rope.get("original_max_position_embeddings")
        if rope.get("rope_type") == "yarn":  # Qwen adds it without raising max_position_embeddings
            positions = max(positions, int((original or 0) * (rope.get("factor") or 1)))
        elif rope.get("rope_type") == "longrope" and not chooses_longrope:
            positions = int(original or positions)
            logger.info(
                "the context is %d tokens at most, as LongRoPE changes past that", positions
            )
    dual_chunk = getattr(config, "dual_chunk_attention_config", None)
    if dual_chunk and (plain := _plain_positions(dual_chunk)) < positions:
        logger.warning(
            "the context is %d tokens at most, as dual_chunk_attention_config is not supported, "
            "and changes attention past that",
            positions := plain,
        )
    return positions


def windows_of(config: Any) -> tuple[int | None, ...]:
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        what = "recurrent layers" if unknown & {"linear_attention", "hybrid", "conv"} else "layers"
        raise LoadError(
            f"the model type {config.model_type!r} is not supported: "
            f"it has {what} of the kind {min(unknown)!r}"
        )
    return tuple(window or None if kind == "sliding_attention" else None for kind in kinds)


def _ropes(config: Any) -> list[dict[str, Any]]:
    """The RoPE parameters: one set, or one for each layer type."""
    stated = getattr(config, "rope_parameters", None) or {}
    nested = [value for value in stated.values() if isinstance(value, dict)]
    if not nested:
        return [stated]
    # Scaling that is stated beside the layer types is applied to none of them.
    beside = {key: value for key, value in stated.items() if not isinstance(value, dict)}
    return [*nested, beside | {"rope_type": "default"}]


def _apply_attn_factor(rope: dict[str, Any], max_positions: int) -> None:
    """Restate vLLM's keys for YaRN's magnitude as `attention_factor`, which transformers reads.

    `attn_factor` multiplies the usual magnitude, which is 1 if `apply_yarn_scaling` is false.
    """
    multiplier, scales = rope.pop("attn_factor", None), rope.pop("apply_yarn_scaling", None)
    if multiplier in (None, 1) and scales is not False:
        return
    factor = rope["factor"] or max_positions / rope["original_max_position_embeddings"]
    growth = 0.0 if scales is False else 0.1 * math.log(max(factor, 1))
    weights = rope.get("mscale") or 0, rope.get("mscale_all_dim") or 0
    above, below = weights if all(weights) else (1, 0)
    magnitude = (
        (1 + above * growth) / (1 + below * growth) * (1 if multiplier is None else multiplier)
    )
    if not math.isclose(rope.get("attention_factor") or magnitude, magnitude, rel_tol=1e-4):
        raise ValueError("YaRN's attention_factor disagrees with attn_factor or apply_yarn_scaling")
    rope["attention_factor"] = magnitude
    logger.info("YaRN's attn_factor is applied as in vLLM: cos and sin are scaled by %g", magnitude)


def _plain_positions(dual_chunk: Any) -> int:
    """The longest context over which dual chunk attention equals plain attention.

    It clamps distances at `chunk_size`, and all those to keys that are two chunks back. Past the
    original length it also scales the scores.
    """
    try:
        size = int(dual_chunk["chunk_size"])
        two_chunks = 2 * (size - int(dual_chunk["local_size"]))
        plain = min(
            size, two_chunks, int(dual_chunk.get("original_max_position_embeddings") or size)
        )
    except (KeyError, TypeError, ValueError, OverflowError):
        plain = 0
    if plain < 1:
        raise LoadError("dual_chunk_attention_config needs a chunk_size, and a smaller local_size")
    return plain
