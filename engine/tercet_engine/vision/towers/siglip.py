"""SigLIP, which is Gemma 3's tower. Idefics3 and SmolVLM have copies of its modules."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tercet_engine.vision.towers.base import Stage, VisionTower, plain_stages
from tercet_engine.vision.towers.recorded import Block, Linear, Packer, Replacements


class SiglipTower(VisionTower):
    """Its two parts are SigLIP and a projector, which each family records in its own way."""

    def _replacements(self) -> Replacements:
        tower, _ = self._parts.values()
        head_dim = tower.config.hidden_size // tower.config.num_attention_heads
        if not Block.supports(tower.config.hidden_act, head_dim):
            return {}
        layers = dict.fromkeys(tower.encoder.layers, SiglipLayer)
        return {tower.embeddings.patch_embedding: PatchConv, **layers}

    def _stages(self) -> Sequence[Stage]:
        tower, projector = self._parts.values()
        return plain_stages(
            partial(self._embed, tower.embeddings),
            *(partial(layer, attention_mask=None) for layer in tower.encoder.layers),
            lambda x: projector(tower.post_layernorm(x)),
        )

    def _embed(self, embeddings: Any, pixels: Tensor) -> Any:
        return embeddings(pixels)


class PatchConv(Linear):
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


class SiglipLayer(Block):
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
