"""Gemma 3: SigLIP on the image squeezed into a square, pooled to a fixed number of tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from tercet_engine.checkpoints.configs import read_config
from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.types.images import Tile
from tercet_engine.vision.towers.base import check_processor, fixed_tiles
from tercet_engine.vision.towers.recorded import Packer, Recorded, Replacements
from tercet_engine.vision.towers.siglip import SiglipTower
from tercet_kernels.interface import Backend, EncoderOperations, Rows

# Gemma3Processor's defaults. The published configs have null for each.
_PAN_AND_SCAN = {
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


class Gemma3(SiglipTower):
    token = "<image_soft_token>"
    markers = ("<start_of_image>",)
    optional = True

    def __init__(self, checkpoint: AnyCheckpoint) -> None:
        config = read_config(checkpoint.config)
        config.vision_config.vision_use_head = False  # its output is never used
        self._build(config, ["vision_tower", "multi_modal_projector"])
        self.bidirectional_tokens = config.mm_tokens_per_image
        self._load_processor("Gemma3ImageProcessorPil", checkpoint, do_resize=True)
        side = config.vision_config.image_size
        check_processor(self._processor.size, height=side, width=side)
        self._max_patches = (side // config.vision_config.patch_size) ** 2
        self._crops = {key: getattr(self._processor, key) or v for key, v in _PAN_AND_SCAN.items()}

    def tile(self, image: Image.Image) -> tuple[Sequence[Tile], str]:
        inputs = self._processor(images=[image], return_tensors="pt", **self._crops)
        tiles = fixed_tiles(inputs["pixel_values"])
        text = f"\n\n<start_of_image>{self.token * self.bidirectional_tokens}<end_of_image>\n\n"
        if crops := " ".join([text] * (len(tiles) - 1)):  # only with do_pan_and_scan
            text = (
                f"Here is the original image {text} "
                f"and here are some crops to help you see better {crops}"
            )
        return tiles, text

    def load(self, weights: Weights, backend: Backend) -> None:
        super().load(weights, backend)
        embeddings = self._parts["vision_tower"].embeddings
        embeddings.position_ids = torch.arange(self._max_patches, device=backend.device)[None]

    def _replacements(self) -> Replacements:
        siglip = super()._replacements()
        return siglip and {**siglip, self._parts["multi_modal_projector"]: _Projector}

    def _read(self, weights: Weights, name: str, shape: Sequence[int]) -> Tensor:
        published = name.replace("vision_tower.", "vision_tower.vision_model.")
        return weights.read(name if name in weights else published, *shape)


class _Projector(Recorded):
    def __init__(self, packer: Packer, projector: Any) -> None:
        super().__init__()
        self._side, self._pool = projector.patches_per_image, projector.avg_pool
        norm, weight = projector.mm_soft_emb_norm, projector.mm_input_projection_weight
        self._norm = packer.backend.constant(1 + packer.read(norm.weight).float()), norm.eps
        self.width, self._matrix = len(weight), packer.backend.matrix(packer.read(weight).T)

    def forward(self, x: Tensor) -> Tensor:
        return self.replay(self._pool(x.mT.unflatten(2, (self._side, self._side))).flatten(2).mT)

    def compute(self, ops: EncoderOperations[Rows], x: Rows) -> Rows:
        return ops.linear(ops.rms_norm(x, *self._norm), self._matrix)
