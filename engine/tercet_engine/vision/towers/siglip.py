"""Gemma 3, whose tower is SigLIP, and Idefics3 and SmolVLM, which have copies of its modules."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.checkpoints.configs import read_config
from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.types.images import Tile
from tercet_engine.vision.towers.base import (
    Stage,
    VisionTower,
    check_processor,
    fixed_tiles,
    plain_stages,
)
from tercet_engine.vision.towers.recorded import Block, Linear, Packer, Recorded, Replacements
from tercet_kernels.interface import Backend, EncoderOperations, Rows

# Gemma3Processor's defaults. The published configs have null for each.
_PAN_AND_SCAN = {
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


class _SiglipTower(VisionTower):
    """Its two parts are SigLIP and a projector, which each family records in its own way."""

    def _replacements(self) -> Replacements:
        tower, _ = self._parts.values()
        head_dim = tower.config.hidden_size // tower.config.num_attention_heads
        if not Block.supports(tower.config.hidden_act, head_dim):
            return {}
        layers = dict.fromkeys(tower.encoder.layers, _SiglipLayer)
        return {tower.embeddings.patch_embedding: _PatchConv, **layers}

    def _stages(self) -> Sequence[Stage]:
        tower, projector = self._parts.values()
        return plain_stages(
            partial(self._embed, tower.embeddings),
            *(partial(layer, attention_mask=None) for layer in tower.encoder.layers),
            lambda x: projector(tower.post_layernorm(x)),
        )

    def _embed(self, embeddings: Any, pixels: Tensor) -> Any:
        return embeddings(pixels)


class _PatchConv(Linear):
    """A `Conv2d` whose stride is its size."""

    def __init__(self, packer: Packer, conv: Any) -> None:
        super().__init__(packer, conv)
        self._side, _ = conv.kernel_size
        self.weight = torch.empty(0, dtype=torch.float32)  # transformers casts pixels to its dtype

    def forward(self, x: Tensor) -> Tensor:
        # [rows, columns, channels, side, side]
        patches = x[0].unfold(1, self._side, self._side).unfold(2, self._side, self._side)
        patches = patches.movedim(0, 2)
        return self.replay(patches.reshape(1, -1, self.width)).mT.view(1, -1, *patches.shape[:2])


class _SiglipLayer(Block):
    def __init__(self, packer: Packer, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        super().__init__(
            packer,
            norms=[layer.layer_norm1, layer.layer_norm2],
            qkv=[attention.q_proj, attention.k_proj, attention.v_proj],
            linears=[attention.out_proj, mlp.fc1, mlp.fc2],
            head_dim=attention.head_dim,
            hidden_act=mlp.config.hidden_act,
        )

    def forward(self, x: Tensor, attention_mask: None = None) -> Tensor:
        return self.replay(x)


class Gemma3(_SiglipTower):
    """The image is squeezed into a square, and pooled to a fixed number of tokens."""

    token = "<image_soft_token>"
    markers = ("<start_of_image>",)
    optional = True

    def __init__(self, checkpoint: Checkpoint) -> None:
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


class Idefics3(_SiglipTower):
    """Also SmolVLM. Square tiles in rows and columns, then the whole image as one more."""

    token = "<image>"
    markers = (token,)

    def __init__(self, checkpoint: Checkpoint) -> None:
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
