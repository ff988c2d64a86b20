"""The static input buffers of a step. This module does not import Triton.

A CUDA graph replays fixed shapes at fixed addresses, so a batch is padded up to one of a few
buckets. Zero means padding everywhere: a row that writes to the null block, or an empty span.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet_kernels.caches import BLOCK_SIZE
from tercet_kernels.gpu.transfers import Transfers
from tercet_kernels.interface import Batch, Capacity
from tercet_kernels.reference.operations import Linear, look_up

NULL_BLOCKS = 1
"""Padding rows write to a cache's block 0, so real block ids are shifted up by one."""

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
    positions: Tensor
    blocks: Tensor
    adapters: Tensor
    """1 + the index of the row's LoRA adapter, or 0 for none."""
    # For each span:
    first_rows: Tensor
    starts: Tensor
    lengths: Tensor
    table_starts: Tensor
    sampled_rows: Tensor
    tables: Tensor
    """The spans' block tables, concatenated."""


@dataclass(frozen=True)
class Inputs:
    """One bucket's view of the static buffers."""

    bucket: Bucket
    columns: Columns
    buffers: "Buffers"

    def token_ids(self) -> Tensor:
        pending = self.columns.pending
        return torch.where(pending > 0, self.buffers.samples[pending], self.columns.token_ids)

    def embed(self, table: Linear, first_token: int | None = None) -> Tensor:
        ids = self.token_ids()
        rows = look_up(table, ids, first_token)
        embeddings = self.buffers.embeddings(rows.shape[1])[(-1 - ids).clamp(min=0)]
        return torch.where(ids[:, None] < 0, embeddings, rows)


class Buffers:
    def __init__(self, capacity: Capacity, device: torch.device, dtype: torch.dtype) -> None:
        self.buckets = buckets(capacity)
        self.samples = torch.zeros(1 + capacity.spans, dtype=torch.int32, device=device)
        self._capacity = capacity
        self._dtype = dtype
        self._transfers = Transfers(device)
        self._embeddings: Tensor | None = None
        # Multiples of 16 bytes, so that every column is aligned and kernels compile only once.
        rows, spans = (size + -size % 4 for size in (capacity.rows, capacity.spans))
        self._offsets = np.cumsum([0, *[rows] * 5, *[spans] * 5]).tolist()
        # Room for a full-context block table for every span, so no batch outgrows a CUDA graph.
        tables = capacity.spans * -(-capacity.positions // BLOCK_SIZE)
        self._words = torch.zeros(self._offsets[-1] + tables, dtype=torch.int32, device=device)

    def inputs(self, bucket: Bucket) -> Inputs:
        sizes = [*[bucket.rows] * 5, *[bucket.spans] * 5, None]
        views = (self._words[at:][:size] for at, size in zip(self._offsets, sizes, strict=True))
        return Inputs(bucket, Columns(*views), self)

    def embeddings(self, width: int) -> Tensor:
        """The buffer for input embeddings. Allocated lazily, as only the model knows `width`."""
        if self._embeddings is None:
            self._embeddings = self._words.new_zeros(self._capacity.rows, width, dtype=self._dtype)
        return self._embeddings

    def load(self, batch: Batch) -> Bucket:
        """Queue the copies that put a batch in the buffers. Nothing here waits for the device."""
        bucket = self._bucket_for(batch)
        words = self._pack(batch)
        self._transfers.upload(words, self._words[: len(words)])
        if batch.pending:
            token_ids = batch.pending.samples.token_ids
            self.samples[1 : 1 + len(token_ids)].copy_(token_ids)
        if batch.embeddings is not None:
            count, width = batch.embeddings.shape
            self.embeddings(width)[:count].copy_(batch.embeddings, non_blocking=True)
        return bucket

    def _bucket_for(self, batch: Batch) -> Bucket:
        rows, spans = len(batch.token_ids), len(batch.spans)
        span_slots = max(spans, sum(span.samples for span in batch.spans))
        for bucket in self.buckets:
            if (
                rows <= bucket.rows
                and span_slots <= bucket.spans
                and (rows == spans or not bucket.decode)
            ):
                return bucket
        raise ValueError("the batch is larger than the one that was recorded")

    def _pack(self, batch: Batch) -> np.ndarray:
        starts, lengths, groups, *_ = map(list, zip(*batch.spans, strict=True))
        block_tables = [table for [table] in groups]
        tables = np.fromiter(chain.from_iterable(block_tables), np.int32) + NULL_BLOCKS
        table_sizes = np.array([len(table) for table in block_tables])
        ends = np.add(starts, lengths)
        # An out-of-bounds access is a sticky CUDA error, which would fail every request.
        if (ends > np.minimum(table_sizes * BLOCK_SIZE, self._capacity.positions)).any():
            raise ValueError("a span has outgrown its block table or the context")

        end_rows = np.cumsum(lengths)
        first_rows, table_starts = end_rows - lengths, np.cumsum(table_sizes) - table_sizes
        positions = np.arange(len(batch.token_ids)) + np.repeat(starts - first_rows, lengths)
        blocks = tables[np.repeat(table_starts, lengths) + positions // BLOCK_SIZE]
        pending = np.zeros_like(positions)
        for row, index in batch.pending.rows.items() if batch.pending else ():
            pending[row] = 1 + index

        by_row = [batch.token_ids, pending, positions, blocks, np.add(batch.adapters, 1)]
        by_span = [first_rows, starts, lengths, table_starts, batch.sampled_rows()]
        words = np.zeros(self._offsets[-1] + len(tables), np.int32)
        for at, values in zip(self._offsets, [*by_row, *by_span, tables], strict=True):
            words[at : at + len(values)] = values
        return words
