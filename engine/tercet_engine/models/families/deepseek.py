"""DeepSeek-V3: latent attention, and experts that are chosen by group, beside a shared one."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

from tercet_engine.models.architecture import Architecture, Mixer
from tercet_engine.models.families.common import architecture, experts, rope
from tercet_engine.models.layers.latent_attention import LatentAttention
from tercet_engine.models.layers.mlp import MLP
from tercet_engine.models.layers.moe import MoE
from tercet_engine.models.layers.residual import Layer
from tercet_engine.types.errors import LoadError
from tercet_kernels.interface import Routing


def deepseek_v3(config: Any) -> Architecture:
    return with_experts(config, latent_attention(config))


def latent_attention(config: Any) -> LatentAttention:
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    yarn = config.rope_parameters
    if yarn["rope_type"] != "default" and yarn.get("mscale_all_dim") and yarn["factor"] > 1:
        scale *= (1 + 0.1 * yarn["mscale_all_dim"] * math.log(yarn["factor"])) ** 2
    return LatentAttention(
        heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        kv_rank=config.kv_lora_rank,
        nope_dim=config.qk_nope_head_dim,
        value_dim=config.v_head_dim,
        rope=replace(rope(config, config.qk_rope_head_dim), interleaved=config.rope_interleave),
        scale=scale,
        biased=config.attention_bias,
    )


def with_experts(
    config: Any,
    mixer: Mixer,
    sparse: Iterable[bool] | None = None,
    scoring: Literal["softmax", "sigmoid"] = "sigmoid",
) -> Architecture:
    """`sparse` says of each layer whether it has experts. By default, all but the first few do."""
    if sparse is None:
        sparse = [at >= config.first_k_dense_replace for at in range(config.num_hidden_layers)]
    total, top_k = config.n_routed_experts, config.num_experts_per_tok
    shared = config.moe_intermediate_size * config.n_shared_experts
    moe = MoE(
        experts=experts(total, top_k, config.moe_intermediate_size),
        routing=grouped_routing(config, scoring),
        choice_bias="gate.e_score_correction_bias" if scoring == "sigmoid" else "",
        routed_scale=config.routed_scaling_factor,
        shared=MLP(shared, module="shared_experts") if shared else None,
    )
    layers = (Layer(mixer, moe if has else MLP(config.intermediate_size)) for has in sparse)
    heads = getattr(config, "num_nextn_predict_layers", 0)
    return architecture(config, layers, mtp_layers=heads, mtp_layer=Layer(mixer, moe))


def grouped_routing(config: Any, scoring: Literal["softmax", "sigmoid"]) -> Routing:
    total, top_k, groups = config.n_routed_experts, config.num_experts_per_tok, config.n_group
    if total % groups or not top_k <= total // groups * config.topk_group <= total:
        raise LoadError("n_group and topk_group in config.json do not fit the experts")
    return Routing(top_k, config.norm_topk_prob, scoring, None, groups, config.topk_group)
