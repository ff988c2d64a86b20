"""Zeroed memory from mmap, whose pages take physical memory only once they are written."""

import ctypes
import mmap
from contextlib import suppress

import torch

from tercet_kernels.cpu.topology import HUGE_PAGE

_SLAB_BYTES = 256 * 2**20
_CACHE_LINE = 64


def reserve(size: int) -> torch.Tensor:
    """`size` bytes, on huge pages if available, which are much faster to read sequentially."""
    return torch.frombuffer(_map(size), dtype=torch.uint8)


def _map(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def trim_heap() -> None:
    """Return freed memory to the OS, or glibc keeps hundreds of MB of temporaries from loading."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


class Arena:
    """A bump allocator for tensors, so that small ones share huge pages."""

    def __init__(self) -> None:
        self._slab, self._used = torch.empty(0, dtype=torch.uint8), 0

    def zeros(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        if self._used + size > len(self._slab):
            self._memory = _map(max(size, _SLAB_BYTES))
            self._slab, self._used = torch.frombuffer(self._memory, dtype=torch.uint8), 0
        start, self._used = self._used, self._used + size + -size % _CACHE_LINE
        return self._slab[start : start + size].view(dtype).view(shape)

    def shrink(self, last: torch.Tensor, *shape: int) -> torch.Tensor:
        """Keep only the start of the tensor that was allocated last, in this shape."""
        end, self._used = self._used, last.data_ptr() - self._slab.data_ptr()
        kept = self.zeros(*shape, dtype=last.dtype)
        self._slab[self._used : end].zero_()
        # No later tensor may fit in this slab, so its whole pages go back to the OS.
        first = self._used + -(self._slab.data_ptr() + self._used) % HUGE_PAGE
        if first + HUGE_PAGE <= end:
            self._memory.madvise(mmap.MADV_DONTNEED, first)
        return kept
