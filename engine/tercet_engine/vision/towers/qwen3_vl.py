"""Qwen3-VL, Qwen3.5 and Qwen4: one tile at about the image's own resolution.

Only Qwen3-VL has DeepStack, which also gives the decoder the outputs of a few inner layers.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import ceil
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from tercet_engine.checkpoints import transformers_internals
from tercet_engine.checkpoints.configs import read_config
from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.types.errors import LoadError
from tercet_engine.types.images import Tile
from tercet_engine.vision.towers.base import Stage, VisionTower, check_processor, rotary_embeddings
from tercet_engine.vision.towers.recorded import Block, Linear, Packer, Recorded, Replacements
from tercet_kernels.interface import EncoderOperations, RopeTable, Rows

# Enough for 1920 x 1080 pixels unscaled. The published configs allow 16,384 tokens, but attention
# is quadratic, and at that size one layer would take a CPU minutes.
MAX_TOKENS = 2048
_MAX_ASPECT_RATIO = 200  # the processor's own limit


class Qwen3VL(VisionTower):
    token = "<|image_pad|>"
    markers = (f"<|vision_start|>{token}<|vision_end|>",)
    optional = True

    def __init__(self, checkpoint: AnyCheckpoint) -> None:
        config = read_config(checkpoint.config)
        self._build(config, ["visual"])
        self._tower, vision = self._parts["visual"], config.vision_config
        [self._rotary] = rotary_embeddings(self._tower)
        self._merge = vision.spatial_merge_size
        self._deepstack_layers = list(getattr(self._tower, "deepstack_visual_indexes", ()))
        if len({*self._deepstack_layers} & {*range(vision.depth)}) < len(self._deepstack_layers):
            raise LoadError("deepstack_visual_indexes does not name distinct layers of the tower")
        if vision.out_hidden_size != config.text_config.hidden_size:
            raise LoadError("the tower's out_hidden_size is not the decoder's hidden_size")
        self._interpolation = transformers_internals.find(
            "get_vision_interpolation_indices_and_weights"
        )
        self._position_ids = transformers_internals.find("get_vision_position_ids")

        self._load_processor("Qwen2VLImageProcessorPil", checkpoint, do_resize=True)
        check_processor(
            self._processor,
            patch_size=vision.patch_size,
            temporal_patch_size=vision.temporal_patch_size,
            merge_size=self._merge,
        )
        token_pixels = (vision.patch_size * self._merge) ** 2
        most = MAX_TOKENS * token_pixels
        edges = "shortest_edge", "longest_edge"  # despite their names, these count pixels
        self._size = {edge: min(self._processor.size[edge], most) for edge in edges}
        # The processor rounds each side to whole tokens, which can add a row and a column.
        tokens = max(self._size.values()) / token_pixels
        height, width = (tokens / _MAX_ASPECT_RATIO) ** 0.5, (tokens * _MAX_ASPECT_RATIO) ** 0.5
        self._max_patches = ceil((height + 1) * (width + 1)) * self._merge**2

    def tile(self, image: Image.Image) -> tuple[Sequence[Tile], str]:
        if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
            raise ValueError(
                f"is {image.width} x {image.height} pixels, but this model takes an aspect ratio "
                f"of at most {_MAX_ASPECT_RATIO} to 1"
            )
        inputs = self._processor(images=[image], size=self._size, return_tensors="pt")
        _, height, width = inputs["image_grid_thw"][0].tolist()
        tokens = self.token * (height * width // self._merge**2)
        tile = Tile(inputs["pixel_values"], (height, width))
        return [tile], f"<|vision_start|>{tokens}<|vision_end|>"

    def rope_grid(self, tile: Tile) -> tuple[int, int]:
        height, width = tile.patches
        return height // self._merge, width // self._merge

    def _replacements(self) -> Replacements:
        tower, config = self._tower, self._tower.config
        if not Block.supports(config.hidden_act, config.hidden_size // config.num_heads):
            return {}
        rotary = type(self._rotary)(self._rotary.config)  # ours is on the meta device
        # Half of a head's pairs turn with the patch's row, and half with its column.
        frequencies = rotary.inv_freq.repeat(2)
        magnitudes = torch.full_like(frequencies, rotary.attention_scaling)
        axes = torch.tensor([1, 2]).repeat_interleave(len(rotary.inv_freq))
        block = partial(_block, rope=RopeTable(frequencies, magnitudes, axes))
        mergers = tower.merger, *getattr(tower, "deepstack_merger_list", ())
        return {
            tower.patch_embed: lambda packer, embed: Linear(packer, embed.proj),
            **dict.fromkeys(tower.blocks, block),
            **dict.fromkeys(mergers, _Merger),
        }

    def _stages(self) -> Sequence[Stage]:
        layers = (partial(self._layer, index) for index in range(len(self._tower.blocks)))
        return [self._embed, *layers, self._project]

    def _embed(self, tile: Tile) -> Tile:
        tower = self._tower
        # The learned positions are a square, which is stretched over the patches.
        indices, weights = self._interpolation(
            _grid_thw(tile),
            num_grid_per_side=tower.num_grid_per_side,
            mode=tower.interpolation_mode,
            align_corners=tower.interpolation_align_corners,
            spatial_merge_size=self._merge,
        )
        positions = (tower.pos_embed(indices) * weights[:, :, None]).sum(1)  # [patches, hidden]
        return replace(tile, x=tower.patch_embed(tile.x) + positions.to(tile.x.dtype))

    def _layer(self, index: int, tile: Tile) -> Tile:
        positions = self._position_ids(_grid_thw(tile), self._merge)  # [patches, 2]
        if isinstance(block := self._tower.blocks[index], Recorded):
            x = block.replay(tile.x, [(0, row, column) for row, column in positions.tolist()])
        else:
            bounds, cos_sin = torch.tensor([0, len(tile.x)]), self._rotary(tile.x, positions)
            x = block(tile.x, cu_seqlens=bounds, position_embeddings=cos_sin)
        if index not in self._deepstack_layers:
            return replace(tile, x=x)
        merger = self._tower.deepstack_merger_list[self._deepstack_layers.index(index)]
        return replace(tile, x=x, deepstack=(*tile.deepstack, merger(x)))

    def _project(self, tile: Tile) -> Tile:
        rows = torch.cat([self._tower.merger(tile.x), *tile.deepstack], dim=1)
        return Tile(rows[None], tile.patches)


def _block(packer: Packer, block: Any, rope: RopeTable) -> Block:
    attention, mlp = block.attn, block.mlp
    return Block(
        packer,
        norms=[block.norm1, block.norm2],
        qkv=[attention.qkv],
        linears=[attention.proj, mlp.linear_fc1, mlp.linear_fc2],
        head_dim=attention.head_dim,
        hidden_act=attention.config.hidden_act,
        rope=rope,
    )


class _Merger(Recorded):
    """A row is one token's patches. They are normed one by one, or in DeepStack together."""

    def __init__(self, packer: Packer, merger: Any) -> None:
        super().__init__()
        self.width, self._norm = merger.hidden_size, packer.layer_norm(merger.norm)
        self._up, self._down = packer.matrix(merger.linear_fc1), packer.matrix(merger.linear_fc2)

    def compute(self, ops: EncoderOperations[Rows], x: Rows) -> Rows:
        normed = len(self._norm.weight)
        parts = ops.split(x, *[normed] * (self.width // normed))
        x = ops.concat([ops.layer_norm(part, *self._norm) for part in parts])
        return ops.linear(ops.activate(ops.linear(x, self._up), "gelu_erf"), self._down)


def _grid_thw(tile: Tile) -> Tensor:
    return torch.tensor([[1, *tile.patches]], device=tile.x.device)
