"""Keeps the cpu backend's packed matrices on disk, so that the next start only has to read them.

An entry holds their tensors, each at a multiple of 64 bytes, then an index in JSON, and then that
index's length. The index has the matrices in the order in which the model loads them.
"""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tercet_engine.disk_cache.cache_folder import OVERHEAD, Bytes, CacheFolder
from tercet_engine.models.projections import Matmul, MatrixCache
from tercet_engine.types.errors import CancelCheck
from tercet_kernels.cpu.memory import reserve
from tercet_kernels.cpu.packing import PackedMatrix
from tercet_kernels.interface import Stack

logger = logging.getLogger(__name__)

_ALIGNMENT = 64


class PackedWeights(MatrixCache):
    """For one load. `key` must cover all that the matrices depend on."""

    def __init__(self, folder: CacheFolder, key: str) -> None:
        self._folder, self._key = folder, key
        self._made: list[Sequence[Matmul]] = []
        # It is read, not mapped: huge pages are faster, and the file may be deleted or changed.
        payload = folder.read(key, lambda size: reserve(size).numpy())
        self.is_warm = payload is not None
        self._stored = iter(()) if payload is None else _decode(payload)
        if self.is_warm:
            folder.touch([key])
            logger.info("the packed weights come from the cache")

    def get(self, make: Callable[[], Sequence[Matmul]]) -> Sequence[Matmul]:
        if self.is_warm:
            return next(self._stored)
        self._made.append(matmuls := make())
        return matmuls

    def get_stack(self, make: Callable[[], Stack]) -> Stack:
        return [matmul.matrix for matmul in self.get(lambda: [*map(Matmul, make())])]

    def save(self, check_cancelled: CancelCheck) -> None:
        parts = _encode(self._made)
        if (size := sum(map(len, parts)) + OVERHEAD) > self._folder.limit:
            logger.info("the packed weights are not cached, as they exceed --cache-bytes")
        elif self._folder.make_room(size):
            self._folder.write(self._key, parts, check_cancelled)
            self._folder.trim()  # another process may have taken the same room


def _encode(groups: Sequence[Sequence[Matmul]]) -> list[Bytes]:
    parts: list[Bytes] = []
    size = 0

    def add(tensor: Tensor | None) -> list[Any] | None:
        nonlocal size
        if tensor is None:
            return None
        start, padding = size, -tensor.nbytes % _ALIGNMENT
        parts.extend([tensor.flatten().view(torch.uint8).numpy(), np.zeros(padding, np.uint8)])
        size += tensor.nbytes + padding
        return [start, size - padding, str(tensor.dtype).removeprefix("torch."), tensor.shape]

    index = [
        [[m.format, m.inputs, m.outputs, [*map(add, (order, *m.tensors))]] for m, order in group]
        for group in groups
    ]
    text = json.dumps(index).encode()
    return [*parts, np.frombuffer(text + len(text).to_bytes(8), np.uint8)]


def _decode(payload: Bytes) -> Iterator[Sequence[Matmul]]:
    memory, length = torch.from_numpy(payload), int.from_bytes(payload[-8:].tobytes())

    def view(start: int, end: int, dtype: str, shape: list[int]) -> Tensor:
        return memory[start:end].view(getattr(torch, dtype)).view(shape)

    def matmul(format: str, inputs: int, outputs: int, places: list[Any]) -> Matmul:
        order, *tensors = (place and view(*place) for place in places)
        return Matmul(PackedMatrix(format, inputs, outputs, tensors), order)

    for group in json.loads(payload[-8 - length : -8].tobytes()):
        yield [matmul(*each) for each in group]
