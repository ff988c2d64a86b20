"""Turns a plan into one forward pass and one sampling call."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import torch

from tercet_engine.draws import draw_for
from tercet_engine.errors import one_line
from tercet_engine.models.decoder import Decoder
from tercet_engine.plan import Chunk, DeviceLostError, Failure, Plan, Result, Token
from tercet_kernels.interface import Backend, Batch, Capacity, Carried, Samples, Span

# Only PyTorch's GPU allocator has an error type of its own.
_OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


@dataclass
class _Step:
    sampling: list[Chunk]
    logits: torch.Tensor
    samples: Samples | None = None


class ModelRunner:
    """The `Runner` of a model on one device. It owns the KV tensors.

    When steps overlap, only the forward pass runs ahead. Its sampling starts once the step before
    is collected, while that pass keeps the device busy. So a draw always knows the whole reply.
    """

    def __init__(self, model: Decoder, backend: Backend, blocks: int, capacity: Capacity) -> None:
        caches = [backend.cache(shape, blocks) for shape in model.architecture.cache_shapes]
        self._backend = backend
        self._forward = backend.record(lambda ops: model.forward(ops, caches), capacity)
        self._in_flight: list[_Step] = []

    def launch(self, plan: Plan) -> None:
        batch = Batch(
            [token_id for chunk in plan for token_id in chunk.token_ids],
            [Span(c.start, len(c.token_ids), c.blocks, c.samples) for c in plan],
            carried=self._carried(plan),
        )
        with _plain_errors():
            self._in_flight.append(_Step([c for c in plan if c.samples], self._forward(batch)))
            if len(self._in_flight) == 1:
                self._start_sampling({})

    def collect(self) -> Result:
        step = self._in_flight.pop(0)
        assert step.samples is not None
        with _plain_errors():
            request_ids = [chunk.request.id for chunk in step.sampling]
            samples = dict(zip(request_ids, step.samples.wait(), strict=True))
            if self._in_flight:
                self._start_sampling({i: s.token_id for i, s in samples.items() if s})
        return {
            request_id: [Token(*sample)] if sample else Failure("the model's logits are not finite")
            for request_id, sample in samples.items()
        }

    def discard(self) -> None:
        self._in_flight.clear()
        try:
            self._backend.synchronize()
        except RuntimeError as error:  # a sticky CUDA error comes back from every call
            raise DeviceLostError(f"the device is lost: {one_line(error)}") from error

    def _carried(self, plan: Plan) -> Carried | None:
        if not any(chunk.follows for chunk in plan):
            return None
        [before] = self._in_flight
        assert before.samples is not None
        index_of = {chunk.request.id: index for index, chunk in enumerate(before.sampling)}
        ends = accumulate(len(chunk.token_ids) for chunk in plan)
        rows = {
            end - 1: index_of[c.request.id] for end, c in zip(ends, plan, strict=True) if c.follows
        }
        return Carried(before.samples, rows)

    def _start_sampling(self, latest: dict[int, int]) -> None:
        """`latest` has the tokens that have arrived since the step was planned."""
        [step] = self._in_flight
        draws = [
            draw_for(c.request, (*c.output, latest.get(c.request.id, 0)) if c.follows else c.output)
            for c in step.sampling
        ]
        step.samples = self._backend.sample(step.logits, draws)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Raise what the step loop understands: it knows nothing of torch."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or any(
            s in str(error) for s in _OUT_OF_MEMORY
        ):
            raise MemoryError(str(error)) from error
        raise
