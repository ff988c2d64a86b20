"""Refuses a checkpoint with a tensor that nothing has read, unless it is known to be harmless."""

import re

from tercet_engine.models.weights.safetensors import Weights
from tercet_engine.types.errors import LoadError

_HARMLESS = re.compile(
    r"""
      ^(model\.)?mtp[._]                            # multi-token prediction
    | ^(model\.)?(                                  # what only images and sound pass through
        visual | vision_(tower|model|embedder) | audio_tower | embed_(vision|audio)
        | multi_modal_projector | connector | mlp1 | image_newline
      )\b
    | \.rotary_emb\.(inv_freq|cos_cached|sin_cached)$  # RoPE follows from the config
    | \.(k|v|kv)_scale$                             # for a KV cache in FP8, which ours is not
    """,
    re.VERBOSE,
)


def check_all_read(weights: Weights) -> None:
    for name in weights.unread():
        # GPTQ's tools give every module a bias, of zeros if it had none.
        if _HARMLESS.search(name) or (name.endswith(".bias") and not weights.get(name).any()):
            continue
        raise LoadError(
            f"the weights have the tensor {weights.stored_name(name)}, which this model, as "
            "config.json describes it, does not use; without it the replies could be wrong"
        )
