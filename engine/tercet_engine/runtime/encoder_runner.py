"""Computes the steps of an embedder or a reranker."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np

from tercet_engine.models.embedders.pooling import Vectors
from tercet_engine.models.encoder import Inputs
from tercet_engine.runtime.device import translate_oom, wait_for_device
from tercet_engine.types.encoding import QueuedInput, Tokens
from tercet_engine.types.plan import Failure
from tercet_kernels.interface import Backend

_NOT_FINITE = Failure("the model's output is not finite")


class EncoderDevice(Protocol):
    """An encoder on a device. It may be in this process, or in a worker."""

    def encode(self, inputs: Sequence[Tokens]) -> Vectors:
        """A vector for each. A reranker's has one value, the logit of its score."""

    def synchronize(self) -> None:
        """As `Device.synchronize`."""


class EncoderRunner:
    def __init__(self, device: EncoderDevice) -> None:
        self._device = device
        self._plan: Sequence[QueuedInput] = []

    def launch(self, plan: Sequence[QueuedInput]) -> None:
        self._plan = plan

    def collect(self) -> list[Sequence[float] | Failure]:
        vectors = self._device.encode([each.request.tokens for each in self._plan])
        rows = zip(vectors, np.all(np.isfinite(vectors), axis=1), strict=True)
        return [array("f", row.tobytes()) if finite else _NOT_FINITE for row, finite in rows]

    def discard(self) -> None:
        self._device.synchronize()

    def forget(self, request_ids: Iterable[int]) -> None:
        """Nothing is kept between steps."""


class Encoder(EncoderDevice):
    """`model` is a `PackedEncoder` or an `EagerEncoder`. Each result is cut to `dimensions`."""

    def __init__(
        self,
        model: Callable[[Inputs, Inputs, Sequence[int]], Vectors],
        dimensions: int | None,
        backend: Backend,
    ) -> None:
        self._model = model
        self._dimensions = dimensions
        self._backend = backend

    def encode(self, inputs: Sequence[Tokens]) -> Vectors:
        token_ids, types, pooling_starts = zip(*inputs, strict=True)
        with translate_oom():
            vectors = self._model(token_ids, types if any(types) else (), pooling_starts)
        # sentence-transformers does not normalize again after the cut.
        return vectors[:, : self._dimensions]

    def synchronize(self) -> None:
        wait_for_device(self._backend)
