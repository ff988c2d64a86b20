"""Zeroed memory from mmap, whose pages take physical memory only once they are written."""

import ctypes
import mmap
from contextlib import suppress

import torch

_SLAB_BYTES = 256 * 2**20
_CACHE_LINE = 64


def reserve(size: int) -> torch.Tensor:
    """`size` bytes, on huge pages if available, which are much faster to read sequentially."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def trim_heap() -> None:
    """Return freed memory to the OS, or glibc keeps hundreds of MB of temporaries from loading."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


class Arena:
    """A bump allocator for tensors, so that small ones share huge pages."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        if size > len(self._free):
            self._free = reserve(max(size, _SLAB_BYTES))
        tensor = self._free[:size].view(dtype).view(shape)
        self._free = self._free[size + -size % _CACHE_LINE :]
        return tensor
