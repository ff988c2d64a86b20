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
from tercet_kernels.interface import Backend, Batch, Capacity, Carried, Sample, Samples, Span

# Only PyTorch's GPU allocator has an error type of its own.
_OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


@dataclass
class _Step:
    sampling: list[Chunk]
    logits: torch.Tensor
    samples: Samples | None = None

    def first_samples(self) -> Iterator[tuple[Chunk, int]]:
        """Each chunk that samples, and where its samples begin."""
        counts = (1 + len(chunk.drafts) for chunk in self.sampling)
        return zip(self.sampling, accumulate(counts, initial=0), strict=False)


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
            [token_id for chunk in plan for token_id in (*chunk.token_ids, *chunk.drafts)],
            [Span(c.start, c.rows, c.blocks, c.samples + len(c.drafts)) for c in plan],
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
            samples = step.samples.wait()
            result = {
                chunk.request.id: _tokens(samples[first : first + 1 + len(chunk.drafts)])
                for chunk, first in step.first_samples()
            }
            if self._in_flight:
                self._start_sampling(result)
        return result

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
        index_of = {chunk.request.id: first for chunk, first in before.first_samples()}
        ends = accumulate(chunk.rows for chunk in plan)
        rows = {
            end - 1: index_of[c.request.id] for end, c in zip(ends, plan, strict=True) if c.follows
        }
        return Carried(before.samples, rows)

    def _start_sampling(self, latest: Result) -> None:
        """`latest` has the tokens that have arrived since the step was planned."""
        [step] = self._in_flight
        draws = []
        for chunk in step.sampling:
            output = chunk.output
            if chunk.follows:
                tokens = latest[chunk.request.id]
                output += (0 if isinstance(tokens, Failure) else tokens[0].id,)
            draws.append(draw_for(chunk.request, output))
            for draft in chunk.drafts:
                output += (draft,)
                draws.append(draw_for(chunk.request, output))
        step.samples = self._backend.sample(step.logits, draws)


def _tokens(samples: list[Sample | None]) -> list[Token] | Failure:
    """A row that fails after a draft is no failure yet: the draft may be wrong."""
    tokens = []
    for sample in samples:
        if sample is None:
            break
        tokens.append(Token(*sample))
    return tokens or Failure("the model's logits are not finite")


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
