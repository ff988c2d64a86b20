"""Which part of a decoder each rank holds.

A rank has some of the heads, some of each network's inner columns, and some of the vocabulary.
What its attention and its network give is summed over the ranks. The rest is the same on all.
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
        """Where there are fewer heads than ranks, neighbours hold the same one."""
        first = total * self.rank // self.size
        return slice(first, first + max(total // self.size, 1))

    def widths(self, total: int) -> list[int]:
        """Each rank's number of columns. Where it can, it cuts no group of quantized weights."""
        unit = GROUP if total >= GROUP * self.size else 1
        starts = [total // unit * rank // self.size * unit for rank in range(self.size)]
        return [end - start for start, end in zip(starts, [*starts[1:], total], strict=True)]

    def among(self, widths: Sequence[int]) -> slice:
        return slice(sum(widths[: self.rank]), sum(widths[: self.rank + 1]))

    def cache_shapes(self, shape: Architecture) -> list[CacheShape]:
        return [CacheShape(max(shape.kv_heads // self.size, 1), shape.head_dim)] * shape.layers

    def summed(self, ops: Operations[Rows], x: Rows, width: int) -> Rows:
        return x if self.size == 1 else ops.host_call(x, collectives.total, width)

    def gathered(self, ops: Operations[Rows], x: Rows, widths: Sequence[int]) -> Rows:
        if self.size == 1:
            return x
        return ops.host_call(x, partial(collectives.side_by_side, widths), sum(widths))


UNSHARDED = Shard()


class VocabularyShard:
    """Turns token ids into rows of a rank's table. Those of other ranks go to its blank row."""

    def __init__(self, shard: Shard, vocabulary: int) -> None:
        ours = shard.among(shard.widths(vocabulary))
        self._first: int = ours.start
        self._blank: int = ours.stop - ours.start
        self._has_images = shard.rank == 0

    def of_batch(self, batch: Batch) -> Batch:
        embeddings = batch.embeddings if self._has_images else None
        return replace(batch, token_ids=[*map(self._row, batch.token_ids)], embeddings=embeddings)

    def of_tensor(self, token_ids: Tensor) -> Tensor:
        rows = token_ids - self._first
        return rows.where((rows >= 0) & (rows < self._blank), self._blank)

    def _row(self, token_id: int) -> int:
        if token_id < 0 and self._has_images:
            return token_id
        return row if 0 <= (row := token_id - self._first) < self._blank else self._blank


def check_size(shape: Architecture, size: int) -> None:
    sizes = [n for n in range(1, shape.heads + 1) if _divides(shape, n)]
    if size not in sizes:
        what = f"{shape.heads} heads and {shape.kv_heads} key heads"
        what += f", quantized in groups of {GROUP}" if shape.packing else ""
        raise LoadError(
            f"--tp {size} does not divide this model, which has {what}; "
            f"the sizes that do are {', '.join(map(str, sizes))}"
        )


def _divides(shape: Architecture, size: int) -> bool:
    if shape.heads % size or (shape.kv_heads % size and size % shape.kv_heads):
        return False
    inner = min(shape.intermediate, shape.experts.intermediate if shape.experts else 2**31)
    if shape.packing and size > 1:
        return shape.heads // size * shape.head_dim % GROUP == 0 and inner >= GROUP * size
    return inner >= size
