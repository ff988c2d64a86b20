"""Gemma 4: one tile that keeps the image's aspect ratio, within a budget of tokens."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from tercet_engine.checkpoints.configs import read_config
from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.types.images import Tile
from tercet_engine.vision.towers.base import Stage, VisionTower, check_processor


class Gemma4(VisionTower):
    token = "<|image|>"
    markers = (token,)
    optional = True

    def __init__(self, checkpoint: AnyCheckpoint) -> None:
        config = read_config(checkpoint.config)
        config.audio_config = None
        self._build(config, ["vision_tower", "embed_vision"])
        self._tower, self._projector = self._parts.values()
        self._load_processor("Gemma4ImageProcessorPil", checkpoint, do_resize=True)
        patch, pooling = config.vision_config.patch_size, config.vision_config.pooling_kernel_size
        check_processor(self._processor, patch_size=patch, pooling_kernel_size=pooling)
        self._patches_per_token = pooling**2
        if config.text_config.use_bidirectional_attention == "vision":
            self.bidirectional_tokens = self._processor.max_soft_tokens

    def tile(self, image: Image.Image) -> tuple[Sequence[Tile], str]:
        inputs = self._processor(images=[image], return_tensors="pt")
        width, height = (inputs["image_position_ids"][0].amax(0) + 1).tolist()
        # The processor pads for the sake of batches. Without the padding, attention needs no mask.
        pixels = inputs["pixel_values"][:, : height * width].clone()
        tokens = self.token * (height * width // self._patches_per_token)
        return [Tile(pixels, (height, width))], f"<|image>{tokens}<image|>"

    def _stages(self) -> Sequence[Stage]:
        layers = (partial(self._layer, layer) for layer in self._tower.encoder.layers)
        return [self._embed, *layers, self._project]

    def _embed(self, tile: Tile) -> Tile:
        return replace(tile, x=self._tower.patch_embedder(tile.x, *_positions(tile)))

    def _layer(self, layer: Any, tile: Tile) -> Tile:
        positions, _ = _positions(tile)
        cos_sin = self._tower.encoder.rotary_emb(tile.x, positions)
        return replace(tile, x=layer(tile.x, position_embeddings=cos_sin, position_ids=positions))

    def _project(self, tile: Tile) -> Tile:
        tower, tokens = self._tower, tile.x.shape[1] // self._patches_per_token
        x, _ = tower.pooler(tile.x, *_positions(tile), output_length=tokens)  # in float32
        if tower.config.standardize:
            x = (x - tower.std_bias.float()) * tower.std_scale.float()
        return replace(tile, x=self._projector(x.to(tile.x.dtype)))


def _positions(tile: Tile) -> tuple[Tensor, Tensor]:
    """Each patch's column and row, `[1, patches, 2]`, and a mask that says none is padding."""
    height, width = tile.patches
    index = torch.arange(height * width, device=tile.x.device)[None]
    return torch.stack([index % width, index // width], -1), index < 0
