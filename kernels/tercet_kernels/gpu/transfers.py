"""Asynchronous copies between host and device."""

from collections.abc import Callable
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

_SLOTS = 4  # two steps may be in flight, and the host may still be reading a result


class Transfers:
    """Moves int32 words through a ring of pinned buffers.

    They are reused, not allocated for each step: freeing pinned memory after a sticky CUDA error
    aborts the process, before the error can be reported to any request.
    """

    def __init__(self, device: torch.device) -> None:
        self._slots = cycle([_Slot(device) for _ in range(_SLOTS)])

    def upload(self, words: np.ndarray, target: Tensor) -> None:
        slot = next(self._slots)
        staged = slot.take(len(words))
        staged.numpy()[:] = words
        target.copy_(staged, non_blocking=True)
        slot.record_event()

    def download(self, source: Tensor) -> Callable[[], np.ndarray]:
        """Start the copy. The returned function waits for it, and so for all earlier work."""
        slot = next(self._slots)
        staged = slot.take(source.numel()).view(source.shape)
        staged.copy_(source, non_blocking=True)
        slot.record_event()

        def wait() -> np.ndarray:
            slot.wait()
            return staged.numpy()

        return wait


class _Slot:
    def __init__(self, device: torch.device) -> None:
        self._pinned = device.type == "cuda"
        # A blocking event sleeps instead of spinning, which leaves the core to the event loop.
        self._copied = torch.cuda.Event(blocking=True) if self._pinned else None
        self._buffers: list[Tensor] = []  # the last is the largest

    def take(self, size: int) -> Tensor:
        self.wait()
        if not self._buffers or len(self._buffers[-1]) < size:
            capacity = max(2 * size, 2**16)
            self._buffers.append(torch.empty(capacity, dtype=torch.int32, pin_memory=self._pinned))
        return self._buffers[-1][:size]

    def record_event(self) -> None:
        if self._copied is not None:
            self._copied.record()

    def wait(self) -> None:
        if self._copied is not None:
            self._copied.synchronize()
