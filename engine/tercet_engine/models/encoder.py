"""An embedder or a reranker on our own layers. Its inputs are packed, one span each, unpadded."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Protocol, TypeAlias

import torch

from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.models.architecture import Architecture, Hidden
from tercet_engine.models.builder import Builder
from tercet_engine.models.heads import Dense, Head
from tercet_engine.models.layers.embedding import Embedding
from tercet_engine.models.projections import CheckpointLoader
from tercet_engine.models.shard import UNSHARDED
from tercet_engine.models.step import Rows, Step
from tercet_kernels.interface import Backend, EncoderOperations

Inputs: TypeAlias = Sequence[Sequence[int]]
"""A value for each token of each input."""


class PackedTokens(NamedTuple):
    """The fields of a `Batch` that say what its rows are."""

    token_ids: Sequence[int]
    embeddings: torch.Tensor | None = None


class InputLayer(Protocol):
    def pack(self, inputs: Inputs, token_types: Inputs, *, reverse: bool) -> PackedTokens:
        """`token_types` may be empty. `reverse` is only for a `reversible` architecture."""

    def __call__(self, step: Step) -> Rows: ...


@dataclass(frozen=True, kw_only=True)
class EncoderArchitecture:
    body: Architecture
    input_layer: Callable[[Builder], InputLayer]
    classifier: Callable[[Builder], Head]
    """Reads the head of its `ForSequenceClassification` class."""
    prefix: str = "model"
    """What the tensors' names begin with in a checkpoint that has a head."""
    layers_module: str = "layers"
    token_types: int = 0
    reversible: bool = False
    """Whether an input's rows may come last to first: only their embeddings have a position."""
    skipped_padding: int | None = None
    """A causal classifier scores the last token that is not this one."""


class TokenEmbeddings:
    """The input layer of a model that has RoPE."""

    def __init__(self, root: Builder, module: str = "embed_tokens") -> None:
        self._table, self._scale = Embedding(root, module, root.hidden), root.arch.embedding_scale

    def pack(self, inputs: Inputs, token_types: Inputs, *, reverse: bool) -> PackedTokens:
        return PackedTokens([*chain.from_iterable(inputs)])

    def __call__(self, step: Step) -> Rows:
        return self._table(step, self._scale)


class EncoderModel:
    """If `last_rows`, it gives only the state of each span's last row, and skips what it can."""

    def __init__(self, arch: EncoderArchitecture, root: Builder, *, last_rows: bool) -> None:
        self.input_layer, self._last_rows = arch.input_layer(root), last_rows
        self._layers = [
            layer.load(root.at(f"{arch.layers_module}.{index}"))
            for index, layer in enumerate(arch.body.layers)
        ]
        self._final_norm = arch.body.final_norm.load(root)
        self._inputs = root.inputs

    def forward(self, ops: EncoderOperations[Rows]) -> Rows:
        """The last hidden states."""
        step = Step(ops, (), UNSHARDED, has_adapters=False)
        hidden = Hidden(self.input_layer(step))
        step.inputs = {key: compute(step, hidden.residual) for key, compute in self._inputs.items()}
        for number, layer in enumerate(self._layers, 1):
            step.writes_last_cache = self._last_rows and number == len(self._layers)
            hidden = layer(step, hidden)
        return self._final_norm(step, hidden)


def encoder_builder(arch: EncoderArchitecture, weights: Weights, backend: Backend) -> Builder:
    """It takes the names that transformers' base model has, with the head's beside them."""

    def rename(name: str) -> str:
        name = re.sub(r"LayerNorm\.gamma$", "LayerNorm.weight", name)  # as TensorFlow had them
        return re.sub(r"LayerNorm\.beta$", "LayerNorm.bias", name).removeprefix(f"{arch.prefix}.")

    renamed = weights.renamed(rename)
    loader = CheckpointLoader(weights=renamed, names=arch.body.names, backend=backend)
    return Builder(arch.body, loader, UNSHARDED, arch.body.max_positions)


def read_dense(root: Builder, module: str, outputs: int, *, biased: bool = True) -> Dense:
    bias = root.tensor(f"{module}.bias", outputs) if biased else None
    return Dense(root.tensor(f"{module}.weight", outputs, root.hidden), bias)


def logit_head(root: Builder, token_ids: Sequence[int]) -> Head:
    """The first token's logit, less the second's if there is one."""
    is_tied = root.arch.tied_embeddings and not root.has("lm_head.weight")
    module = "embed_tokens" if is_tied else "lm_head"
    rows = read_dense(root, module, root.arch.vocabulary, biased=False).weight[[*token_ids]].float()
    return Head(["lasttoken"], [Dense(rows[:1] - rows[1:].sum(0))])
