"""The embeddings and LM heads that adapters bring, which may have more tokens than the base's.

Each row of a step takes its own adapter's, or else the base model's.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tercet_engine.checkpoints.adapters import Adapter
from tercet_engine.models.architecture import Architecture
from tercet_engine.models.projections import CheckpointLoader, WeightSource
from tercet_engine.models.step import Rows, Step
from tercet_engine.types.errors import LoadError
from tercet_kernels.quantizer import quantize

EMBEDDINGS, HEAD = "model.embed_tokens", "lm_head"

_NEVER = -30000.0  # a logit that gives no probability, and that float16 holds


def vocabulary_with(adapter: Adapter, arch: Architecture) -> int:
    """The size of the vocabulary that its requests have."""
    inputs, outputs = (rows or arch.vocabulary for rows in _saved_rows(adapter, arch))
    if inputs != outputs:
        problem = f"its embeddings have {inputs} tokens, and its LM head {outputs}"
        raise LoadError(f"{problem}; save both, with `modules_to_save`")
    return inputs


def table_bytes(adapters: Sequence[Adapter], arch: Architecture, dtype: torch.dtype) -> int:
    """Of those that they have saved whole."""
    rows = sum(count or 0 for each in adapters for count in _saved_rows(each, arch))
    return rows * arch.hidden * dtype.itemsize


def _saved_rows(adapter: Adapter, arch: Architecture) -> list[int | None]:
    modules = (".".join(arch.names.get(x, x) for x in m.split(".")) for m in (EMBEDDINGS, HEAD))
    return [*map(adapter.saved_rows, modules)]


class AdapterTables:
    """Every rank holds them whole."""

    def __init__(self, arch: Architecture, loader: CheckpointLoader, base: tuple[str, str]) -> None:
        """`base` has the modules in which the base model's embeddings and its head are stored."""
        self._loader = loader
        self._sizes = [arch.vocabulary, *(vocabulary_with(each, arch) for each in loader.adapters)]
        self.vocabulary = max(self._sizes)
        self.embeddings, self.heads, backend = {}, {}, loader.backend
        tied_to = loader.stored_name(EMBEDDINGS) if arch.tied_embeddings else None
        for index, adapter in enumerate(loader.adapters):
            for module, stored in zip((EMBEDDINGS, HEAD), base, strict=True):
                source = WeightSource({stored: arch.vocabulary}, arch.hidden)
                table = adapter.take_table(
                    loader.stored_name(module),
                    arch.hidden,
                    partial(loader.floats, source),
                    tied_to if module == HEAD else None,
                )
                if table is None:
                    continue
                if missing := self.vocabulary - len(table):
                    table = functional.pad(table, (0, 0, 0, missing))
                weight = quantize(table, 8, backend.device) if loader.bits else table
                if module == HEAD:
                    self.heads[index] = backend.stack([weight])
                else:
                    self.embeddings[index] = backend.matrix(weight)
        # A head is computed as LoRA whose A is this, and so only for its adapter's rows.
        self._identity = backend.stack([torch.eye(arch.hidden)]) if self.heads else None
        unknown = (
            torch.arange(min(self._sizes), self.vocabulary) >= torch.tensor(self._sizes)[:, None]
        )
        self._bans = loader.activations(unknown * _NEVER)
        self._flags = {
            index: loader.activations(torch.arange(-1, len(loader.adapters))[:, None] == index)
            for index in (*self.embeddings, *self.heads)
        }

    def embed(self, step: Step, x: Rows, scale: float) -> Rows:
        """`x` is the base model's lookup, before its all-reduce."""
        for index, table in self.embeddings.items():
            x = _times(step, x, 1 - self._flags[index])
            if self._loader.shard.rank == 0:
                own = step.ops.embed(table, scale, 0)
                x = step.ops.add(x, _times(step, own, self._flags[index]))
        return x

    def logits(self, step: Step, logits: Rows, normed: Rows) -> Rows:
        """From all of the base model's, to `[rows, vocabulary]`."""
        ops = step.ops
        if missing := self.vocabulary - self._sizes[0]:
            logits = ops.concat([logits, _by_adapter(step, self._bans[:, :missing] * 0)])
        for index, head in self.heads.items():
            routes = ops.host_call(step.adapters, partial(_route, index), 1)
            logits = _times(step, logits, 1 - self._flags[index])
            logits = ops.add_adapted(logits, normed, routes, self._identity, head)
        return logits

    def within_vocabularies(self, step: Step, logits: Rows) -> Rows:
        """No row may sample a token that only other adapters have."""
        if not (width := self._bans.shape[1]):
            return logits
        common, rest = step.ops.split(logits, self.vocabulary - width, width)
        return step.ops.concat([common, step.ops.add(rest, _by_adapter(step, self._bans))])


def _times(step: Step, x: Rows, factors: Tensor) -> Rows:
    return step.ops.multiply(x, _by_adapter(step, factors))


def _route(adapter: int, ids: Tensor) -> Tensor:
    """0 for this adapter's rows, and -1 for the others."""
    return (ids == adapter).to(ids.dtype) - 1


def _by_adapter(step: Step, table: Tensor) -> Rows:
    """Each row's row of the table, whose first is for no adapter."""
    return step.ops.host_call(
        step.adapters, lambda ids: table[ids.flatten().long() + 1], table.shape[1]
    )
