"""Tiny random checkpoints of every family, written by transformers itself."""

import json
import re

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support.tiny_model import write_tiny_model

# transformers has the class, and lists it only for images.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.setdefault("mistral4", "Mistral4ForCausalLM")

SIZES = {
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
LLAMA_LIKE = {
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
_YARN = {
    "rope_type": "yarn",
    "factor": 8.0,
    "original_max_position_embeddings": 64,
    "rope_theta": 1e4,
}
_DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}
_SHARED_EXPERT = {**_EXPERTS, "shared_expert_intermediate_size": 32}
_QWEN4 = {
    **_DELTA_NET,
    "hc_count": 3,
    "hc_lowrank": 20,
    "indexer_n_heads": 16,  # with few, several groups tie at a score of 0
    "indexer_head_dim": 16,
    "indexer_budget": 48,
}
_GEMMA = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 20,
    "final_logit_softcapping": 4.0,
}
_GROUPED_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
    "first_k_dense_replace": 1,
}
_LATENT = {
    **_GROUPED_EXPERTS,
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 40,
}
_MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 12, "n_groups": 4, "ssm_state_size": 16}
BEYOND_LLAMA = {
    "smollm3": {"no_rope_layers": [0, 1]},
    "granite": {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.4,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.0,
    },
    "ministral3": {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.7}},
    "mixtral": {"num_local_experts": 4, "sliding_window": 40},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _SHARED_EXPERT | {"num_experts": 4},
    "qwen3_next": _DELTA_NET | _SHARED_EXPERT | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "qwen4_text": _QWEN4 | {"output_gate_type": "sigmoid"},
    "qwen4_moe_text": _QWEN4
    | _SHARED_EXPERT
    | {
        "indexer_compress_ratio": 3,
        "ple_layer_ids": [1, 3],
        "ple_embed_dim": 32,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 100,
        "split_ngram_parts": 4,
        "eos_token_id": 41,  # the tests' prompt has it
    },
    "gemma3_text": _GEMMA | {"query_pre_attn_scalar": 200},
    "gemma4_text": _GEMMA
    | {
        "global_head_dim": 32,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 330,
    },
    "gemma4_text with experts": _GEMMA
    | {
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 48,
    },
    "gemma4_unified_text": _GEMMA
    | {"global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_oss": {
        "sliding_window": 5,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.0,
        "max_position_embeddings": 131072,
    },
    "lfm2": {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "conv_bias": True,
        "block_multiple_of": 40,
    },
    "lfm2 without attention": {"layer_types": ["conv", "conv"]},
    "lfm2_moe": _EXPERTS
    | {
        "layer_types": ["conv", "full_attention"],
        "num_dense_layers": 1,
        "routed_scaling_factor": 1.7,
    },
    "lfm3": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "conv", "full_attention"],
        "sliding_window": 20,
    },
    "minicpm5_moe": _GROUPED_EXPERTS,
    "mistral4": _LATENT
    | {
        "head_dim": 40,
        "q_lora_rank": 48,
        "rope_parameters": _YARN
        | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.7},
    },
    "nemotron_h": _MAMBA
    | {
        "hybrid_override_pattern": "M*-ME",
        "num_hidden_layers": 5,
        "moe_shared_expert_intermediate_size": 64,
        **_GROUPED_EXPERTS,
    },
    "nemotron_h with latent experts": _MAMBA
    | _GROUPED_EXPERTS
    | {
        "hybrid_override_pattern": "EM",
        "moe_shared_expert_intermediate_size": 64,
        "moe_latent_size": 32,
        "use_bias": True,
    },
    "glm4_moe": _GROUPED_EXPERTS | {"use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": _LATENT | {"q_lora_rank": None, "rope_interleave": False},
    "deepseek_v3": _LATENT
    | {
        "q_lora_rank": 48,
        "attention_bias": True,
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.5},
    },
}
FAMILIES = LLAMA_LIKE | BEYOND_LLAMA


def write_random(folder, kind, **settings):
    """Its norms and biases are random too, and its attention is sharp."""
    write_tiny_model(folder)  # for the tokenizer
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | settings))
    randomize(model).to(torch.bfloat16).save_pretrained(folder)
    return folder


def randomize(model):
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if tensor.ndim > 1:
            tensor.normal_(0, 0.3 if "embed" in name else 1.3 * tensor.shape[-1] ** -0.5)
            if name.endswith(
                ("mlp.gate.weight", "mixer.gate.weight", "router.weight", "router.proj.weight")
            ):
                tensor *= 6  # a sharp router, or rounding could change the top-k experts
        elif name.endswith("A_log"):
            tensor.normal_(-3, 1)  # so that the state lasts for many tokens
        else:
            tensor.normal_(0 if "bias" in name else 1, 0.3)
    return model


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


def filled(pattern, value):
    """For `rewrite`: the tensors whose names have this pattern get this value throughout."""
    return lambda stored: {
        name: torch.full_like(tensor, value) if re.search(pattern, name) else tensor
        for name, tensor in stored.items()
    }


def write_adapter(folder, model, seed, **settings):
    import peft  # `make gpu-check` may lack it

    torch.manual_seed(seed)
    config = peft.LoraConfig(init_lora_weights=False, **{"lora_alpha": 24} | settings)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return folder


def write_muse_glimmer(folder):
    """transformers has its LM head only beside a vision tower."""
    text = {**SIZES, **GROUPED, "sliding_window": 20, "post_norm_eps": 0.3, "qk_scale_factor": 2.0}
    text |= {"output_multiplier": 0.7, "final_logit_softcapping": 4.0}
    tower = {
        "num_hidden_layers": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 2,
    }
    sizes = {"out_hidden_size": 128, "projector_hidden_size": 32}
    config = AutoConfig.for_model("muse_glimmer", text_config=text, vision_config=tower, **sizes)
    model = write_tiny_model(folder)  # for the tokenizer
    torch.manual_seed(0)
    randomize(AutoModelForImageTextToText.from_config(config)).bfloat16().save_pretrained(model)
    return model
