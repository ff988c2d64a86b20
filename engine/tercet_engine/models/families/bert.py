"""BERT and RoBERTa: learned positions, and a LayerNorm after each addition to the residual."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tercet_engine.models.architecture import Architecture, Hidden, LayerForward
from tercet_engine.models.builder import Builder
from tercet_engine.models.encoder import EncoderArchitecture, Inputs, PackedTokens, read_dense
from tercet_engine.models.families.common import ACTIVATIONS
from tercet_engine.models.heads import Head
from tercet_engine.models.step import Rows, Step
from tercet_kernels.interface import Function


def bert(config: Any) -> EncoderArchitecture | None:
    return _architecture(config, "bert", None, ("pooler.dense", "classifier"))


def roberta(config: Any) -> EncoderArchitecture | None:
    if (padding := config.pad_token_id) is None:
        return None
    return _architecture(config, "roberta", padding, ("classifier.dense", "classifier.out_proj"))


def _architecture(
    config: Any, prefix: str, padding: int | None, head: tuple[str, str]
) -> EncoderArchitecture | None:
    activation = ACTIVATIONS.get(config.hidden_act)
    has_positions = getattr(config, "position_embedding_type", None) in (None, "absolute")
    is_causal = config.is_decoder or getattr(config, "is_causal", False)
    if not (activation and has_positions) or is_causal or config.add_cross_attention:
        return None
    if config.hidden_size % config.num_attention_heads or config.type_vocab_size < 1:
        return None
    layer = _Layer(config.num_attention_heads, config.intermediate_size, activation)
    positions, types = config.max_position_embeddings, config.type_vocab_size
    body = Architecture(
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        max_positions=positions if padding is None else positions - padding - 1,
        layers=[layer] * config.num_hidden_layers,
        final_norm=_NoNorm(),
        tied_embeddings=False,
        norm_eps=config.layer_norm_eps,
    )
    return EncoderArchitecture(
        body=body,
        input_layer=partial(_Embeddings, positions=positions, types=types, padding=padding),
        classifier=partial(_classifier, modules=head),
        prefix=prefix,
        layers_module="encoder.layer",
        token_types=types,
        reversible=True,
    )


class _Embeddings:
    """A batch has one id for each row, so the host sums the three tables' rows.

    RoBERTa counts positions from after `padding`, which is also the position of that token.
    """

    def __init__(self, root: Builder, positions: int, types: int, padding: int | None) -> None:
        here, self._padding, self._width = root.at("embeddings"), padding, root.hidden

        def table(name: str, rows: int) -> NDArray[np.float32]:
            stored = here.tensor(f"{name}_embeddings.weight", rows, root.hidden)
            return stored.to(torch.float32, copy=True).numpy()

        self._words = table("word", root.arch.vocabulary)
        self._positions, self._types = table("position", positions), table("token_type", types)
        self._norm = here.layer_norm("LayerNorm")

    def pack(self, inputs: Inputs, token_types: Inputs, *, reverse: bool) -> PackedTokens:
        # In numpy, as PyTorch's threads would go on spinning while ours compute.
        lengths = np.array([*map(len, inputs)])
        ids = np.fromiter(chain.from_iterable(inputs), np.intp)
        rows, starts = np.arange(len(ids)), (lengths.cumsum() - lengths).repeat(lengths)
        positions = offsets = rows - starts
        if self._padding is not None:
            counted = ids != self._padding
            totals = counted.cumsum()
            positions = (totals - (totals - counted)[starts]) * counted + self._padding
        embeddings = self._words[ids]
        types = np.fromiter(chain.from_iterable(token_types), np.intp) if token_types else 0
        embeddings += self._types[types]
        embeddings += self._positions[positions]
        order = starts + lengths.repeat(lengths) - 1 - offsets if reverse else rows
        return PackedTokens((-1 - order).tolist(), torch.from_numpy(embeddings))

    def __call__(self, step: Step) -> Rows:
        return self._norm(step, step.ops.input_features(0, self._width))


@dataclass(frozen=True)
class _Layer:
    heads: int
    intermediate: int
    activation: Function

    def load(self, layer: Builder) -> LayerForward:
        width, head_dim = layer.hidden, layer.hidden // self.heads
        parts = {f"attention.self.{part}": width for part in ("query", "key", "value")}
        qkv = layer.linear(parts, width, biased=True)
        project = layer.output("attention.output.dense", width, biased=True)
        after_attention = layer.layer_norm("attention.output.LayerNorm")
        up = layer.linear({"intermediate.dense": self.intermediate}, width, biased=True)
        down = layer.output("output.dense", self.intermediate, biased=True)
        after_mlp = layer.layer_norm("output.LayerNorm")

        def forward(step: Step, hidden: Hidden) -> Hidden:
            ops, x = step.encoder_ops, hidden.residual
            queries, keys, values = ops.split(qkv(step, x), width, width, width)
            y = ops.span_attention(queries, keys, values, head_dim, head_dim**-0.5)
            y, x = step.after_mixing(y, x)
            x = after_attention(step, ops.add(project(step, y), x))
            y = down(step, ops.activate(up(step, x), self.activation))
            return Hidden(after_mlp(step, ops.add(y, x)))

        return forward


class _NoNorm:
    def load(self, model: Builder) -> Callable[[Step, Hidden], Rows]:
        return lambda step, hidden: hidden.residual


def _classifier(root: Builder, modules: tuple[str, str]) -> Head:
    pooler = read_dense(root, modules[0], root.hidden)._replace(activation="tanh")
    return Head(["cls"], [pooler, read_dense(root, modules[1], 1)])
