"""Each family's image processor and vision tower.

They are transformers' own, run eagerly, but for the modules that `recorded.py` replaces on `cpu`.
"""

from collections.abc import Mapping

from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.types.errors import LoadError, as_load_error
from tercet_engine.vision.towers.base import VisionTower, processor_config
from tercet_engine.vision.towers.gemma3 import Gemma3
from tercet_engine.vision.towers.gemma4 import Gemma4
from tercet_engine.vision.towers.idefics3 import Idefics3
from tercet_engine.vision.towers.internvl import InternVL, InternVLChat
from tercet_engine.vision.towers.qwen3_vl import Qwen3VL

__all__ = ["VisionTower", "find_tower"]

_TOWERS: Mapping[str, type[VisionTower]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "internvl": InternVL,
    "internvl_chat": InternVLChat,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VL,
    "qwen3_5": Qwen3VL,
    "qwen3_5_moe": Qwen3VL,
    "qwen4": Qwen3VL,
    "qwen4_moe": Qwen3VL,
}


def find_tower(checkpoint: AnyCheckpoint) -> VisionTower | None:
    """None if the model has no tower, or one that cannot be used and is `optional`."""
    family = _TOWERS.get(str(checkpoint.config.get("model_type")))
    if family is None:
        return None
    try:
        if family.optional:
            _check_files(checkpoint)
        with as_load_error("cannot set up the vision tower"):
            return family(checkpoint)
    except LoadError as error:
        family.leave_out(error)
        return None


def _check_files(checkpoint: AnyCheckpoint) -> None:
    if not checkpoint.config.get("vision_config"):
        raise LoadError("config.json has no vision_config")
    processor_config(checkpoint)
    if not checkpoint.has_tokenizer:
        raise LoadError("it has no tokenizer")
