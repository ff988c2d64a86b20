"""A model on a device, which takes batches and draws. It may be in another process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

import torch

from tercet_engine.types.errors import one_line
from tercet_engine.types.plan import DeviceLostError
from tercet_kernels.interface import (
    Backend,
    Batch,
    Cache,
    CacheShape,
    Capacity,
    Operations,
    Samples,
    SamplingRow,
)

if TYPE_CHECKING:
    from tercet_engine.vision.towers import VisionTower

# Only PyTorch's GPU allocator has an error type of its own.
_OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


class CausalLM(Protocol):
    @property
    def cache_shapes(self) -> Sequence[CacheShape]: ...

    def forward(self, ops: Operations[Any], caches: Sequence[Cache]) -> Any:
        """The logits of the rows that sample."""


class Device(Protocol):
    def forward(self, batch: Batch) -> None:
        """Start a forward pass."""

    def sample(self, draws: Sequence[SamplingRow]) -> Samples:
        """Start picking tokens from the logits of the last pass."""

    def run_vision_stage(self, stage: int, x: torch.Tensor) -> torch.Tensor:
        """Put `x` through one stage of the vision tower."""

    def synchronize(self) -> None:
        """Wait for all that was started. It raises `DeviceLostError` if no more can be done."""


class LocalDevice:
    """It owns the KV tensors."""

    def __init__(
        self,
        model: CausalLM,
        backend: Backend,
        blocks: int,
        capacity: Capacity,
        tower: "VisionTower | None" = None,
    ) -> None:
        caches = [backend.cache(shape, blocks) for shape in model.cache_shapes]
        self._backend = backend
        self._tower = tower
        self._program = backend.record(lambda ops: model.forward(ops, caches), capacity)

    def forward(self, batch: Batch) -> None:
        self._logits = self._program(batch)

    def sample(self, draws: Sequence[SamplingRow]) -> Samples:
        return self._backend.sample(self._logits, draws)

    def run_vision_stage(self, stage: int, x: torch.Tensor) -> torch.Tensor:
        assert self._tower is not None
        return self._tower.advance(stage, x)

    def synchronize(self) -> None:
        wait_for_device(self._backend)


def wait_for_device(backend: Backend) -> None:
    try:
        backend.synchronize()
    except RuntimeError as error:  # a sticky CUDA error comes back from every call
        raise DeviceLostError(f"the device is lost: {one_line(error)}") from error


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise what the step loop understands: it knows nothing of torch."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or any(
            s in str(error) for s in _OUT_OF_MEMORY
        ):
            raise MemoryError(str(error)) from error
        raise
