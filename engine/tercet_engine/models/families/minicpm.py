"""MiniCPM5-MoE: DeepSeek's experts, with Qwen3.5's gated attention."""

from typing import Any

from tercet_engine.models.architecture import Architecture
from tercet_engine.models.families.common import attention, biases
from tercet_engine.models.families.deepseek import with_experts


def minicpm5_moe(config: Any) -> Architecture:
    sparse = [kind == "sparse" for kind in config.mlp_layer_types]
    return with_experts(config, attention(config, output_gate=True, **biases(config)), sparse)
