"""A decoder on a device, as a runner sees it. It may be in this process, or in workers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from tercet_engine.models.decoder import CausalLM, Decoder
from tercet_engine.types.errors import DeviceLostError, one_line
from tercet_engine.types.images import Tile
from tercet_kernels.interface import Backend, Batch, Capacity, Samples, SamplingRow

# Only PyTorch's GPU allocator has an error type of its own.
_OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


class Device(Protocol):
    """What generation needs. An encoder has an `EncoderDevice` instead."""

    def forward(self, batch: Batch) -> None:
        """Start a forward pass."""

    def sample(self, rows: Sequence[SamplingRow]) -> Samples:
        """Start sampling from the logits of the last pass."""

    def fill_mtp_cache(self, batch: Batch) -> None:
        """Write the multi-token head's keys and values for the last pass's rows.

        The batch has the same spans, and for each row the token that follows it.
        """

    def forward_mtp(self, batch: Batch, rows: Sequence[int]) -> None:
        """Start a pass of that head, on the hidden states of these rows of the last pass."""

    def run_vision_stage(self, stage: int, tile: Tile) -> Tile: ...

    def read_blocks(self, blocks: Sequence[int]) -> NDArray[np.uint8]:
        """A copy of these blocks of the cache: `[blocks, bytes]`."""

    def write_blocks(self, blocks: Sequence[int], data: NDArray[np.uint8]) -> None: ...

    def synchronize(self) -> None:
        """Wait for all that was started. It raises `DeviceLostError` if no more can be done."""


class LocalDevice(Device):
    """It owns the KV cache, and the recording of the forward pass that each step replays."""

    def __init__(
        self,
        model: CausalLM,
        backend: Backend,
        blocks: int,
        capacity: Capacity,
        vision_stages: Callable[[int, Tile], Tile] | None = None,
    ) -> None:
        caches = backend.caches(backend.cache_layout(model.cache_specs), blocks)
        self._backend, self._planes = backend, caches.planes
        self._vision_stages = vision_stages
        if not (isinstance(model, Decoder) and model.mtp_head):
            self._program = backend.record(partial(model.forward, caches=caches), capacity)
            return
        size = capacity.rows, model.mtp_head.width
        self._hidden = kept = torch.zeros(size, dtype=backend.dtype, device=backend.device)
        keeping = partial(model.forward_keeping, caches=caches, kept=kept)
        head = partial(model.forward_mtp, caches=caches, kept=kept)
        one_row_each = capacity._replace(rows=min(capacity.rows, capacity.spans))
        self._program = backend.record(keeping, capacity)
        self._fill_program = backend.record(partial(head, drafts=False), capacity)
        self._mtp_program = backend.record(partial(head, drafts=True), one_row_each)

    def forward(self, batch: Batch) -> None:
        self._logits = self._program(batch)

    def sample(self, rows: Sequence[SamplingRow]) -> Samples:
        return self._backend.sample(self._logits, rows)

    def fill_mtp_cache(self, batch: Batch) -> None:
        self._fill_program(batch)

    def forward_mtp(self, batch: Batch, rows: Sequence[int]) -> None:
        self._hidden[: len(rows)] = self._hidden[list(rows)]
        self._logits = self._mtp_program(batch)

    def run_vision_stage(self, stage: int, tile: Tile) -> Tile:
        assert self._vision_stages is not None
        return self._vision_stages(stage, tile)

    def read_blocks(self, blocks: Sequence[int]) -> NDArray[np.uint8]:
        pages = [plane[block] for block in blocks for plane in self._planes]
        return torch.cat(pages).cpu().numpy().reshape(len(blocks), -1)

    def write_blocks(self, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        pages = [plane[block] for block in blocks for plane in self._planes]
        sources = torch.from_numpy(data).flatten().to(self._backend.device)
        for page, source in zip(pages, sources.split_with_sizes([*map(len, pages)]), strict=True):
            page.copy_(source)

    def synchronize(self) -> None:
        wait_for_device(self._backend)


def wait_for_device(backend: Backend) -> None:
    try:
        backend.synchronize()
    except RuntimeError as error:  # a sticky CUDA error comes back from every call
        raise DeviceLostError(f"the device is lost: {one_line(error)}") from error


@contextmanager
def translate_oom() -> Iterator[None]:
    """Raise PyTorch's out-of-memory errors as `MemoryError`: the step loop knows no torch."""
    try:
        yield
    except RuntimeError as error:
        known_text = any(text in str(error) for text in _OUT_OF_MEMORY)
        if known_text or isinstance(error, torch.OutOfMemoryError):
            raise MemoryError(str(error)) from error
        raise
