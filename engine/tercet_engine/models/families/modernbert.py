"""ModernBERT: a decoder's RoPE, gated MLP and windows, with LayerNorm, and looking both ways."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tercet_engine.models.architecture import Hidden, LayerForward
from tercet_engine.models.builder import Builder
from tercet_engine.models.encoder import EncoderArchitecture, TokenEmbeddings, read_dense
from tercet_engine.models.families.common import ACTIVATIONS, architecture, rope
from tercet_engine.models.heads import Head, LayerNorm
from tercet_engine.models.layers.mlp import MLP
from tercet_engine.models.layers.span_attention import SpanAttention
from tercet_engine.models.step import Rows, Step

_NAMES = {
    "self_attn": "attn",
    "qkv_proj": "Wqkv",
    "o_proj": "Wo",
    "gate_up_proj": "Wi",
    "down_proj": "Wo",
}


def modernbert(config: Any) -> EncoderArchitecture | None:
    heads, biased = config.num_attention_heads, config.norm_bias
    if not {config.hidden_activation, config.classifier_activation} <= set(ACTIVATIONS):
        return None
    if config.hidden_size % (2 * heads) or getattr(config, "is_causal", False):
        return None
    head_dim, activation = config.hidden_size // heads, ACTIVATIONS[config.hidden_activation]
    mlp, layers = MLP(config.intermediate_size, activation, config.mlp_bias, fused=True), []
    for index in range(config.num_hidden_layers):
        kind = config.layer_types[index]
        mixer = SpanAttention(
            heads=heads,
            kv_heads=heads,
            rope=rope(config, head_dim, kind),
            scale=head_dim**-0.5,
            window=config.sliding_window + 1 if kind == "sliding_attention" else None,
            stored_as="fused",
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            causal=False,
        )
        layers.append(_Layer(mixer, mlp, biased, is_first=not index))
    parts = {"final_norm": _FinalNorm(biased), "norm_eps": config.norm_eps, "names": _NAMES}
    return EncoderArchitecture(
        body=architecture(config, layers, **parts),
        input_layer=partial(_Embeddings, biased=biased),
        classifier=partial(_classifier, config=config),
    )


class _Embeddings(TokenEmbeddings):
    def __init__(self, root: Builder, biased: bool) -> None:
        super().__init__(root, "embeddings.tok_embeddings")
        self._norm = root.layer_norm("embeddings.norm", biased=biased)

    def __call__(self, step: Step) -> Rows:
        return self._norm(step, super().__call__(step))


@dataclass(frozen=True)
class _Layer:
    mixer: SpanAttention
    mlp: MLP
    norm_bias: bool
    is_first: bool
    """Its input has just been through the embeddings' norm, so it has none of its own."""

    def load(self, layer: Builder) -> LayerForward:
        norm = partial(layer.layer_norm, biased=self.norm_bias)
        before_mixer, before_mlp = None if self.is_first else norm("attn_norm"), norm("mlp_norm")
        (mix, project), mlp = self.mixer.load(layer), self.mlp.load(layer)

        def forward(step: Step, hidden: Hidden) -> Hidden:
            x = hidden.total(step)
            y, x = step.after_mixing(mix(step, before_mixer(step, x) if before_mixer else x), x)
            x = step.ops.add(x, project(step, y))
            return Hidden(x, mlp(step, before_mlp(step, x)))

        return forward


@dataclass(frozen=True)
class _FinalNorm:
    biased: bool

    def load(self, model: Builder) -> Callable[[Step, Hidden], Rows]:
        norm = model.layer_norm("final_norm", biased=self.biased)
        return lambda step, hidden: norm(step, hidden.total(step))


def _classifier(root: Builder, config: Any) -> Head:
    dense = read_dense(root, "head.dense", root.hidden, biased=config.classifier_bias)
    bias = root.tensor("head.norm.bias", root.hidden) if config.norm_bias else None
    layers = (
        dense._replace(activation=ACTIVATIONS[config.classifier_activation]),
        LayerNorm(root.tensor("head.norm.weight", root.hidden), bias, config.norm_eps),
        read_dense(root, "classifier", 1),
    )
    return Head([config.classifier_pooling], layers)
