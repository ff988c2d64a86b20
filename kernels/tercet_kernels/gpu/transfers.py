"""Copies between host and device that the host does not wait for."""

from collections.abc import Callable
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

_SLOTS = 4  # two steps may be in flight, and one of them may be half read


class Transfers:
    """Moves int32 words through a ring of pinned buffers.

    They are kept, not made for each step: freeing pinned memory after a sticky CUDA error aborts
    the process, before any request has been told.
    """

    def __init__(self, device: torch.device) -> None:
        self._slots = cycle([_Slot(device) for _ in range(_SLOTS)])

    def upload(self, words: np.ndarray, target: Tensor) -> None:
        slot = next(self._slots)
        staged = slot.take(len(words))
        staged.numpy()[:] = words
        target.copy_(staged, non_blocking=True)
        slot.mark()

    def download(self, source: Tensor) -> Callable[[], np.ndarray]:
        """The result waits for all that was started before this call, and gives the words."""
        slot = next(self._slots)
        staged = slot.take(source.numel()).view(source.shape)
        staged.copy_(source, non_blocking=True)
        slot.mark()

        def wait() -> np.ndarray:
            slot.wait()
            return staged.numpy()

        return wait


class _Slot:
    def __init__(self, device: torch.device) -> None:
        self._pinned = device.type == "cuda"
        # Blocking, because a thread that sleeps leaves its core to the event loop.
        self._copied = torch.cuda.Event(blocking=True) if self._pinned else None
        self._buffers: list[Tensor] = []  # the last is the largest

    def take(self, size: int) -> Tensor:
        self.wait()
        if not self._buffers or len(self._buffers[-1]) < size:
            room = max(2 * size, 2**16)
            self._buffers.append(torch.empty(room, dtype=torch.int32, pin_memory=self._pinned))
        return self._buffers[-1][:size]

    def mark(self) -> None:
        if self._copied is not None:
            self._copied.record()

    def wait(self) -> None:
        if self._copied is not None:
            self._copied.synchronize()
