"""Runs an embedder or a reranker on our own kernels, with a step's inputs packed end to end."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.checkpoints.weights.unread import is_harmless, spare_heads, unread_error
from tercet_engine.models.embedders.pooling import Pooler, Vectors
from tercet_engine.models.encoder import (
    EncoderArchitecture,
    EncoderModel,
    Inputs,
    encoder_builder,
    logit_head,
)
from tercet_engine.models.heads import Modules
from tercet_kernels.interface import Backend, Batch, Capacity, Span


class PackedEncoder:
    """A step has up to `step_tokens` rows, or else one input, of up to `context`."""

    def __init__(
        self,
        arch: EncoderArchitecture,
        weights: Weights,
        modules: Modules,
        backend: Backend,
        step_tokens: int,
        context: int,
    ) -> None:
        self.vocabulary, self.max_positions = arch.body.vocabulary, context
        self.token_types = arch.token_types
        root = encoder_builder(arch, weights, backend)
        head = modules.head
        if head is None:
            head = logit_head(root, modules.logits) if modules.logits else arch.classifier(root)
        self._padding = arch.skipped_padding if modules.classifies else None
        # Where one token is pooled, only it needs what follows the last attention. The kernels
        # pick the last row of a span.
        self._reverse = arch.reversible and [*head.poolings] == ["cls"] and modules.include_prompt
        self._last_rows = self._reverse or [*head.poolings] == ["lasttoken"]
        model = EncoderModel(arch, root, last_rows=self._last_rows)
        leftovers = spare_heads(headless=modules.head is not None, classifies=modules.classifies)
        for name in weights.unread():
            if not is_harmless(name, leftovers):
                raise unread_error(weights, name)
        self._input_layer = model.input_layer
        capacity = Capacity(max(step_tokens, context), step_tokens, context)
        self._program = backend.record(model.forward, capacity)
        self._pooler = Pooler(head, root.hidden, backend, step_tokens)

    def __call__(
        self, inputs: Inputs, token_types: Inputs, pooling_starts: Sequence[int]
    ) -> Vectors:
        if self._padding is not None:
            inputs = [_without_padding(ids, self._padding) for ids in inputs]
        token_ids, embeddings = self._input_layer.pack(inputs, token_types, reverse=self._reverse)
        spans = [Span(0, len(ids), (), int(self._last_rows)) for ids in inputs]
        states = self._program(Batch(token_ids, spans, embeddings)).numpy()
        ends = accumulate(span.samples or span.length for span in spans)
        by_input = [states[start:end] for start, end in pairwise([0, *ends])]
        return self._pooler(by_input, [0] * len(inputs) if self._last_rows else pooling_starts)


def _without_padding(token_ids: Sequence[int], padding: int) -> Sequence[int]:
    end = len(token_ids)
    while end > 1 and token_ids[end - 1] == padding:
        end -= 1
    return token_ids[:end]
