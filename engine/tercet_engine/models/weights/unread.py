"""Refuses a checkpoint with a tensor that nothing has read, unless it is known to be harmless."""

import re
from collections.abc import Sequence

from tercet_engine.models.weights.safetensors import Weights
from tercet_engine.types.errors import LoadError

# Stored tensors that change nothing by going unread, as patterns for whole parts of their names.
_HARMLESS = (
    # Buffers that are computed from the config.
    r"(original_)?inv_freq|(cos|sin)_cached|position_ids|token_type_ids|_float_tensor",
    r"(attn|attention)\.(bias|masked_bias|causal_mask)",
    r"_extra_state",  # Transformer Engine's, for training
    r"(k|v|kv)_scale",  # for a KV cache in FP8
    r"mtp\w*",  # multi-token prediction, which only drafts
    # Towers beside a text model.
    r"(vision|audio)_(tower|model|encoder)|visual|embed_(vision|audio)",
    r"(multi_modal|mm)_projector|connector|mlp1|image_newline",
)


def is_harmless(name: str, others: Sequence[str] = ()) -> bool:
    return bool(re.search(rf"(^|\.)({'|'.join([*_HARMLESS, *others])})(\.|$)", name))


def check_all_read(weights: Weights) -> None:
    for name in weights.unread():
        # GPTQ's tools give every module a bias, of zeros if it had none.
        if is_harmless(name) or (name.endswith(".bias") and not weights.get(name).any()):
            continue
        raise LoadError(
            f"the weights have the tensor {weights.stored_name(name)}, which this model, as "
            "config.json describes it, does not use; without it the replies could be wrong"
        )
