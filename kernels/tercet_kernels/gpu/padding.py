"""The static input buffers of a step. This module does not import Triton.

A CUDA graph replays fixed shapes at fixed addresses, so a batch is padded up to one of a few
buckets. Zero means padding everywhere: a row that belongs to no span, or an empty span.
"""

from array import array
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from struct import pack
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet_kernels.caches import BLOCK_SIZE, CacheLayout
from tercet_kernels.gpu.transfers import Transfers
from tercet_kernels.interface import Batch, Capacity

_SMALLEST_MIXED = 32  # rows; a smaller step would be no faster


class Bucket(NamedTuple):
    rows: int
    spans: int
    decode: bool
    """Whether it is only for batches in which every span has one row."""


def buckets(capacity: Capacity) -> list[Bucket]:
    """A batch uses the first bucket that it fits in. Every batch fits in the last."""
    max_spans = min(capacity.spans, capacity.rows)
    return [
        *(Bucket(size, size, True) for size in _sizes(1, max_spans)),
        *(Bucket(r, min(r, max_spans), False) for r in _sizes(_SMALLEST_MIXED, capacity.rows)),
    ]


def _sizes(size: int, largest: int) -> Iterator[int]:
    """Past 32, at most a fifth of a bucket is padding."""
    while size < largest:
        yield size
        size += max(min(size, 8), 2 ** (size.bit_length() - 1) // 4)
    yield largest


class Columns(NamedTuple):
    """A batch's metadata, as one int32 vector for each field."""

    # For each row:
    token_ids: Tensor
    pending: Tensor
    """1 + the index of this row's token in the previous step's samples, or 0 to use `token_ids`."""
    owners: Tensor
    """1 + the index of the row's span."""
    positions: Tensor
    visible_ends: Tensor
    """As in `Batch`, or 0 if the row is causal."""
    adapters: Tensor
    """1 + the index of the row's LoRA adapter, or 0 for none."""
    saves: Tensor
    """Where in `blocks` the slot is that gets the recurrent state after this row, or 0."""
    # For each span:
    first_rows: Tensor
    starts: Tensor
    lengths: Tensor
    states: Tensor
    """Where in `blocks` the slot is that has its recurrent state, or 0 for a state of zeros."""
    sampled_rows: Tensor
    is_sampled: Tensor
    """1 for each of `sampled_rows` that is not padding."""
    # The rest:
    rope_positions: Tensor  # [rows, 3]
    table_starts: Sequence[Tensor]
    """For each cache group, where in `blocks` each span's block table is."""
    blocks: Tensor
    """The block tables and the state slots, concatenated."""


_BY_ROW, _BY_SPAN = 7, 6  # how many of the columns are of each kind


@dataclass(frozen=True)
class Inputs:
    """One bucket's view of the static buffers."""

    bucket: Bucket
    columns: Columns
    buffers: "Buffers"

    def token_ids(self) -> Tensor:
        pending = self.columns.pending
        return torch.where(pending > 0, self.buffers.samples[pending], self.columns.token_ids)


class Buffers:
    def __init__(
        self, capacity: Capacity, layout: CacheLayout, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.capacity = capacity
        self.buckets = buckets(capacity)
        self.is_captured = False
        """Whether graphs hold the buffers' addresses."""
        self.samples = torch.zeros(1 + capacity.spans, dtype=torch.int32, device=device)
        self._embeddings = torch.zeros(capacity.rows, 0, dtype=dtype, device=device)
        self._transfers = Transfers(device)
        self._groups, self._has_state = len(layout.windows), layout.state_blocks > 0
        # Multiples of 16 bytes, so that every column is aligned and kernels compile only once.
        rows, spans = (size + -size % 4 for size in (capacity.rows, capacity.spans))
        sizes = [*[rows] * _BY_ROW, *[spans] * _BY_SPAN, 3 * rows, *[spans] * self._groups]
        self._offsets = np.cumsum([0, *sizes]).tolist()
        # Room for full-context tables and a slot for every row, so no batch outgrows a CUDA graph.
        blocks = 1 + self._groups * spans * -(-capacity.positions // BLOCK_SIZE)
        blocks += (spans + rows) * layout.state_blocks
        self._words = torch.zeros(self._offsets[-1] + blocks, dtype=torch.int32, device=device)

    def inputs(self, bucket: Bucket) -> Inputs:
        rows, spans = bucket.rows, bucket.spans
        sizes = [*[rows] * _BY_ROW, *[spans] * _BY_SPAN, 3 * rows, *[spans] * self._groups, None]
        views = [self._words[at:][:size] for at, size in zip(self._offsets, sizes, strict=True)]
        vectors = views[: _BY_ROW + _BY_SPAN]
        rope, *table_starts, blocks = views[_BY_ROW + _BY_SPAN :]
        columns = Columns._make([*vectors, rope.view(-1, 3), table_starts, blocks])
        return Inputs(bucket, columns, self)

    def embeddings(self, width: int) -> Tensor:
        """The buffer for input embeddings. It widens in the model's first run, before a capture."""
        if (missing := width - self._embeddings.shape[1]) > 0:
            self._embeddings = torch.nn.functional.pad(self._embeddings, (0, missing))
        return self._embeddings[:, :width]

    def load(self, batch: Batch) -> Bucket:
        """Queue the copies that put a batch in the buffers. Nothing here waits for the device."""
        starts, lengths, tables, samples, _, _ = zip(*batch.spans, strict=True)
        bucket = self._bucket_for(len(batch.token_ids), len(starts), sum(samples))
        words = self._pack(batch, _vector(starts), _vector(lengths), _vector(samples), tables)
        self._transfers.upload(words, self._words[: len(words)])
        if batch.pending:
            token_ids = batch.pending.samples.token_ids
            self.samples[1 : 1 + len(token_ids)].copy_(token_ids)
        if batch.embeddings is not None:
            width = (self._embeddings if self.is_captured else batch.embeddings).shape[1]
            rows = batch.embeddings[:, :width]
            self.embeddings(rows.shape[1])[: len(rows)].copy_(rows, non_blocking=True)
        return bucket

    def _bucket_for(self, rows: int, spans: int, samples: int) -> Bucket:
        for bucket in self.buckets:
            fits = rows <= bucket.rows and max(spans, samples) <= bucket.spans
            if fits and (rows == spans or not bucket.decode):
                return bucket
        raise ValueError("the batch is larger than the one that was recorded")

    def _pack(
        self,
        batch: Batch,
        starts: np.ndarray,
        lengths: np.ndarray,
        samples: np.ndarray,
        tables: Sequence[Sequence[Sequence[int]]],
    ) -> np.ndarray:
        parts = [[0], *chain.from_iterable(tables if self._groups else ())]  # so that none is at 0
        sizes = _vector([*map(len, parts)])
        blocks = [part if isinstance(part, array) else array("i", part) for part in parts]
        # An out-of-bounds access is a sticky CUDA error, which would fail every request.
        covered = sizes[1:].reshape(len(starts), self._groups) * BLOCK_SIZE
        needed = starts + lengths
        if len(batch.visible_ends):
            needed = np.maximum.reduceat(batch.visible_ends, lengths.cumsum() - lengths)
        if (needed > covered.min(1, initial=self.capacity.positions)).any():
            raise ValueError("a span has outgrown its block table or the context")

        ends, owners = lengths.cumsum(), np.repeat(np.arange(len(starts)), lengths)
        first_rows, table_starts = ends - lengths, sizes.cumsum()
        positions = np.arange(len(owners)) + (starts - first_rows)[owners]
        sampled = np.arange(samples.sum()) + np.repeat(ends - samples.cumsum(), samples)
        pending, saves, states = np.zeros_like(owners), np.zeros_like(owners), np.zeros_like(starts)
        if batch.pending:
            pending[_vector(batch.pending.rows)] = _vector(batch.pending.rows.values()) + 1
        if self._has_state:
            slots, at = array("i"), table_starts[-1]
            for index, span in enumerate(batch.spans):
                states[index] = at + len(slots) if span.state else 0
                slots.extend(span.state)
                for done, slot in span.saves:
                    saves[first_rows[index] + done - 1] = at + len(slots)
                    slots.extend(slot)
            blocks.append(slots)

        columns = [
            *(_vector(batch.token_ids), pending, owners + 1, positions, batch.visible_ends),
            *(np.add(batch.adapters, 1), saves),
            *(first_rows, starts, lengths, states, sampled, np.ones_like(sampled)),
            np.ravel(batch.rope_positions) if batch.rope_positions else positions.repeat(3),
            *table_starts[:-1].reshape(len(starts), self._groups).T,
            np.frombuffer(b"".join(blocks), np.int32),
        ]
        words = np.zeros(self._offsets[-1] + len(columns[-1]), np.int32)
        for at, values in zip(self._offsets, columns, strict=True):
            words[at : at + len(values)] = values
        return words


def _vector(values: Collection[int]) -> np.ndarray:
    """Several times as fast as `np.array`, which first looks at every value for its type."""
    return np.frombuffer(pack(f"{len(values)}i", *values), np.int32)
