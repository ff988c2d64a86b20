"""Restates a GGUF file that Ollama's converter made as llama.cpp's would have made it.

Ollama has its own names for some keys and tensors, leaves out settings that its code knows, and
keeps a vision tower in the model's file.
"""

import re
from base64 import b64decode
from typing import Any

from tercet_engine.checkpoints.gguf.files import GgufFile, StoredTensor

_ARCHITECTURES = {"gptoss": "gpt-oss", "glm4moelite": "deepseek2", "qwen25vl": "qwen2vl"}
_KEYS = {
    "attention.head_dim": "attention.key_length",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.mrope_section": "rope.dimension_sections",
    "mrope_sections": "rope.dimension_sections",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
# They say what the family does anyway. With another value they stay, and are refused.
_IMPLIED = dict.fromkeys(
    [
        *("rope.mrope_interleaved", "ssm.v_head_reordered", "norm_top_k_prob"),
        *("normalize_embeddings", "rope.scaling.mscale"),
    ],
    1,
)
_FOR_IMAGES = re.compile(r"(image|vision_start|vision_end)_token_(id|index)|spatial_merge_size")
# Ollama writes "default" for a pre-tokenizer that its code chooses.
_PRE_TOKENIZERS = {
    "gptoss": "gpt-4o",
    "mistral3": "tekken",
    "lfm2": "lfm2",
    "glm4moelite": "glm4",
    **dict.fromkeys(["qwen25vl", "qwen3vl", "qwen3vlmoe", "qwen3next"], "qwen2"),
    **dict.fromkeys(["qwen35", "qwen35moe"], "qwen35"),
}
_KV_HEADS = "attention.head_count_kv"
_TENSORS = {
    r"\.attn_out\.": ".attn_output.",
    r"\.attn_sinks$": ".attn_sinks.weight",
    r"\.ssm_dt$": ".ssm_dt.bias",
    r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale",
    r"^dense\.0\.": "dense_2.",
    r"^dense\.1\.": "dense_3.",
    r"^norm\.": "output_norm.",
}
_TOWER = "v.", "mm.", "a.", "model.vision_tower."
_TOWER_TYPES = {
    "gemma3": "gemma3",
    "gemma4": "gemma4v",
    **dict.fromkeys(["qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"], "qwen3vl_merger"),
}
_TOWER_TENSORS = {
    r"^v\.patch_embed(ding)?\.": "v.patch_embd.",
    r"^v\.(position_embedding|pos_embed)\.": "v.position_embd.",
    r"^v\.(post_layernorm|merger\.norm)\.": "v.post_ln.",
    r"^v\.merger\.linear_fc1\.": "mm.0.",
    r"^v\.merger\.linear_fc2\.": "mm.2.",
    r"^mm\.mm_": "mm.",
    r"^model\.vision_tower\.": "v.",
    r"\.(layer_)?norm([12])\.": r".ln\2.",
    r"\.attn_output\.": ".attn_out.",
    r"\.mlp\.(linear_)?fc1\.": ".ffn_up.",
    r"\.mlp\.(linear_)?fc2\.": ".ffn_down.",
    r"\.linear_fc": ".fc",
    r"\.linear\.": ".",
}


def split_ollama_file(file: GgufFile) -> tuple[GgufFile, GgufFile | None]:
    """The language model, and its projector if it has one. Any other file stays as it is."""
    named = str(file.metadata.get("general.architecture"))
    if named == "clip":
        return file, None
    own = {
        k.removeprefix(f"{named}."): v
        for k, v in file.metadata.items()
        if k.startswith(f"{named}.")
    }
    common = {k: v for k, v in file.metadata.items() if not k.startswith(f"{named}.")}
    # Its multi-token head is stored unconverted, and goes unused.
    text = {n: t for n, t in file.tensors.items() if not n.startswith((*_TOWER, "mtp."))}
    tensors = _renamed(text, _TENSORS)
    architecture = _ARCHITECTURES.get(named, named)
    if named == "gemma3" and "dense_2.weight" in tensors:
        architecture = "gemma-embedding"
    elif named == "qwen35moe" and "blk.0.ssm_ba.weight" in tensors:
        architecture = "qwen3next"
    settings = {
        _KEYS.get(key, key): value
        for key, value in own.items()
        if _IMPLIED.get(key) != value and not _FOR_IMAGES.fullmatch(key)
    }
    if common.get("tokenizer.ggml.pre", "default") == "default" and named in _PRE_TOKENIZERS:
        common["tokenizer.ggml.pre"] = _PRE_TOKENIZERS[named]
    if "rope.global.freq_base" in own:  # this converter also wrote a cap that Gemma 3 1B lacks
        settings.pop("final_logit_softcapping", None)
    model = GgufFile(common | {"general.architecture": architecture}, tensors)
    _fill_in(named, settings, model)
    # It leaves out the RoPE scaling of the larger Gemma 3, which have a tower and a long context.
    is_long = "rope.local.freq_base" in own and own.get("context_length", 0) > 2**16
    if named == "gemma3" and (is_long or "vision.block_count" in own):
        settings.setdefault("rope.scaling.factor", 8.0)
    model.metadata.update({f"{architecture}.{key}": value for key, value in settings.items()})
    has_tower = any(name.startswith("v.") for name in file.tensors)
    return model, _projector(named, own, file) if has_tower else None


def _fill_in(named: str, settings: dict[str, Any], model: GgufFile) -> None:
    metadata, tensors = model
    if named == "gemma3":
        settings.setdefault("rope.freq_base", 1e6)
        settings.setdefault("attention.layer_norm_rms_epsilon", 1e-6)
        metadata.setdefault("tokenizer.ggml.add_space_prefix", False)
    elif named == "llama" and metadata.get("tokenizer.ggml.pre", "default") == "default":
        if "<|eot_id|>" in metadata.get("tokenizer.ggml.tokens", ())[128009:128010]:  # Llama 3's
            metadata["tokenizer.ggml.pre"] = "llama-bpe"
    elif named == "gemma4" and metadata.get("tokenizer.ggml.model") == "llama":
        metadata["tokenizer.ggml.model"] = "gemma4"
    elif named == "gptoss":
        settings.setdefault("rope.scaling.type", "yarn")
        original = "rope.scaling.original_context_length"
        settings[original] = settings.get(original) or 4096
    elif named == "glm4moelite":  # its plain keys are for one head, and the others for the latent
        for part in "key", "value":
            settings[f"attention.{part}_length_mla"] = settings[f"attention.{part}_length"]
    elif named.startswith("qwen3") and isinstance(heads := settings.get(_KV_HEADS), list):
        settings.setdefault("attention.recurrent_layers", [not count for count in heads])
    elif named == "lfm2" and (gate := tensors.get("blk.0.ffn_gate.weight")):
        settings["feed_forward_length"] = gate.shape[0]  # it may be config.json's unadjusted one
    table = metadata.get("tokenizer.ggml.precompiled_charsmap")
    if table and isinstance(table[0], str):
        metadata["tokenizer.ggml.precompiled_charsmap"] = b64decode("".join(table))


def _projector(named: str, own: dict[str, Any], file: GgufFile) -> GgufFile:
    vision = {k.removeprefix("vision."): v for k, v in own.items() if k.startswith("vision.")}
    deepstack = vision.pop("deepstack_visual_indexes", None) or []
    settings = {
        "projector_type": _TOWER_TYPES.get(named, named),
        "projection_dim": own.get("embedding_length"),
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "is_deepstack_layers": [index in deepstack for index in range(len(file.tensors))],
        "image_min_pixels": vision.pop("shortest_edge", None),
        "image_max_pixels": vision.pop("longest_edge", None),
    }
    if tokens := own.get("mm.tokens_per_image"):
        side = vision["image_size"] // vision["patch_size"]
        settings["projector.scale_factor"] = round(side / tokens**0.5)
    usual = {"temporal_patch_size": 2, "rope.freq_base": 10000}
    settings |= {key: value for key, value in vision.items() if value and usual.get(key) != value}
    names = {rf"^v\.deepstack_merger\.{n}\.": f"v.deepstack.{i}." for n, i in enumerate(deepstack)}
    tower = {n: t for n, t in file.tensors.items() if n.startswith(_TOWER)}
    tower.pop("v.clamp_data", None)  # it repeats other tensors
    tensors = _renamed(tower, _TOWER_TENSORS | names)
    return GgufFile({f"clip.vision.{key}": value for key, value in settings.items()}, tensors)


def _renamed(tensors: dict[str, StoredTensor], patterns: dict[str, str]) -> dict[str, StoredTensor]:
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in patterns.items():
            name = re.sub(pattern, replacement, name)
        if name in renamed:
            raise ValueError(f"{tensor.name} repeats {name}")
        renamed[name] = tensor._replace(name=name)
    return renamed
