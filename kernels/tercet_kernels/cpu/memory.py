"""Zeroed memory straight from the operating system, which backs a page when it is first written."""

import ctypes
import mmap
from contextlib import suppress

import torch

_SLAB_BYTES = 256 * 2**20
_CACHE_LINE = 64


def reserve(size: int) -> torch.Tensor:
    """`size` bytes, on huge pages where there are any: streaming through them is much faster."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def trim_heap() -> None:
    """Give freed memory back. Otherwise glibc keeps a load's working copies, by hundreds of MB."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


class Arena:
    """Lays tensors end to end, so that small ones share huge pages."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        if size > len(self._rest):
            self._rest = reserve(max(size, _SLAB_BYTES))
        tensor = self._rest[:size].view(dtype).view(shape)
        self._rest = self._rest[size + -size % _CACHE_LINE :]
        return tensor
