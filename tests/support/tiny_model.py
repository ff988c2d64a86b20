"""Writes a tiny Llama with random weights and its own tokenizer. It needs no download."""

import json
from pathlib import Path
from typing import Any

import tokenizers
import torch
from safetensors.torch import save_file

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_WORDS = "the quick brown fox jumps over a lazy dog while seven wizards brew tea for every user"


def write_tiny_model(folder: Path, seed: int = 0, **settings: Any) -> Path:
    """`settings` go into config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": "bfloat16",
        "vocab_size": write_tiny_tokenizer(folder),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **settings,
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(_weights(config, seed), folder / "model.safetensors", {"format": "pt"})
    return folder


def write_tiny_tokenizer(folder: Path) -> int:
    """Returns the size of its vocabulary."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=SPECIAL_TOKENS, initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([_WORDS], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer.get_vocab_size()


def _weights(config: dict[str, Any], seed: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    weights = {}

    def add(name: str, *shape: int, spread: float, mean: float = 0) -> None:
        weights[name] = (torch.randn(shape, generator=generator) * spread + mean).bfloat16()

    def linear(name: str, outputs: int, inputs: int, biased: bool | None, gain: float = 1) -> None:
        add(f"{name}.weight", outputs, inputs, spread=gain * inputs**-0.5)
        if biased:
            add(f"{name}.bias", outputs, spread=0.5)

    add("model.embed_tokens.weight", config["vocab_size"], hidden, spread=0.3)
    add("model.norm.weight", hidden, spread=0.2, mean=1)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], hidden, False, gain=2)
    in_attention, in_mlp = config.get("attention_bias"), config.get("mlp_bias")
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        add(f"{layer}.input_layernorm.weight", hidden, spread=0.2, mean=1)
        add(f"{layer}.post_attention_layernorm.weight", hidden, spread=0.2, mean=1)
        # With the usual small weights attention is nearly uniform, which hides position bugs.
        linear(f"{layer}.self_attn.q_proj", queries, hidden, in_attention, gain=1.5)
        linear(f"{layer}.self_attn.k_proj", keys, hidden, in_attention, gain=1.5)
        linear(f"{layer}.self_attn.v_proj", keys, hidden, in_attention)
        linear(f"{layer}.self_attn.o_proj", hidden, queries, in_attention)
        linear(f"{layer}.mlp.gate_proj", inner, hidden, in_mlp)
        linear(f"{layer}.mlp.up_proj", inner, hidden, in_mlp)
        linear(f"{layer}.mlp.down_proj", hidden, inner, in_mlp)
    return weights
