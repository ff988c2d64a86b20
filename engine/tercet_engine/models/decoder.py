"""The decoder of every family: embeddings, the layers that the family chose, and the LM head."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from tercet_engine.checkpoints.adapters import Adapter
from tercet_engine.checkpoints.weights.safetensors import Weights, decoder_name
from tercet_engine.checkpoints.weights.unread import check_all_read
from tercet_engine.models.adapter_tables import EMBEDDINGS, HEAD, AdapterTables
from tercet_engine.models.architecture import Architecture, Hidden
from tercet_engine.models.builder import Builder
from tercet_engine.models.layers.embedding import Embedding
from tercet_engine.models.layers.per_layer_inputs import PerLayerEmbeddings
from tercet_engine.models.mtp_head import MtpHead
from tercet_engine.models.projections import CheckpointLoader, Matmul, MatrixCache
from tercet_engine.models.shard import UNSHARDED, Shard
from tercet_engine.models.step import Rows, Step
from tercet_engine.types.errors import LoadError
from tercet_kernels.caches import CacheSpec
from tercet_kernels.interface import Backend, Cache, Operations

_FINAL_NORM = "model.norm.weight"


class CausalLM(Protocol):
    """`Decoder`, or `FallbackModel`."""

    @property
    def cache_specs(self) -> Sequence[CacheSpec]: ...

    def forward(self, ops: Operations[Any], caches: Sequence[Cache]) -> Any:
        """The logits of the rows that sample."""


class Decoder:
    def __init__(self, root: Builder, tables: AdapterTables | None = None) -> None:
        """It has `tables`, which may be empty, if it has adapters."""
        self._arch = arch = root.arch
        self._shard, self._tables = root.shard, tables
        # First, so that little time is lost if the model has to be loaded again without it.
        self.mtp_head = MtpHead(root) if arch.mtp_module else None
        tied, screened = arch.tied_embeddings, _is_worth_screening(arch)
        module, _ = _table_modules(root)
        self._embedding = Embedding(root, module, arch.hidden, screened=tied and screened)
        # The largest matrices load first, while there is room for their temporaries.
        head = self._embedding if tied else Embedding(root, HEAD, arch.hidden, screened=screened)
        self._head = head.projection
        if tables and tables.heads:  # a screen leaves most logits out
            self._head = replace(self._head, matmuls=[Matmul(self._head.table)])
        self._ones = root.constant(torch.ones(arch.hidden)) if arch.normalizes_embeddings else None
        self._layers = []
        for index, layer in enumerate(arch.layers):
            caches_before = len(root.caches)
            self._layers.append(layer.load(root.at(f"model.layers.{index}")))
            if len(root.caches) > caches_before:
                self._last_to_cache = index
        self._final_norm = arch.final_norm.load(root.at("model"))
        self._inputs = root.inputs
        has_more_tables = any(isinstance(each, PerLayerEmbeddings) for each in root.inputs)
        if tables and tables.vocabulary > arch.vocabulary and has_more_tables:
            raise LoadError("an adapter cannot add tokens to a model with embeddings in its layers")
        self.cache_specs = root.caches

    def forward(self, ops: Operations[Rows], caches: Sequence[Cache]) -> Rows:
        """The logits of the rows that sample: `[sampled rows, vocabulary]`."""
        step = self._step(ops, caches)
        return self._logits(step, self._final_norm(step, self._run(step, self._last_to_cache)))

    def forward_keeping(self, ops: Operations[Rows], caches: Sequence[Cache], kept: Tensor) -> Rows:
        """The same, and it writes every row's hidden state to `kept`, for the multi-token head."""
        hidden = self._run(step := self._step(ops, caches), None)
        self._keep(step, hidden, normed := self._final_norm(step, hidden), kept)
        step.writes_last_cache = True
        return self._logits(step, *step.after_mixing(normed))

    def forward_mtp(
        self, ops: Operations[Rows], caches: Sequence[Cache], kept: Tensor, *, drafts: bool
    ) -> Rows:
        """Runs the head on `kept`. If it `drafts`, it gives logits and keeps its hidden states."""
        head, step = self.mtp_head, self._step(ops, caches)
        assert head is not None
        step.only_writes_caches, step.writes_last_cache = not drafts, True
        embeddings = self._embed(step)
        states = ops.host_call(embeddings, lambda rows: kept[: len(rows)], head.width)
        hidden = head(step, embeddings, states)
        if not drafts:
            return ops.split(embeddings, 1, self._arch.hidden - 1)[0]  # a program needs some result
        self._keep(step, hidden, normed := head.final_norm(step, hidden), kept)
        return self._logits(step, normed)

    def _step(self, ops: Operations[Rows], caches: Sequence[Cache]) -> Step:
        return Step(ops, caches, self._shard, has_adapters=self._tables is not None)

    def _embed(self, step: Step) -> Rows:
        embedding, scale = self._embedding, self._arch.embedding_scale
        if not (self._tables and self._tables.embeddings):
            return embedding(step, scale)
        # As a shard does, it then gives zeros for the tokens that it lacks.
        x = step.ops.embed(embedding.projection.table, scale, embedding.first_token or 0)
        return step.all_reduce(self._tables.embed(step, x, scale), self._arch.hidden)

    def _run(self, step: Step, last_for_all_rows: int | None) -> Hidden:
        hidden = Hidden(self._embed(step))
        if self._ones is not None:
            hidden = Hidden(step.ops.rms_norm(hidden.residual, self._ones, self._arch.norm_eps))
        step.inputs = {key: compute(step, hidden.residual) for key, compute in self._inputs.items()}
        for index, layer in enumerate(self._layers):
            step.writes_last_cache = index == last_for_all_rows
            hidden = layer(step, hidden)
        return hidden

    def _keep(self, step: Step, hidden: Hidden, normed: Rows, kept: Tensor) -> None:
        assert self.mtp_head is not None
        states = self.mtp_head.hidden_states(hidden, normed)
        step.ops.host_call(states, lambda rows: kept[: len(rows)].copy_(rows)[:, :1], 1)

    def _logits(self, step: Step, normed: Rows) -> Rows:
        logits, widths = self._head(step, normed), self._shard.widths(self._arch.vocabulary)
        if not (self._tables and self._tables.heads):
            return self._shard.all_gather(step.ops, self._scaled(step.ops, logits), widths)
        logits = self._tables.logits(step, self._shard.all_gather(step.ops, logits, widths), normed)
        return self._tables.within_vocabularies(step, self._scaled(step.ops, logits))

    def _scaled(self, ops: Operations[Rows], logits: Rows) -> Rows:
        arch = self._arch
        if arch.logit_scale != 1:
            logits = ops.scale(logits, arch.logit_scale)
        if cap := arch.logit_softcap:
            logits = ops.scale(ops.activate(ops.scale(logits, 1 / cap), "tanh"), cap)
        return logits


def load_decoder(
    arch: Architecture,
    weights: Weights,
    backend: Backend,
    context: int,
    bits: int | None = None,
    adapters: Sequence[Adapter] = (),
    shard: Shard = UNSHARDED,
    cache: MatrixCache | None = None,
) -> Decoder:
    """If `bits` is given, floating-point weights are quantized as they load."""
    weights = weights.renamed(decoder_name)
    if "embed_tokens.weight" in set(weights):  # saved from the base model, without its head
        weights = weights.renamed(lambda name: name if HEAD in name else f"model.{name}")
    # transformers can save some families under Llama's names as well as under their own.
    parts = {part for n in weights if n.startswith("model.layers.0.") for part in n.split(".")}
    loader = CheckpointLoader(
        weights=weights,
        names={ours: theirs for ours, theirs in arch.names.items() if ours not in parts},
        quantization=arch.quantization,
        bits=bits,
        adapters=adapters,
        backend=backend,
        shard=shard,
        cache=cache or MatrixCache(),
    )
    layers = len(arch.layers)
    for index in range(layers, layers + arch.mtp_layers):
        loader.ignore(f"model.layers.{index}")
    if name := next((n for n in weights.unread() if n.startswith(f"model.layers.{layers}.")), None):
        raise LoadError(f"the weights have {name}, but {weights.config_name} has {layers} layers")
    if not arch.norm_offset and weights.shape(_FINAL_NORM) and not weights.get(_FINAL_NORM).any():
        problem = "is all zeros, as after a download that was cut short; download it again"
        raise LoadError(f"the tensor {weights.label(_FINAL_NORM)} {problem}")
    if arch.tied_embeddings and _has_own_head(loader):
        arch = replace(arch, tied_embeddings=False)
    root = Builder(arch, loader, shard, context)
    decoder = Decoder(root, AdapterTables(arch, loader, _table_modules(root)) if adapters else None)
    if not loader.cache.is_warm:  # the load that filled it has checked
        check_all_read(weights, is_quantized=arch.quantization is not None)
    for adapter in adapters:
        adapter.check_all_taken()
    return decoder


def _table_modules(root: Builder) -> tuple[str, str]:
    """Those of the embeddings and of the head. Tied ones may be stored under either name."""
    if not root.arch.tied_embeddings:
        return EMBEDDINGS, HEAD
    return (EMBEDDINGS, EMBEDDINGS) if root.has(f"{EMBEDDINGS}.weight") else (HEAD, HEAD)


def _is_worth_screening(arch: Architecture) -> bool:
    """If the head is a tenth of a usual model, whose layers each have 12 * hidden**2 weights.

    A soft cap can round distinct logits to the same value, so the highest would not be enough.
    """
    is_large = arch.vocabulary >= 1.5 * len(arch.layers) * arch.hidden
    return is_large and arch.logit_scale > 0 and not arch.logit_softcap


def _has_own_head(loader: CheckpointLoader) -> bool:
    """Fine-tunes often train the head apart, and leave the config saying that it is tied."""
    weights, (embeddings, head) = loader.weights, map(loader.stored_name, (EMBEDDINGS, HEAD))
    stored = set(weights)
    if not {f"{embeddings}.weight", f"{head}.weight"} <= stored:
        return not stored.isdisjoint([f"{head}.qweight", f"{head}.weight_packed"])
    if f"{head}.weight_scale" in stored:
        return True
    return not weights.get(f"{head}.weight").equal(weights.get(f"{embeddings}.weight"))
