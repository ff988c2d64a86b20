"""Refuses a checkpoint with a tensor that nothing has read, unless it is known to be harmless."""

import re
from collections.abc import Sequence

from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.types.errors import LoadError

# Stored tensors that change nothing by going unread, as patterns for whole parts of their names.
_UNUSED = (
    # Buffers that are computed from the config.
    r"(original_)?inv_freq|(cos|sin)_cached|position_ids|token_type_ids|_float_tensor",
    r"(attn|attention)\.(bias|masked_bias|causal_mask)",
    r"_extra_state|^v_head",  # for training: Transformer Engine's state, and TRL's value head
    r"(k|v|kv)_scale",  # for a KV cache in FP8
    r"mtp\w*",  # multi-token prediction, which only drafts
)
_FOR_QUANTIZED_ATTENTION = (r"(q|prob)_scale|[qkv]_zero_point|[qkv]_proj\.output_scale",)
_PRETRAINING_HEADS = (
    r"pooler|lm_head|embed_out|cls|\w*predictions",
    r"vocab_(transform|layer_norm|projector)",  # DistilBERT's
    r"^decoder\.(weight|bias)",  # ModernBERT's
)
_HEADS = (*_PRETRAINING_HEADS, r"\w*classifier|score|qa_outputs|^head")
# The towers and projectors beside a language model.
_TOWER = re.compile(
    r"(model\.)?(\w*(vision|visual|image|video|audio|projector)\w*"
    r"|connector|aligner|mlp1|vqmodel|generation_\w+)(\.|$)"
)


def spare_heads(*, headless: bool, classifies: bool) -> Sequence[str]:
    """An embedder stops before any head. A classifier may be saved with those of pretraining."""
    return _HEADS if headless else _PRETRAINING_HEADS if classifies else ()


def is_harmless(name: str, others: Sequence[str] = ()) -> bool:
    """For a text model."""
    return bool(_TOWER.match(name)) or is_unused(name, others)


def is_unused(name: str, others: Sequence[str] = ()) -> bool:
    return bool(re.search(rf"(^|\.)({'|'.join([*_UNUSED, *others])})(\.|$)", name))


def check_all_read(weights: Weights, *, is_quantized: bool) -> None:
    others = _FOR_QUANTIZED_ATTENTION if is_quantized else ()
    for name in weights.unread():
        # GPTQ's tools give every module a bias, of zeros if it had none.
        if not (
            is_harmless(name, others) or (name.endswith(".bias") and not weights.get(name).any())
        ):
            raise unread_error(weights, name)


def unread_error(weights: Weights, name: str) -> LoadError:
    return LoadError(
        f"the weights have the tensor {weights.label(name)}, which this model, as "
        f"{weights.config_name} describes it, does not use; without it the replies could be wrong"
    )
