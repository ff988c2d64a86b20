"""Writes a checkpoint with a published model's shape and seeded random bfloat16 weights.

It has another model's tokenizer, and keeps the published vocabulary size so that the LM head costs
what it should. Its LM head favours whole words, so that a reply tokenizes as it was sampled, and
every server can cache it.
"""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.support.tiny_model import write_tiny_tokenizer

_QWEN3_5 = {
    "vocab_size": 248_320,
    "max_position_embeddings": 262_144,
    "full_attention_interval": 4,
    "mtp_num_hidden_layers": 1,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3.5-0.8b": {
        **_QWEN3_5,
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    # Qwen3.5-35B-A3B, cut to 8 GB: 12 of its 40 layers, and 64 of its 256 experts. With fewer
    # layers and all the experts, a step would spend most of its time in the LM head.
    "qwen3.5-moe": {
        **_QWEN3_5,
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 12,
        "hidden_size": 2048,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_attention_heads": 16,
        "linear_num_value_heads": 32,
        "tie_word_embeddings": False,
    },
    "gemma3-1b": {
        "model_type": "gemma3_text",
        "vocab_size": 262_144,
        "max_position_embeddings": 32_768,
        "num_hidden_layers": 26,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "sliding_window": 512,
        "sliding_window_pattern": 6,
        "tie_word_embeddings": True,
    },
}
_SHARD_BYTES = 2**30


def write_shape(
    folder: Path, settings: Mapping[str, Any], tokenizer_from: str | None = None, seed: int = 0
) -> Path:
    """With no `tokenizer_from`, it gets the tiny model's tokenizer, which needs no download."""
    folder.mkdir(parents=True, exist_ok=True)
    if tokenizer_from is None:
        write_tiny_tokenizer(folder)
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_from or folder)
    tokenizer.save_pretrained(folder)
    special = {f"{k}_token_id": getattr(tokenizer, f"{k}_token_id") for k in ("bos", "eos", "pad")}
    config = AutoConfig.for_model(**{"vocab_size": len(tokenizer), **special, **settings})
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    config.architectures, config.dtype = [type(model).__name__], torch.bfloat16
    config.save_pretrained(folder)

    files: dict[str, str] = {}
    for number, shard in enumerate(_shards(model, _word_ids(tokenizer), seed), 1):
        save_file(shard, folder / (file := f"model-{number:05}.safetensors"), {"format": "pt"})
        files |= dict.fromkeys(shard, file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def _word_ids(tokenizer: Any) -> list[int]:
    """The tokens that are a space and a word. Any run of them survives decoding and encoding."""
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    encoded = tokenizer(texts, add_special_tokens=False)["input_ids"]
    return [
        token
        for token, text in enumerate(texts)
        if re.fullmatch(" [A-Za-z]+", text) and encoded[token] == [token]
    ]


def _shards(model: Any, words: list[int], seed: int) -> Iterator[dict[str, torch.Tensor]]:
    generator = torch.Generator().manual_seed(seed)
    shard: dict[str, torch.Tensor] = {}
    for name, parameter in *model.named_parameters(), *_mtp_parameters(model):
        if sum(tensor.nbytes for tensor in shard.values()) > _SHARD_BYTES:
            yield shard
            shard = {}
        mean, spread = _distribution(name, parameter.shape)
        weight = torch.empty_like(parameter, device="cpu").normal_(
            mean, spread, generator=generator
        )
        if parameter is model.lm_head.weight:
            # Only words reach the top k. As with a trained model, a reply then has text for every
            # token, and the next turn's prompt repeats its tokens, for a prefix cache to find.
            weight /= 16
            weight[words] *= 16
        shard[name] = weight
    yield shard


def _mtp_parameters(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Qwen3.5's multi-token head, which transformers' model leaves out."""
    if getattr(model.config, "mtp_num_hidden_layers", 0):
        size = model.config.hidden_size
        yield from model.model.layers[-1].named_parameters("mtp.layers.0")
        yield "mtp.fc.weight", model.model.norm.weight.new_empty(size, 2 * size)
        for norm in "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm":
            yield f"mtp.{norm}.weight", model.model.norm.weight


def _distribution(name: str, shape: torch.Size) -> tuple[float, float]:
    """A tensor's mean and standard deviation."""
    if len(shape) > 1:
        return 0, shape[-1] ** -0.5
    if name.endswith("A_log"):
        return -4, 1  # a slow decay, so that a wrong recurrent state changes the reply
    # These families store a norm's scale less 1, except in the delta rule's gated norm.
    return float(name.endswith("linear_attn.norm.weight")), 0.1
