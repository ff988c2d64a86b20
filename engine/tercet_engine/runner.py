"""Turns a plan into one forward pass and one sampling call."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import torch

from tercet_engine.draws import draw_for, draw_of
from tercet_engine.errors import one_line
from tercet_engine.grammar.guides import Guides, Place
from tercet_engine.plan import Chunk, DeviceLostError, Failure, Plan, Result, Token
from tercet_kernels.interface import (
    Backend,
    Batch,
    Cache,
    CacheShape,
    Capacity,
    Carried,
    Operations,
    Sample,
    Samples,
    Span,
)

# Only PyTorch's GPU allocator has an error type of its own.
_OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


class Model(Protocol):
    @property
    def cache_shapes(self) -> Sequence[CacheShape]: ...

    def forward(self, ops: Operations[Any], caches: Sequence[Cache]) -> Any:
        """The logits of the rows that sample."""


@dataclass
class _Step:
    sampling: list[Chunk]
    logits: torch.Tensor
    samples: Samples | None = None

    def first_samples(self) -> Iterator[tuple[Chunk, int]]:
        """Each chunk that has draws, and where its samples begin."""
        counts = (chunk.draws for chunk in self.sampling)
        return zip(self.sampling, accumulate(counts, initial=0), strict=False)


class ModelRunner:
    """The `Runner` of a model on one device. It owns the KV tensors.

    When steps overlap, only the forward pass runs ahead. Its sampling starts once the step before
    is collected, while that pass keeps the device busy. So a draw always knows the whole reply.
    """

    def __init__(
        self,
        model: Model,
        backend: Backend,
        blocks: int,
        capacity: Capacity,
        guides: Guides | None = None,
    ) -> None:
        caches = [backend.cache(shape, blocks) for shape in model.cache_shapes]
        self._backend = backend
        self._guides = guides
        self._forward = backend.record(lambda ops: model.forward(ops, caches), capacity)
        self._in_flight: list[_Step] = []

    def launch(self, plan: Plan) -> None:
        token_ids = [token_id for chunk in plan for token_id in (*chunk.token_ids, *chunk.drafts)]
        batch = Batch(
            token_ids,
            [Span(c.start, c.rows, c.blocks, c.draws) for c in plan],
            _write_in_images(plan, token_ids),
            carried=self._carried(plan),
            adapters=_adapters(plan),
        )
        with plain_errors():
            self._in_flight.append(_Step([c for c in plan if c.draws], self._forward(batch)))
            if len(self._in_flight) == 1:
                self._start_sampling({})

    def collect(self) -> Result:
        step = self._in_flight.pop(0)
        assert step.samples is not None
        with plain_errors():
            samples = step.samples.wait()
            result = {
                chunk.request.id: self._tokens(chunk, samples[first : first + chunk.draws])
                for chunk, first in step.first_samples()
            }
            if self._in_flight:
                self._start_sampling(result)
        return result

    def discard(self) -> None:
        self._in_flight.clear()
        wait_for_device(self._backend)

    def forget(self, request_ids: Iterable[int]) -> None:
        if self._guides:
            self._guides.forget(request_ids)

    def _carried(self, plan: Plan) -> Carried | None:
        if not any(chunk.follows for chunk in plan):
            return None
        [before] = self._in_flight
        assert before.samples is not None
        index_of = {c.request.id: first + len(c.scored) for c, first in before.first_samples()}
        ends = accumulate(chunk.rows for chunk in plan)
        rows = {
            end - 1: index_of[c.request.id] for end, c in zip(ends, plan, strict=True) if c.follows
        }
        return Carried(before.samples, rows)

    def _start_sampling(self, latest: Result) -> None:
        """`latest` has the tokens that have arrived since the step was planned."""
        [step] = self._in_flight
        places = {c.request.id: _place(c, latest) for c in step.sampling if c.samples}
        guided = [place for place in places.values() if place.request.grammar]
        masks = self._guides.masks(guided) if self._guides and guided else {}
        draws = []
        for chunk in step.sampling:
            request = chunk.request
            for token_id in chunk.scored:
                draws.append(draw_of(token_id, request.sampling.logprobs))
            for drafted in range(chunk.samples + len(chunk.drafts)):
                output = places[request.id].output + tuple(chunk.drafts[:drafted])
                draws.append(draw_for(request, output))
                if request.grammar:
                    draws[-1].mask = masks[request.id][drafted]
        step.samples = self._backend.sample(step.logits, draws)

    def _tokens(self, chunk: Chunk, samples: list[Sample | None]) -> list[Token] | Failure:
        """A row that fails after a draft is no failure yet: the draft may be wrong."""
        tokens = []
        for sample in samples:
            if sample is None:
                break
            tokens.append(Token(*sample))
        scored = len(chunk.scored)
        if len(tokens) < scored + chunk.samples:
            return Failure("the model's logits are not finite")
        if not (self._guides and chunk.request.grammar and chunk.samples):
            return tokens
        kept = self._guides.advance(chunk.request.id, tokens[scored:], chunk.drafts)
        return kept if isinstance(kept, Failure) else tokens[:scored] + kept


def _write_in_images(plan: Plan, token_ids: list[int]) -> torch.Tensor | None:
    """The step's rows of images. Their places in `token_ids` are made to point to them."""
    parts, count, first = [], 0, 0
    for chunk in plan:
        for patch in chunk.request.patches:
            if rows := patch.within(chunk.start, chunk.start + chunk.rows):
                at = first + patch.start + rows.start - chunk.start
                token_ids[at : at + len(rows)] = range(-1 - count, -1 - count - len(rows), -1)
                parts.append(patch.rows[rows.start : rows.stop])
                count += len(rows)
        first += chunk.rows
    return torch.cat(parts) if parts else None


def _adapters(plan: Plan) -> list[int]:
    if all(chunk.request.adapter < 0 for chunk in plan):
        return []
    return [chunk.request.adapter for chunk in plan for _ in range(chunk.rows)]


def _place(chunk: Chunk, latest: Result) -> Place:
    output = chunk.output
    if chunk.follows:
        tokens = latest[chunk.request.id]
        output += (0 if isinstance(tokens, Failure) else tokens[-1].id,)
    return Place(chunk.request, output, chunk.drafts)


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
