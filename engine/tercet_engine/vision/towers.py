"""Each family's image processor and vision tower. They are transformers' own, run eagerly."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from tercet_engine.models import transformers_internals
from tercet_engine.models.checkpoint import Checkpoint
from tercet_engine.models.configs import read_config
from tercet_engine.models.weights.safetensors import Weights
from tercet_engine.types.errors import LoadError, as_load_error


class VisionTower(ABC):
    """It is made from the configs alone, so that they are checked before any download."""

    token: str
    """The placeholder token, which the prompt has once for each of an image's embeddings."""
    markers: Sequence[str]
    """What a chat template may write for an image."""
    text_settings: Mapping[str, Any]
    """The `config.json` of the decoder."""

    def __init__(self, config: Any, parts: Sequence[str]) -> None:
        with torch.device("meta"):
            self._model = transformers.AutoModel.from_config(config)
        self._parts = {name: getattr(self._model, name) for name in parts}
        self.parameters = sum(p.numel() for part in self._parts.values() for p in part.parameters())

    @abstractmethod
    def tile(self, image: Image.Image) -> tuple[Tensor, str]:
        """Its tiles, `[tiles, channels, height, width]`, and the text that stands for them."""

    @abstractmethod
    def _stages(self) -> Sequence[Callable[[Tensor], Tensor]]: ...

    def load(self, weights: Weights, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        weights = weights.renamed(lambda name: name.removeprefix("model."))
        for prefix, part in self._parts.items():
            tensors = {
                name: self._read(weights, f"{prefix}.{name}", empty.shape).to(
                    device, dtype, copy=True
                )
                for name, empty in part.state_dict().items()
            }
            part.load_state_dict(tensors, assign=True)
            part.eval()

    @property
    def stages(self) -> int:
        return len(self._stages())

    def run_stage(self, stage: int, x: Tensor) -> Tensor:
        """A stage is about one layer. In turn they take one tile to `[1, tokens, hidden]`."""
        with torch.inference_mode():
            return self._stages()[stage](x.to(self._device, self._dtype))

    def _read(self, weights: Weights, name: str, shape: Sequence[int]) -> Tensor:
        return weights.read(name, *shape)


class Idefics3(VisionTower):
    token = "<image>"
    markers = (token,)

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = read_config(checkpoint.config)
        super().__init__(config, ["vision_model", "connector"])
        self.text_settings = config.text_config.to_dict()
        self._side = config.vision_config.image_size // config.vision_config.patch_size
        self._rows = self._side**2 // config.scale_factor**2
        name = "SmolVLM" if config.model_type == "smolvlm" else "Idefics3"
        processor = transformers_internals.find(f"{name}ImageProcessorPil")
        self._processor = processor.from_pretrained(checkpoint.folder)

    def tile(self, image: Image.Image) -> tuple[Tensor, str]:
        inputs = self._processor(images=[[image]], return_row_col_info=True, return_tensors="pt")
        around, tile = "<fake_token_around_image>", self.token * self._rows
        rows, columns = (range(1, int(inputs[name][0][0]) + 1) for name in ("rows", "cols"))
        lines = ["".join(f"{around}<row_{r}_col_{c}>{tile}" for c in columns) + "\n" for r in rows]
        whole = f"{around}<global-img>{tile}{around}"
        return inputs["pixel_values"][0], "".join([*lines, "\n" * bool(lines), whole])

    def _stages(self) -> Sequence[Callable[[Tensor], Tensor]]:
        tower, connector = self._parts.values()
        grid = 1, self._side, self._side
        return [
            lambda x: tower.embeddings(x, patch_attention_mask=x.new_ones(grid, dtype=torch.bool)),
            *(partial(layer, attention_mask=None) for layer in tower.encoder.layers),
            lambda x: connector(tower.post_layernorm(x)),
        ]


class InternVL(VisionTower):
    token = "<IMG_CONTEXT>"
    markers = (token, "<image>")

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = self._config(checkpoint)
        if (config.vision_feature_layer, config.vision_feature_select_strategy) != (-1, "default"):
            raise LoadError("an InternVL that does not use its tower's last layer is not supported")
        super().__init__(config, ["vision_tower", "multi_modal_projector"])
        self._ratio, vision = config.downsample_ratio, config.vision_config
        self._side = vision.image_size[0] // vision.patch_size[0]

    def _config(self, checkpoint: Checkpoint) -> Any:
        config = read_config(checkpoint.config)
        self.text_settings = config.text_config.to_dict()
        processor = transformers_internals.find("GotOcr2ImageProcessorPil")
        self._processor = processor.from_pretrained(checkpoint.folder)
        return config

    def tile(self, image: Image.Image) -> tuple[Tensor, str]:
        tiles = self._processor(images=[image], crop_to_patches=True, return_tensors="pt")
        rows = len(tiles["pixel_values"]) * int(self._side * self._ratio) ** 2
        return tiles["pixel_values"], f"<img>{self.token * rows}</img>"

    def _stages(self) -> Sequence[Callable[[Tensor], Tensor]]:
        tower, projector = self._parts.values()

        def project(x: Tensor) -> Any:
            grid = tower.layernorm(x)[:, 1:].unflatten(1, (self._side, self._side))
            return projector(self._model.pixel_shuffle(grid, self._ratio).flatten(1, 2))

        return [tower.embeddings, *tower.encoder.layer, project]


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

    def _config(self, checkpoint: Checkpoint) -> Any:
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
        self.text_settings = settings["llm_config"]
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
        text = {"model_type": "qwen2", "hidden_size": self.text_settings["hidden_size"]}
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


_TOWERS: Mapping[str, Callable[[Checkpoint], VisionTower]] = {
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "internvl": InternVL,
    "internvl_chat": InternVLChat,
}


def find_tower(checkpoint: Checkpoint) -> VisionTower | None:
    make = _TOWERS.get(str(checkpoint.config.get("model_type")))
    with as_load_error("cannot set up the vision tower"):
        return make(checkpoint) if make else None
