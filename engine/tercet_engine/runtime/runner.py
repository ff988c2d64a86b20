"""Turns a plan into one forward pass and one sampling call."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

import torch

from tercet_engine.grammar.matchers import GrammarMatchers, Place
from tercet_engine.runtime.device import Device, plain_errors
from tercet_engine.runtime.sampling_rows import forced_row, sampling_row
from tercet_engine.types.plan import Chunk, Failure, Plan, Result, Token
from tercet_kernels.interface import Batch, Carried, Sample, Samples, Span


@dataclass
class _Step:
    sampling: list[Chunk]
    samples: Samples | None = None

    def first_samples(self) -> Iterator[tuple[Chunk, int]]:
        """Each chunk that has draws, and where its samples begin."""
        counts = (chunk.draws for chunk in self.sampling)
        return zip(self.sampling, accumulate(counts, initial=0), strict=False)


class ModelRunner:
    """The `Runner` of a model that generates.

    When steps overlap, only the forward pass runs ahead. Its sampling starts once the step before
    is collected, while that pass keeps the device busy. So a draw always knows the whole reply.
    """

    def __init__(self, device: Device, matchers: GrammarMatchers | None = None) -> None:
        self._device = device
        self._matchers = matchers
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
            self._device.forward(batch)
            self._in_flight.append(_Step([chunk for chunk in plan if chunk.draws]))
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
        self._device.synchronize()

    def forget(self, request_ids: Iterable[int]) -> None:
        if self._matchers:
            self._matchers.forget(request_ids)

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
        masks = self._matchers.masks(guided) if self._matchers and guided else {}
        draws = []
        for chunk in step.sampling:
            request = chunk.request
            for token_id in chunk.scored:
                draws.append(forced_row(token_id, request.sampling.logprobs))
            for drafted in range(chunk.samples + len(chunk.drafts)):
                output = places[request.id].output + tuple(chunk.drafts[:drafted])
                draws.append(sampling_row(request, output))
                if request.grammar:
                    draws[-1].mask = masks[request.id][drafted]
        step.samples = self._device.sample(draws)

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
        if not (self._matchers and chunk.request.grammar and chunk.samples):
            return tokens
        kept = self._matchers.advance(chunk.request.id, tokens[scored:], chunk.drafts)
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
