"""Llama, and the families that differ from it in a setting or two."""

from dataclasses import replace
from typing import Any

from tercet_engine.models.architecture import Architecture
from tercet_engine.models.families.common import architecture, attention, attention_layers, biases
from tercet_engine.models.layers.mlp import MLP
from tercet_engine.models.layers.residual import Layer
from tercet_engine.models.layers.rope import Rope


def llama(config: Any) -> Architecture:
    mlp = MLP(config.intermediate_size, biased=config.mlp_bias)
    layer = Layer(attention(config, **biases(config)), mlp)
    return architecture(config, [layer] * config.num_hidden_layers)


def smollm3(config: Any) -> Architecture:
    """Some layers have no RoPE. Despite its name, `no_rope_layers` has 1 for those that do."""
    mlp, layers = MLP(config.intermediate_size, biased=config.mlp_bias), []
    for index, mixer in enumerate(attention_layers(config, **biases(config))):
        rope = mixer.rope if config.no_rope_layers[index] else Rope(mixer.rope.head_dim, ())
        layers.append(Layer(replace(mixer, rope=rope), mlp))
    return architecture(config, layers)


def granite(config: Any) -> Architecture:
    mixer = attention(config, scale=config.attention_multiplier, **biases(config))
    mlp = MLP(config.intermediate_size, biased=config.mlp_bias)
    layer = Layer(mixer, mlp, residual_scale=config.residual_multiplier)
    return architecture(
        config,
        [layer] * config.num_hidden_layers,
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def phi3(config: Any) -> Architecture:
    mixers = attention_layers(config, stored_as="fused")
    mlp = MLP(config.intermediate_size, fused=True)
    return architecture(config, (Layer(mixer, mlp) for mixer in mixers))
