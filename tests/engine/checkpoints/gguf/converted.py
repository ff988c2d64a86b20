"""Tiny checkpoints of every family, and the GGUF files that llama.cpp's converter makes of them."""

import json
from pathlib import Path

from tests import forking
from tests.engine.models.families import FAMILIES, GROUPED, write_family
from tests.engine.models.logits import SHAPES

_NOT_CONVERTED = (
    "qwen4_text",
    "qwen4_moe_text",
    "qwen3_moe unnormalized",
    "lfm2 without attention",
    *("gemma4_unified_text", "lfm2_moe", "lfm3", "minicpm5_moe", "mistral4"),
    *("nemotron_h", "nemotron_h with latent experts"),
)
_NO_WINDOW = {"use_sliding_window": False, "sliding_window": None}
# What the converter does not record must have the value that llama.cpp assumes.
_ASSUMED = {
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "qwen2": _NO_WINDOW,
    "qwen3": _NO_WINDOW,
    "qwen3_moe": {"mlp_only_layers": []},
    "qwen3_next": {"mlp_only_layers": [], "norm_topk_prob": True},
    "phi3": {"original_max_position_embeddings": 512},
    "glm": {"rms_norm_eps": 1e-5},
    "ministral3": {
        "rope_parameters": FAMILIES["ministral3"]["rope_parameters"]
        | {"mscale": 1.0, "mscale_all_dim": 1.0}
    },
    "gemma3_text": {
        "num_hidden_layers": 7,
        "layer_types": None,
        "query_pre_attn_scalar": GROUPED["head_dim"],
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4_text": {"vocab_size_per_layer_input": 320},
    "gpt_oss": {"swiglu_limit": 7.0},
    "lfm2": {"conv_bias": False},
    "glm4_moe_lite": {"rope_interleave": True},
    "deepseek_v3": {
        "attention_bias": False,
        "rope_parameters": FAMILIES["deepseek_v3"]["rope_parameters"] | {"mscale": 1.5},
    },
}
_FUSED = ["--fuse-qkv", "--fuse-gate-up-exps"]
# By name: the family, its settings, and the converter's flags.
CASES = {
    **{name: (name, _ASSUMED.get(name, {}), []) for name in FAMILIES if name not in _NOT_CONVERTED},
    **{f"llama, {name}": ("llama", its, []) for name, its in SHAPES.items() if name != "odd sizes"},
    "llama, fused": ("llama", {"attention_bias": True}, _FUSED),
    "qwen3_5_moe_text, fused": ("qwen3_5_moe_text", {}, _FUSED),
    "llama, split": ("llama", {}, ["--split-max-tensors", "8"]),
}


def convert(llama_cpp, jobs, *, real=False):
    script = Path(__file__).with_name("convert.py")
    forking.output_of(script, llama_cpp, "real" if real else "any", json.dumps(jobs, default=str))


def write_converted(folder, llama_cpp):
    """Each case's folder gets `original` and `gguf`."""
    jobs = []
    for name, (family, settings, flags) in CASES.items():
        original = write_family(folder / name / "original", family, **settings)
        (folder / name / "gguf").mkdir()
        flags = [*flags, "--no-mtp"] if family.startswith(("qwen3_5", "qwen3_next")) else flags
        out = folder / name / "gguf" / "model.gguf"
        jobs.append([original, "--outfile", out, "--outtype", "f32", *flags])
    convert(llama_cpp, jobs)
    return folder
