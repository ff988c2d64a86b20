"""transformers' names for a GGUF file's tensors, without their `.weight` or `.bias`."""

import re

_TOP = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "token_embd_norm": "model.norm",  # LFM2's final norm
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "cls.output": "score",
}
_PROJECTIONS = "gate", "up", "down", "gate_up"
_IN_LAYERS = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "attn_sinks.weight": "self_attn.sinks",
    # Latent attention.
    **{f"attn_{p}": f"self_attn.{p}_proj" for p in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
    **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    # A family has one of these two, unless it is listed below.
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in _PROJECTIONS},
    **{f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in _PROJECTIONS},
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in _PROJECTIONS},
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
    # A multi-token head.
    **{f"nextn.{part}": part for part in ("enorm", "hnorm", "eh_proj")},
    "nextn.shared_head_norm": "shared_head.norm",
}
_DELTA_NET = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate": "linear_attn.in_proj_qkv_z",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta_alpha": "linear_attn.in_proj_b_a",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in _PROJECTIONS},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_GEMMA = {
    "ffn_norm": "pre_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm{n}": f"post_feedforward_layernorm{n}" for n in ("", "_1", "_2")},
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    **{f"ffn_{part}_exps": f"experts.{part}_proj" for part in _PROJECTIONS},
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
_FUSED_MLP = {"ffn_up": "mlp.gate_up_proj"}
_GLM4 = {"post_attention_norm": "post_self_attn_layernorm", "post_ffw_norm": "post_mlp_layernorm"}
# The encoders' tables have the names outside their layers too.
_BERT_EMBEDDINGS = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
}
_BERT = _BERT_EMBEDDINGS | {
    "position_embd": "embeddings.position_embeddings",
    "cls": "pooler.dense",
    "cls.output": "classifier",
    **{f"attn_{part[0]}": f"attention.self.{part}" for part in ("query", "key", "value")},
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
_NOMIC_BERT = _BERT_EMBEDDINGS | {
    "attn_output_norm": "post_attention_layernorm",
    "layer_output_norm": "post_mlp_layernorm",
}
_MODERNBERT = {
    "token_embd": "embeddings.tok_embeddings",
    "token_embd_norm": "embeddings.norm",
    "output_norm": "final_norm",
    "cls": "head.dense",
    "cls.norm": "head.norm",
    "cls.output": "classifier",
    "attn_norm": "attn_norm",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.Wo",
    "ffn_norm": "mlp_norm",
    "ffn_up": "mlp.Wi",
    "ffn_down": "mlp.Wo",
}
_BY_ARCHITECTURE = {
    **dict.fromkeys(["qwen3next", "qwen35", "qwen35moe"], _DELTA_NET),
    **dict.fromkeys(["gemma3", "gemma4", "gemma-embedding"], _GEMMA),
    **dict.fromkeys(["phi3", "chatglm"], _FUSED_MLP),
    "glm4": _FUSED_MLP | _GLM4,
    "bert": _BERT,
    "nomic-bert": _NOMIC_BERT,
    "modern-bert": _MODERNBERT,
}


def transformers_name(architecture: str, name: str) -> str:
    """Llama's, where a family has another. A name that is not known stays as it is."""
    prefix, table = "", _TOP
    if layer := re.match(r"blk\.(\d+)\.", name):
        layers = "encoder.layer" if architecture == "bert" else "model.layers"
        prefix, name, table = f"{layers}.{layer[1]}.", name[layer.end() :], _IN_LAYERS
    table = table | _BY_ARCHITECTURE.get(architecture, {})
    module, dot, kind = name.rpartition(".")
    return prefix + (table.get(name) or table.get(module, module) + dot + kind)
