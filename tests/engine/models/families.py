"""Tiny random checkpoints of every family, written by transformers itself."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from bench.tiny_model import write_tiny_model

_SIZES = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
_SOME_WINDOWS = {"use_sliding_window": True, "sliding_window": 17, "max_window_layers": 1}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.2, 1.5, 2.0, 2.5, 3.0],
    "long_factor": [9.0] * 6,
    "original_max_position_embeddings": 160,
    "partial_rotary_factor": 0.75,
    "rope_theta": 10000.0,
}
FAMILIES = {
    "mistral": {"sliding_window": 20},
    "qwen2": {**_SOME_WINDOWS, "tie_word_embeddings": True},
    "qwen3": {**_SOME_WINDOWS, "head_dim": 32, "attention_bias": True},
    "qwen3_moe": {
        **_EXPERTS,
        "norm_topk_prob": True,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
    },
    "qwen3_moe unnormalized": {**_EXPERTS, **_SOME_WINDOWS},
    "glm": {},
    "glm4": {},
    "phi3": {"sliding_window": 140},
    "phi3 with LongRoPE": {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 160},
}


def write_random(folder, kind, **settings):
    """Its norms and biases are random too, and its attention is sharp."""
    write_tiny_model(folder)  # for the tokenizer
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_SIZES | settings))
    for name, tensor in model.named_parameters():
        if tensor.ndim > 1:
            tensor.data.normal_(0, 0.3 if "embed" in name else 1.3 * tensor.shape[-1] ** -0.5)
            if name.endswith("mlp.gate.weight"):
                tensor.data *= 6  # a sharp router, or rounding could change the top-k experts
        else:
            tensor.data.normal_(0 if "bias" in name else 1, 0.3)
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def write_family(folder, name, **settings):
    return write_random(folder, name.split()[0], **GROUPED | FAMILIES.get(name, {}) | settings)


def rewrite(folder, tensors=lambda stored: stored, **settings):
    path = folder / "model.safetensors"
    changed = {
        name: tensor.clone().contiguous() for name, tensor in tensors(load_file(path)).items()
    }
    save_file(changed, path, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


def write_adapter(folder, model, seed, **settings):
    import peft  # `make gpu-check` may lack it

    torch.manual_seed(seed)
    config = peft.LoraConfig(init_lora_weights=False, **{"lora_alpha": 24} | settings)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return folder
