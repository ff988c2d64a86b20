"""Restates a vision projector (`mmproj`) and its decoder's config as one transformers model.

Where llama.cpp's converter records nothing, the value here is the one that the family publishes.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tercet_engine.checkpoints.gguf.configs import Config
from tercet_engine.checkpoints.gguf.files import GgufFile
from tercet_engine.checkpoints.gguf.metadata import Metadata
from tercet_engine.checkpoints.gguf.views import View
from tercet_engine.types.errors import LoadError

_AUDIO = "a.", "mm.a."
_KNOWN_KEYS = {
    *("projector_type", "projection_dim", "image_size", "patch_size", "image_mean", "image_std"),
    *("embedding_length", "feed_forward_length", "block_count", "num_channels"),
    *("attention.head_count", "attention.layer_norm_epsilon", "projector.scale_factor"),
    *("preproc_image_size", "preproc_min_tiles", "preproc_max_tiles"),
    *("spatial_merge_size", "is_deepstack_layers", "image_min_pixels", "image_max_pixels"),
}
_QWEN_TYPES = {
    "qwen3vl": "qwen3_vl",
    "qwen3vlmoe": "qwen3_vl_moe",
    "qwen35": "qwen3_5",
    "qwen35moe": "qwen3_5_moe",
}


class MismatchError(LoadError):
    """The projector is whole, but is of a kind that we lack, or is another model's."""


class Projector(NamedTuple):
    config: Config
    """The model's whole `config.json`."""
    processor: Config
    """Its `preprocessor_config.json`."""
    token: str
    """What the tokenizer must have, to stand for an image."""
    views: Mapping[str, View]


def restate_projector(file: GgufFile, decoder: Metadata, text: Config) -> Projector:
    settings = {key.removeprefix("clip.vision."): value for key, value in file.metadata.items()}
    kind = settings.get("projector_type") or settings.get("clip.projector_type")
    if kind is None:
        raise MismatchError("it is not a vision projector")
    if kind not in _FAMILIES:
        raise MismatchError(
            f"its type {kind!r} is not supported; these are: {', '.join(_FAMILIES)}"
        )
    restate, decoders = _FAMILIES[kind]
    fits = settings.get("projection_dim") == text["hidden_size"]
    if not (fits and decoder.architecture in decoders):
        raise MismatchError("it belongs to another model")
    for key in sorted(settings.keys() - _KNOWN_KEYS):
        if settings[key] and f"clip.vision.{key}" in file.metadata:
            raise MismatchError(f"it has clip.vision.{key}, which is not supported")
    tensors = (each for name, each in file.tensors.items() if not name.startswith(_AUDIO))
    found = restate(_Tower(settings, {each.name: View.whole(each) for each in tensors}), decoder)
    shared = {key: text[key] for key in ("tie_word_embeddings", "extra_blocks")}
    own = found.config.get("text_config", {})
    rope = {"rope_parameters": text["rope_parameters"] | own.get("rope_parameters", {})}
    return found._replace(config=found.config | shared | {"text_config": text | own | rope})


class _Tower:
    """A projector's settings, without `clip.vision.`, and its tensors."""

    def __init__(self, settings: Mapping[str, Any], views: dict[str, View]) -> None:
        self.settings, self.views = settings, views
        self.width, self.layers = settings["embedding_length"], settings["block_count"]
        if not 0 < self.layers < len(views):
            raise LoadError(f"it has {self.layers} layers, which does not fit its tensors")
        if self.shape("v.blk.0.ffn_up.weight")[-1] != self.width:  # older converters swapped them
            swapped = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
            self.views = {
                re.sub("ffn_up|ffn_down", lambda part: swapped[part[0]], name): view
                for name, view in views.items()
            }

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.views:
            raise LoadError(f"it lacks the tensor {name}")
        return self.views[name].shape

    def change(self, name: str, **changes: Any) -> None:
        self.shape(name)
        self.views[name] = replace(self.views[name], **changes)

    def config(self) -> Config:
        return {
            "hidden_size": self.width,
            "intermediate_size": self.shape("v.blk.0.ffn_up.weight")[0],
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.settings["attention.head_count"],
            "patch_size": self.settings["patch_size"],
            "image_size": self.settings.get("image_size"),
            "layer_norm_eps": self.settings["attention.layer_norm_epsilon"],
        }

    def processor(self, **settings: Any) -> Config:
        stated = {key: self.settings.get(key) for key in ("image_mean", "image_std")}
        return {key: value for key, value in stated.items() if value} | settings

    def renamed(
        self, top: Mapping[str, str], layers: str, in_layers: Mapping[str, str]
    ) -> dict[str, View]:
        """The tables have whole names, or modules'. A tensor that they lack is refused later."""

        def rename(name: str) -> str:
            prefix, table = "", top
            if layer := re.match(r"v\.blk\.(\d+)\.", name):
                prefix, name, table = f"{layers}.{layer[1]}.", name[layer.end() :], in_layers
            module, _, kind = name.rpartition(".")
            unknown = f"{layers}.{name}" if not layer else name
            return prefix + table.get(
                name, f"{table[module]}.{kind}" if module in table else unknown
            )

        return {rename(name): view for name, view in self.views.items()}


def _siglip(tower: _Tower, module: str, projector: Mapping[str, str]) -> dict[str, View]:
    top = {
        "v.patch_embd": f"{module}.embeddings.patch_embedding",
        "v.position_embd": f"{module}.embeddings.position_embedding",
        "v.post_ln": f"{module}.post_layernorm",
    }
    in_layers = {
        **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
        "ln1": "layer_norm1",
        "ln2": "layer_norm2",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
    }
    return tower.renamed(top | dict(projector), f"{module}.encoder.layers", in_layers)


def _idefics3(tower: _Tower, decoder: Metadata) -> Projector:
    side = tower.settings["image_size"]
    config = {
        "model_type": "idefics3",
        "vision_config": tower.config(),
        "scale_factor": tower.settings["projector.scale_factor"],
        "pad_token_id": None,
    }
    processor = tower.processor(
        size={"longest_edge": tower.settings.get("preproc_image_size", 4 * side)},
        max_image_size={"longest_edge": side},
    )
    views = _siglip(tower, "vision_model", {"mm.model.fc": "connector.modality_projection.proj"})
    return Projector(config, processor, "<image>", views)


def _gemma3(tower: _Tower, decoder: Metadata) -> Projector:
    side, patch = tower.settings["image_size"], tower.settings["patch_size"]
    tokens = (side // patch // tower.settings.get("projector.scale_factor", 4)) ** 2
    config = {
        "model_type": "gemma3",
        "vision_config": tower.config(),
        "mm_tokens_per_image": tokens,
    }
    tower.change("mm.soft_emb_norm.weight", restore=lambda weight: weight.float() - 1)
    projector = {
        "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
        "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
    }
    processor = tower.processor(size={"height": side, "width": side})
    return Projector(
        config, processor, "<image_soft_token>", _siglip(tower, "vision_tower", projector)
    )


def _gemma4(tower: _Tower, decoder: Metadata) -> Projector:
    patch, pooling = tower.settings["patch_size"], tower.settings.get("projector.scale_factor", 3)
    [head_dim] = tower.shape("v.blk.0.attn_q_norm.weight")
    vision = tower.config() | {
        "head_dim": head_dim,
        "num_key_value_heads": tower.shape("v.blk.0.attn_k.weight")[0] // head_dim,
        "rms_norm_eps": tower.settings["attention.layer_norm_epsilon"],
        "position_embedding_size": tower.shape("v.position_embd.weight")[1],
        "pooling_kernel_size": pooling,
        "standardize": "v.std_bias" in tower.views,
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in tower.views,
    }
    # The sizes with per-layer embeddings are those in which an image's tokens are causal.
    is_small = decoder.get("embedding_length_per_layer_input", 0)
    text = {
        "use_bidirectional_attention": None if is_small else "vision",
        "pad_token_id": decoder.file.metadata.get("tokenizer.ggml.padding_token_id", 0),
    }
    tower.change(
        "v.patch_embd.weight",
        shape=(tower.width, 3 * patch * patch),
        restore=lambda rows: rows.view(tower.width, 3, -1).mT,
    )
    for name in [name for name in tower.views if name.endswith(("_min", "_max"))]:
        tower.change(name, shape=())
    linears = {f"attn_{part}": f"self_attn.{part[0]}_proj" for part in ("q", "k", "v", "out")}
    linears |= {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
    in_layers = {
        **linears,
        **{f"{name}.weight": f"{module}.linear.weight" for name, module in linears.items()},
        **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
        "ln1": "input_layernorm",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
    }
    top = {
        "v.patch_embd": "vision_tower.patch_embedder.input_proj",
        "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
        **{f"v.std_{part}": f"vision_tower.std_{part}" for part in ("bias", "scale")},
        "mm.input_projection": "embed_vision.embedding_projection",
    }
    return Projector(
        {"model_type": "gemma4", "vision_config": vision, "text_config": text},
        {"patch_size": patch, "pooling_kernel_size": pooling},
        "<|image|>",
        tower.renamed(top, "vision_tower.encoder.layers", in_layers),
    )


def _internvl(tower: _Tower, decoder: Metadata) -> Projector:
    settings, side = tower.settings, tower.settings["image_size"]
    vision = tower.config() | {
        "hidden_act": "silu" if settings.get("clip.use_silu") else "gelu",
        "attention_bias": "v.blk.0.attn_q.bias" in tower.views,
        "use_qk_norm": "v.blk.0.attn_q_norm.weight" in tower.views,
        "norm_type": "layer_norm" if "v.blk.0.ln1.bias" in tower.views else "rms_norm",
    }
    ratio = 1 / settings["projector.scale_factor"]
    tower.change("v.class_embd", shape=(1, 1, tower.width))
    tower.change("v.position_embd.weight", shape=(1, *tower.shape("v.position_embd.weight")[-2:]))
    top = {
        "v.class_embd": "vision_tower.embeddings.cls_token",
        "v.position_embd.weight": "vision_tower.embeddings.position_embeddings",
        "v.patch_embd": "vision_tower.embeddings.patch_embeddings.projection",
        "mm.model.mlp.0": "multi_modal_projector.layer_norm",
        "mm.model.mlp.1": "multi_modal_projector.linear_1",
        "mm.model.mlp.3": "multi_modal_projector.linear_2",
    }
    in_layers = {
        **{f"attn_{part}": f"attention.{part}_proj" for part in "qkv"},
        **{f"attn_{part}_norm": f"attention.{part}_norm" for part in "qk"},
        "attn_out": "attention.projection_layer",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
        "ln1": "layernorm_before",
        "ln2": "layernorm_after",
        "ls1.weight": "lambda_1",
        "ls2.weight": "lambda_2",
    }
    return Projector(
        {"model_type": "internvl", "vision_config": vision, "downsample_ratio": ratio},
        tower.processor(
            size={"height": side, "width": side},
            min_patches=settings.get("preproc_min_tiles", 1),
            max_patches=settings.get("preproc_max_tiles", 12),
        ),
        "<IMG_CONTEXT>",
        tower.renamed(top, "vision_tower.encoder.layer", in_layers),
    )


def _qwen3_vl(tower: _Tower, decoder: Metadata) -> Projector:
    settings, kind = tower.settings, _QWEN_TYPES[decoder.architecture]
    patch, merge = settings["patch_size"], settings.get("spatial_merge_size", 2)
    deepstack = [i for i, is_one in enumerate(settings.get("is_deepstack_layers", ())) if is_one]
    vision = tower.config() | {
        "depth": tower.layers,
        "num_heads": settings["attention.head_count"],
        "spatial_merge_size": merge,
        "out_hidden_size": settings["projection_dim"],
        "num_position_embeddings": tower.shape("v.position_embd.weight")[0],
        "deepstack_visual_indexes": deepstack,
    }
    text: Config = {"model_type": f"{kind}_text"}
    if sections := decoder.get("rope.dimension_sections", None):
        text["rope_parameters"] = {"mrope_section": sections[:3], "mrope_interleaved": True}
    _join_qwen_tensors(tower)
    merger = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
    top = {
        "v.patch_embd": "visual.patch_embed.proj",
        "v.position_embd": "visual.pos_embed",
        "v.post_ln": "visual.merger.norm",
        "mm.0": "visual.merger.linear_fc1",
        "mm.2": "visual.merger.linear_fc2",
        **{
            f"v.deepstack.{layer}.{part}": f"visual.deepstack_merger_list.{level}.{name}"
            for level, layer in enumerate(deepstack)
            for part, name in merger.items()
        },
    }
    in_layers = {
        "ln1": "norm1",
        "attn_qkv": "attn.qkv",
        "attn_out": "attn.proj",
        "ln2": "norm2",
        "ffn_up": "mlp.linear_fc1",
        "ffn_down": "mlp.linear_fc2",
    }
    size = {  # despite their names, these count pixels
        "shortest_edge": settings.get("image_min_pixels") or 64 * (patch * merge) ** 2,
        "longest_edge": settings.get("image_max_pixels") or 16384 * (patch * merge) ** 2,
    }
    return Projector(
        {"model_type": kind, "vision_config": vision, "text_config": text},
        tower.processor(patch_size=patch, merge_size=merge, temporal_patch_size=2, size=size),
        "<|image_pad|>",
        tower.renamed(top, "visual.blocks", in_layers),
    )


def _join_qwen_tensors(tower: _Tower) -> None:
    """llama.cpp splits the patch embedding by frame. Ollama splits attention's projection."""
    views, patch = tower.views, tower.settings["patch_size"]

    def join(name: str, parts: list[View], shape: tuple[int, ...], axis: int) -> None:
        def restore(_: torch.Tensor) -> torch.Tensor:
            return torch.stack([part.values().float() for part in parts], axis)

        views[name] = replace(parts[0], shape=shape, restore=restore)

    frames = [views.pop(n) for n in ("v.patch_embd.weight", "v.patch_embd.weight.1") if n in views]
    join("v.patch_embd.weight", frames, (tower.width, 3, 2, patch, patch), axis=2)
    for name in [name for name in views if ".attn_q." in name]:
        parts = [views.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        join(name.replace("attn_q", "attn_qkv"), parts, (3 * tower.width, *parts[0].shape[1:]), 0)


# By projector type, each with the architectures of the decoders that it goes with.
_FAMILIES: dict[str, tuple[Callable[[_Tower, Metadata], Projector], set[str]]] = {
    "idefics3": (_idefics3, {"llama"}),
    "gemma3": (_gemma3, {"gemma3"}),
    "gemma4v": (_gemma4, {"gemma4"}),
    "internvl": (_internvl, {"llama", "qwen2", "qwen3", "qwen3moe", "gpt-oss", "internlm2"}),
    "qwen3vl_merger": (_qwen3_vl, {*_QWEN_TYPES}),
}
