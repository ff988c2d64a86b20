"""Suggests the setting that was meant, for a name that is not one."""

from collections.abc import Collection
from difflib import get_close_matches

FROM_VLLM = {
    "max_model_len": "max_context",
    "max_num_seqs": "max_running",
    "max_num_batched_tokens": "step_tokens",
    "tensor_parallel_size": "tp",
    "data_parallel_size": "replicas",
    "served_model_name": "served_name",
    "quantization": "quantize",
    "gpu_memory_utilization": "kv_cache_tokens",
    "kv_cache_memory_bytes": "kv_cache_tokens",
    "enable_lora": "lora",
    "lora_modules": "lora",
    "speculative_config": "draft_model",
    "enable_auto_tool_choice": "chat_format",
    "tool_call_parser": "chat_format",
    "reasoning_parser": "chat_format",
    "async_scheduling": "overlap",
    "allowed_origins": "allow_origin",
    "allowed_media_domains": "allow_image_urls",
    "distributed_executor_backend": "ray",
}
"""vLLM's names, each with our nearest setting."""


def nearest(name: str, known: Collection[str], cutoff: float = 0.6) -> str | None:
    if FROM_VLLM.get(name) in known:
        return FROM_VLLM[name]
    return next(iter(get_close_matches(name.lower(), known, 1, cutoff)), None)
