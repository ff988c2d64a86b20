"""Computes the steps of an embedder or a reranker."""

from array import array
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tercet_engine.models.embedders.pooling import Vectors
from tercet_engine.models.encoder import Inputs
from tercet_engine.runtime.device import Device, translate_oom, wait_for_device
from tercet_engine.types.plan import ChunkResult, Failure, Plan, StepResult
from tercet_kernels.interface import Backend

_NOT_FINITE = Failure("the model's output is not finite")


class EncoderRunner:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._plan: Plan = []

    def launch(self, plan: Plan) -> None:
        self._plan = plan

    def collect(self) -> StepResult:
        return self._device.embed(self._plan)

    def discard(self) -> None:
        self._device.synchronize()

    def forget(self, request_ids: Iterable[int]) -> None:
        """Nothing is kept between steps."""


class Encoder(Device):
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

    def embed(self, plan: Plan) -> StepResult:
        inputs, types = [c.token_ids for c in plan], [c.request.token_types for c in plan]
        starts = [chunk.request.pooling_start for chunk in plan]
        with translate_oom():
            vectors = self.encode(inputs, types if any(types) else (), starts)
        finite = np.all(np.isfinite(vectors), axis=1)
        return {
            chunk.request.id: ChunkResult(embedding=array("f", row.tobytes()))
            if ok
            else _NOT_FINITE
            for chunk, row, ok in zip(plan, vectors, finite, strict=True)
        }

    def synchronize(self) -> None:
        wait_for_device(self._backend)

    def encode(
        self, inputs: Inputs, token_types: Inputs = (), pooling_starts: Sequence[int] = ()
    ) -> Vectors:
        vectors = self._model(inputs, token_types, pooling_starts or [0] * len(inputs))
        # sentence-transformers does not normalize again after the cut.
        return vectors[:, : self._dimensions]
