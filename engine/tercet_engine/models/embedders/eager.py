"""Runs an embedder or a reranker on transformers' own modules, in padded batches."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from tercet_engine.checkpoints.pretrained import load_pretrained
from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.models.embedders.pooling import Pooler, Vectors
from tercet_engine.models.encoder import Inputs
from tercet_engine.models.heads import Dense, Head, Modules
from tercet_kernels.interface import Backend
from tercet_kernels.reference.backend import ReferenceBackend

_MAX_PADDING = 64  # this many padded rows cost about as much as one more forward pass


class EagerEncoder:
    def __init__(
        self, checkpoint: AnyCheckpoint, config: Any, modules: Modules, backend: Backend, rows: int
    ) -> None:
        head = modules.head
        self._model = model = load_pretrained(
            modules.auto_class, checkpoint, backend, headless=head is not None, config=config
        )
        model.config.use_cache = False
        text = model.config.get_text_config()
        self._device, self._output = backend.device, "last_hidden_state" if head else "logits"
        self._padding = getattr(text, "pad_token_id", None)
        # A decoder's classifier finds the end of each input by its padding.
        self._batches = not (modules.classifies and self._padding is None)
        self.vocabulary: int = model.get_input_embeddings().num_embeddings
        self.max_positions = _max_positions(model)
        takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
        self.token_types = getattr(text, "type_vocab_size", self.vocabulary) if takes_types else 0
        if modules.logits:
            _keep_logits(model, modules.logits)
            signs = torch.tensor([[1.0, -1.0][: len(modules.logits)]])
            head = Head(["lasttoken"], [Dense(signs)])
        in_float32 = ReferenceBackend(backend.device, torch.float32)
        self._pooler = head and Pooler(head, self._forward([[0]], ()).shape[-1], in_float32, rows)

    @torch.inference_mode()
    def __call__(
        self, inputs: Inputs, token_types: Inputs, pooling_starts: Sequence[int]
    ) -> Vectors:
        results: dict[int, Vectors] = {}
        for group in _group_by_length(inputs) if self._batches else np.ndindex(len(inputs)):
            types = [token_types[index] for index in group] if token_types else ()
            output = self._forward([inputs[index] for index in group], types)
            if self._pooler:  # it is [inputs, longest, hidden]
                states = [rows[: len(inputs[i])] for rows, i in zip(output, group, strict=True)]
                vectors = self._pooler(states, [pooling_starts[index] for index in group])
                results.update(zip(group, vectors, strict=True))
            else:
                results.update(zip(group, output.cpu().numpy(), strict=True))
        return np.array([results[index] for index in range(len(inputs))])

    @torch.inference_mode()
    def _forward(self, inputs: Inputs, token_types: Inputs) -> torch.Tensor:
        longest = max(map(len, inputs))

        def padded(rows: Inputs, value: int) -> torch.Tensor:
            filled = [[*row, *[value] * (longest - len(row))] for row in rows]
            return torch.tensor(filled, device=self._device)

        output = self._model(
            input_ids=padded(inputs, self._padding or 0),
            attention_mask=padded([[1] * len(ids) for ids in inputs], 0),
            **({"token_type_ids": padded(token_types, 0)} if token_types else {}),
        )
        result: torch.Tensor = getattr(output, self._output)
        return result.float()


def _max_positions(model: Any) -> int | None:
    """RoBERTa and its kin count positions from after the padding token's id."""
    positions: int | None = getattr(model.config, "max_position_embeddings", None)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return positions - padding - 1 if positions and padding is not None else positions


def _keep_logits(model: Any, token_ids: Sequence[int]) -> None:
    """Cut the LM head down to these tokens."""
    head = model.get_output_embeddings()
    for name, values in [*head.named_parameters()]:
        setattr(head, name, torch.nn.Parameter(values[[*token_ids]]))


def _group_by_length(inputs: Inputs) -> Iterator[Sequence[int]]:
    """A forward pass pads every input to its longest, so group those of similar length."""
    group: list[int] = []
    padding = 0
    for index in sorted(range(len(inputs)), key=lambda index: -len(inputs[index])):
        padding += len(inputs[group[0]]) - len(inputs[index]) if group else 0
        if padding > _MAX_PADDING:
            yield group
            group, padding = [], 0
        group.append(index)
    yield group
