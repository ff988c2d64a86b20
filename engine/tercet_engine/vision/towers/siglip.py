"""SigLIP on the `cpu` kernels. Idefics3 and SmolVLM have copies of its modules."""

from typing import Any

import torch
from torch import Tensor

from tercet_engine.vision.towers.recorded import (
    ACTIVATIONS,
    Block,
    Linear,
    Packer,
    Replacements,
    can_record,
)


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
            activation=ACTIVATIONS[mlp.config.hidden_act],
        )

    def forward(self, x: Tensor, attention_mask: None = None) -> Tensor:
        return self.replay(x)


def siglip_replacements(tower: Any) -> Replacements:
    config = tower.config
    if not can_record(config.hidden_act, config.hidden_size // config.num_attention_heads):
        return {}
    layers = dict.fromkeys(tower.encoder.layers, SiglipLayer)
    return {tower.embeddings.patch_embedding: PatchConv, **layers}
