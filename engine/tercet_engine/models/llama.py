"""The Llama family: its config and its weight names, translated for our decoder."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tercet_engine.errors import LoadError, one_line
from tercet_engine.models.decoder import TABLE_BITS, Architecture, Decoder, Layer
from tercet_engine.models.weights import Weights
from tercet_kernels.interface import Backend, Matrix
from tercet_kernels.quantized import quantize

# The other kinds change their frequencies as a sequence grows, which would spoil cached keys.
_FIXED_ROPE_SCALINGS = ("linear", "llama3", "yarn")


def read_architecture(settings: Mapping[str, Any]) -> Architecture:
    """Translate a `config.json`, or say what in it we cannot compute."""
    if (kind := settings.get("model_type")) != "llama":
        raise LoadError(f"the model type {kind!r} is not supported; only 'llama' is")
    if quantization := settings.get("quantization_config"):
        method = quantization.get("quant_method", "unknown")
        raise LoadError(f"quantized checkpoints ({method}) are not supported")
    try:
        config: Any = LlamaConfig.from_dict(dict(settings))
    except Exception as error:
        raise LoadError(f"config.json is not valid: {' '.join(str(error).split())}") from error
    if config.hidden_act != "silu":
        raise LoadError(f"the activation {config.hidden_act!r} is not supported; only 'silu' is")
    if config.head_dim % 2 or config.num_attention_heads % config.num_key_value_heads:
        raise LoadError("config.json needs an even head_dim, and key heads that divide the heads")
    frequencies, magnitude = _rope(config)
    return Architecture(
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        max_positions=config.max_position_embeddings,
        norm_eps=config.rms_norm_eps,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        tied_embeddings=config.tie_word_embeddings,
        rope_frequencies=frequencies,
        rope_magnitude=magnitude,
    )


def _rope(config: Any) -> tuple[torch.Tensor, float]:
    kind = config.rope_parameters["rope_type"]
    if kind == "default":
        exponents = torch.arange(0, config.head_dim, 2).float() / config.head_dim
        return 1.0 / config.rope_parameters["rope_theta"] ** exponents, 1.0
    if kind not in _FIXED_ROPE_SCALINGS:
        raise LoadError(f"RoPE scaling of type {kind!r} is not supported")
    try:
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config)
    except (KeyError, TypeError, ValueError) as error:
        raise LoadError(f"config.json has invalid RoPE settings: {one_line(error)}") from error
    return frequencies, magnitude


def load_decoder(
    shape: Architecture, weights: Weights, backend: Backend, context: int, bits: int | None = None
) -> Decoder:
    """Copy the weights into the back end a matrix at a time, rounded to `bits` if that is given."""
    hidden, inner = shape.hidden, shape.intermediate
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim

    def norm(name: str) -> torch.Tensor:
        return backend.constant(weights.read(f"{name}.weight", hidden))

    def matrix(prefix: str, inputs: int, biased: bool = False, **outputs: int) -> Matrix:
        """The named projections, stacked so that one product computes them all."""
        names = [(f"{prefix}{name}", size) for name, size in outputs.items()]
        parts = [weights.read(f"{name}.weight", size, inputs) for name, size in names]
        biases = [weights.read(f"{name}.bias", size) for name, size in names if biased]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        bias = torch.cat(biases) if biased else None
        if bits is None:
            return backend.matrix(weight, bias)
        its_bits = TABLE_BITS if outputs.keys() & {"embed_tokens", "lm_head"} else bits
        return backend.matrix(quantize(weight, its_bits, backend.device), bias)

    def layer(prefix: str) -> Layer:
        attention, mlp = f"{prefix}.self_attn.", f"{prefix}.mlp."
        return Layer(
            attention_norm=norm(f"{prefix}.input_layernorm"),
            qkv=matrix(
                attention, hidden, shape.attention_bias, q_proj=queries, k_proj=keys, v_proj=keys
            ),
            attention_output=matrix(attention, queries, shape.attention_bias, o_proj=hidden),
            mlp_norm=norm(f"{prefix}.post_attention_layernorm"),
            gate_up=matrix(mlp, hidden, shape.mlp_bias, gate_proj=inner, up_proj=inner),
            down=matrix(mlp, inner, shape.mlp_bias, down_proj=hidden),
        )

    # A tied table is stored once, under either name.
    if shape.tied_embeddings and "model.embed_tokens.weight" not in weights:
        embeddings = matrix("", hidden, lm_head=shape.vocabulary)
    else:
        embeddings = matrix("model.", hidden, embed_tokens=shape.vocabulary)
    return Decoder(
        architecture=shape,
        embeddings=embeddings,
        layers=[layer(f"model.layers.{index}") for index in range(shape.layers)],
        final_norm=norm("model.norm"),
        head=embeddings if shape.tied_embeddings else matrix("", hidden, lm_head=shape.vocabulary),
        rotations=backend.constant(shape.rotations(context)),
    )
