"""Idefics3 and SmolVLM: square tiles in rows and columns, then the whole image as one more."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from tercet_engine.checkpoints.configs import read_config
from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.types.images import Tile
from tercet_engine.vision.towers.base import fixed_tiles
from tercet_engine.vision.towers.recorded import Linear, Replacements
from tercet_engine.vision.towers.siglip import SiglipTower


class Idefics3(SiglipTower):
    token = "<image>"
    markers = (token,)

    def __init__(self, checkpoint: AnyCheckpoint) -> None:
        config = read_config(checkpoint.config)
        self._build(config, ["vision_model", "connector"])
        self._side = config.vision_config.image_size // config.vision_config.patch_size
        self._max_patches = self._side**2
        self._rows = self._side**2 // config.scale_factor**2
        name = "SmolVLM" if config.model_type == "smolvlm" else "Idefics3"
        self._load_processor(f"{name}ImageProcessorPil", checkpoint)

    def tile(self, image: Image.Image) -> tuple[Sequence[Tile], str]:
        inputs = self._processor(images=[[image]], return_row_col_info=True, return_tensors="pt")
        around, tile = "<fake_token_around_image>", self.token * self._rows
        rows, columns = (range(1, int(inputs[name][0][0]) + 1) for name in ("rows", "cols"))
        lines = ["".join(f"{around}<row_{r}_col_{c}>{tile}" for c in columns) + "\n" for r in rows]
        whole = f"{around}<global-img>{tile}{around}"
        text = "".join([*lines, "\n" * bool(lines), whole])
        return fixed_tiles(inputs["pixel_values"][0]), text

    def _replacements(self) -> Replacements:
        siglip = super()._replacements()
        return siglip and {**siglip, self._parts["connector"].modality_projection.proj: Linear}

    def _embed(self, embeddings: Any, pixels: Tensor) -> Any:
        mask = pixels.new_ones(1, self._side, self._side, dtype=torch.bool)
        return embeddings(pixels, patch_attention_mask=mask)
