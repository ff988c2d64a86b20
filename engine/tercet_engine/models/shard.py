"""Tensor parallelism: which part of a decoder each rank holds.

The attention heads, each MLP's intermediate dimension and the vocabulary are sharded, and the rest
is replicated. The embedding, attention and MLP outputs are all-reduced; the logits, all-gathered.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from tercet_engine.models import collectives
from tercet_engine.models.architecture import Architecture
from tercet_engine.types.errors import LoadError
from tercet_kernels.interface import Batch, CacheShape, Operations, Rows
from tercet_kernels.quantized import GROUP


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1

    def heads(self, total: int) -> slice:
        """This rank's heads. With fewer heads than ranks, adjacent ranks replicate one."""
        first = total * self.rank // self.size
        return slice(first, first + max(total // self.size, 1))

    def widths(self, total: int) -> list[int]:
        """Each rank's part of `total` columns, in whole quantization groups where possible."""
        unit = GROUP if total >= GROUP * self.size else 1
        starts = [total // unit * rank // self.size * unit for rank in range(self.size)]
        return [end - start for start, end in zip(starts, [*starts[1:], total], strict=True)]

    def own_slice(self, widths: Sequence[int]) -> slice:
        return slice(sum(widths[: self.rank]), sum(widths[: self.rank + 1]))

    def cache_shapes(self, arch: Architecture) -> list[CacheShape]:
        return [CacheShape(max(arch.kv_heads // self.size, 1), arch.head_dim)] * arch.layers

    def all_reduce(self, ops: Operations[Rows], x: Rows, width: int) -> Rows:
        return x if self.size == 1 else ops.host_call(x, collectives.all_reduce, width)

    def all_gather(self, ops: Operations[Rows], x: Rows, widths: Sequence[int]) -> Rows:
        if self.size == 1:
            return x
        return ops.host_call(x, partial(collectives.all_gather, widths), sum(widths))


UNSHARDED = Shard()


class VocabularyShard:
    """Maps token ids to rows of this rank's embeddings, and other ranks' tokens to a zero row."""

    def __init__(self, shard: Shard, vocabulary: int) -> None:
        ours = shard.own_slice(shard.widths(vocabulary))
        self._first: int = ours.start
        self._zero_row: int = ours.stop - ours.start
        self._adds_embeddings = shard.rank == 0  # so that the all-reduce counts them once

    def map_batch(self, batch: Batch) -> Batch:
        embeddings = batch.embeddings if self._adds_embeddings else None
        return replace(batch, token_ids=[*map(self._row, batch.token_ids)], embeddings=embeddings)

    def map_token_ids(self, token_ids: Tensor) -> Tensor:
        rows = token_ids - self._first
        return rows.where((rows >= 0) & (rows < self._zero_row), self._zero_row)

    def _row(self, token_id: int) -> int:
        if token_id < 0 and self._adds_embeddings:
            return token_id
        return row if 0 <= (row := token_id - self._first) < self._zero_row else self._zero_row


def check_tp_size(arch: Architecture, size: int) -> None:
    sizes = [n for n in range(1, arch.heads + 1) if _divides(arch, n)]
    if size not in sizes:
        what = f"{arch.heads} heads and {arch.kv_heads} key heads"
        what += f", quantized in groups of {GROUP}" if arch.quantization else ""
        raise LoadError(
            f"--tp {size} does not divide this model, which has {what}; "
            f"the sizes that do are {', '.join(map(str, sizes))}"
        )


def _divides(arch: Architecture, size: int) -> bool:
    if arch.heads % size or (arch.kv_heads % size and size % arch.kv_heads):
        return False
    intermediate = min(arch.intermediate, arch.experts.intermediate if arch.experts else 2**31)
    if arch.quantization and size > 1:
        return arch.heads // size * arch.head_dim % GROUP == 0 and intermediate >= GROUP * size
    return intermediate >= size
