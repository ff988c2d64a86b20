"""InternVL: square tiles and a thumbnail, in transformers' format and in OpenGVLab's."""

import re
from collections.abc import Sequence
from typing import Any

import transformers
from PIL import Image
from torch import Tensor

from tercet_engine.checkpoints import transformers_internals
from tercet_engine.checkpoints.configs import read_config
from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.types.errors import LoadError
from tercet_engine.types.images import Tile
from tercet_engine.vision.towers.base import Stage, VisionTower, fixed_tiles, plain_stages


class InternVL(VisionTower):
    token = "<IMG_CONTEXT>"
    markers = (token, "<image>")

    def __init__(self, checkpoint: AnyCheckpoint) -> None:
        config = self._config(checkpoint)
        if (config.vision_feature_layer, config.vision_feature_select_strategy) != (-1, "default"):
            raise LoadError("an InternVL that does not use its tower's last layer is not supported")
        self._build(config, ["vision_tower", "multi_modal_projector"])
        self._ratio, vision = config.downsample_ratio, config.vision_config
        self._side = vision.image_size[0] // vision.patch_size[0]

    def _config(self, checkpoint: AnyCheckpoint) -> Any:
        config = read_config(checkpoint.config)
        self._load_processor("GotOcr2ImageProcessorPil", checkpoint)
        return config

    def tile(self, image: Image.Image) -> tuple[Sequence[Tile], str]:
        tiles = self._processor(images=[image], crop_to_patches=True, return_tensors="pt")
        rows = len(tiles["pixel_values"]) * int(self._side * self._ratio) ** 2
        return fixed_tiles(tiles["pixel_values"]), f"<img>{self.token * rows}</img>"

    def _stages(self) -> Sequence[Stage]:
        tower, projector = self._parts.values()

        def project(x: Tensor) -> Any:
            grid = tower.layernorm(x)[:, 1:].unflatten(1, (self._side, self._side))
            return projector(self._model.pixel_shuffle(grid, self._ratio).flatten(1, 2))

        return plain_stages(tower.embeddings, *tower.encoder.layer, project)


class InternVLChat(InternVL):
    """The same model, in the format of OpenGVLab's original checkpoints."""

    _ORIGINAL_NAMES = (
        ("^vision_tower", "vision_model"),
        (r"\.layer\.", ".layers."),
        ("cls_token", "class_embedding"),
        ("position_embeddings", "position_embedding"),
        (r"patch_embeddings\.projection", "patch_embedding"),
        ("lambda_", "ls"),
        (r"attention\.projection_layer", "attn.proj"),
        (r"attention\.[qkv]_proj", "attn.qkv"),
        (r"attention\.", "attn."),
        ("layernorm_before", "norm1"),
        ("layernorm_after", "norm2"),
        (r"multi_modal_projector\.layer_norm", "mlp1.0"),
        (r"multi_modal_projector\.linear_1", "mlp1.1"),
        (r"multi_modal_projector\.linear_2", "mlp1.3"),
    )

    def _config(self, checkpoint: AnyCheckpoint) -> Any:
        settings, vision = checkpoint.config, checkpoint.config["vision_config"]
        size, splits = vision["image_size"], settings.get("dynamic_image_size", False)
        if (
            settings.get("ps_version", "v1") != "v2"
            or (settings.get("force_image_size") or size) != size
            or (splits and not settings.get("use_thumbnail"))
        ):
            raise LoadError(
                "this way of cutting images, from before InternVL 1.5, is not supported"
            )
        self._processor = transformers_internals.find("GotOcr2ImageProcessorPil")(
            size={"height": size, "width": size},
            max_patches=settings.get("max_dynamic_patch", 6) if splits else 1,
            image_mean=[0.485, 0.456, 0.406],
            image_std=[0.229, 0.224, 0.225],
        )
        ours = {
            "norm_type": "rms_norm",
            **vision,
            "model_type": "internvl_vision",
            "attention_bias": vision.get("qkv_bias", False),
            "use_qk_norm": vision.get("qk_normalization", True),
        }
        # Only the width of the decoder matters here.
        text = {"model_type": "qwen2", "hidden_size": settings["llm_config"]["hidden_size"]}
        return transformers.InternVLConfig(
            vision_config=ours,
            text_config=text | {"num_hidden_layers": 0},
            downsample_ratio=settings.get("downsample_ratio", 0.5),
            vision_feature_layer=settings.get("select_layer", -1),
        )

    def _read(self, weights: Weights, name: str, shape: Sequence[int]) -> Tensor:
        fused = re.search(r"attention\.([qkv])_proj", name)
        for ours, theirs in self._ORIGINAL_NAMES:
            name = re.sub(ours, theirs, name)
        if not fused:
            return weights.read(name, *shape)
        return weights.read(name, 3 * shape[0], *shape[1:]).chunk(3)["qkv".index(fused[1])]
