"""Reads a `config.json` with transformers' classes, which know each family's defaults."""

import copy
import logging
from collections.abc import Mapping
from typing import Any

from transformers import CONFIG_MAPPING

from tercet_engine.types.errors import LoadError

logger = logging.getLogger(__name__)

_RETIRED_TYPES = {
    "qwen": "Qwen 1's format is retired: use a Qwen2, Qwen2.5 or Qwen3 checkpoint",
    "chatglm": "ChatGLM's format is retired: use GLM-4 in transformers' format, such as "
    "glm-4-9b-chat-hf or GLM-4-9B-0414",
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
        return CONFIG_MAPPING[kind].from_dict({**copy.deepcopy(dict(settings)), "model_type": kind})
    except Exception as error:
        raise LoadError(f"config.json is not valid: {' '.join(str(error).split())}") from error


def usable_positions(config: Any) -> int:
    """The longest context over which the RoPE frequencies stay fixed, so cached keys stay valid.

    LongRoPE changes them past its original length, and dynamic scaling past the configured length.
    """
    positions: int = config.max_position_embeddings
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn":  # Qwen adds YaRN without raising max_position_embeddings
        original = rope.get("original_max_position_embeddings") or 0
        return max(positions, int(original * (rope.get("factor") or 1)))
    if rope.get("rope_type") != "longrope":
        return positions
    positions = int(rope.get("original_max_position_embeddings", positions))
    logger.info("the context is %d tokens at most, as LongRoPE changes past that", positions)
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
