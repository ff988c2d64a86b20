"""Turns a plan into one forward pass and one sampling call."""

from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import accumulate, pairwise, repeat
from operator import attrgetter

from tercet_engine.grammar.matchers import GrammarMatchers
from tercet_engine.runtime.device import Device, translate_oom
from tercet_engine.runtime.image_rows import merge_input_embeddings, rope_positions, visible_ends
from tercet_engine.runtime.sampling_rows import DecodeRows, forced_row, sampling_row, top_logits
from tercet_engine.types.plan import Chunk, ChunkResult, Failure, Plan, StepResult, Token, TokenView
from tercet_kernels.interface import Batch, PendingTokens, Sample, Samples, Span, from_columns

_NOT_FINITE = Failure("the model's logits are not finite")


class _Step:
    def __init__(self, plan: Plan, batch: Batch) -> None:
        self.plan, self.batch = plan, batch
        self.samples: Samples | None = None
        self.chunks = [chunk for chunk in plan.chunks if chunk.logit_rows]
        counts, decodes = [chunk.logit_rows for chunk in self.chunks], plan.decodes.requests
        self.offsets = [*accumulate(counts, initial=len(decodes))]
        """The index of each chunk's first sample, and then the total. The decodes' come first."""
        self.new_tokens = {request.id: index for index, request in enumerate(decodes)}
        """By request id, the index of the sample that is its next token."""
        for chunk, first in zip(self.chunks, self.offsets, strict=False):
            self.new_tokens[chunk.request.id] = first + len(chunk.scored)


class ModelRunner:
    """The `Runner` of a model that generates.

    When steps overlap, only the forward pass runs ahead. Sampling starts once the previous step is
    collected, while that pass keeps the device busy. So penalties and grammars see every token.
    """

    def __init__(
        self,
        device: Device,
        matchers: GrammarMatchers | None = None,
        on_sampling: Callable[[Plan, Batch, Samples], None] | None = None,
    ) -> None:
        """`on_sampling` is called while the device still has a step's hidden states."""
        self._device = device
        self._matchers = matchers
        self._on_sampling = on_sampling
        self._in_flight: list[_Step] = []
        self._decode_rows = DecodeRows()

    def launch(self, plan: Plan) -> None:
        batch = _batch(plan, self._pending_tokens(plan))
        with translate_oom():
            self._device.forward(batch)
            self._in_flight.append(_Step(plan, batch))
            if len(self._in_flight) == 1:
                self._start_sampling(lambda chunk: chunk.output)

    def collect(self) -> StepResult:
        step = self._in_flight.pop(0)
        assert step.samples is not None

        def output_so_far(chunk: Chunk) -> TokenView:
            if not chunk.has_placeholder:
                return chunk.output
            sample = samples[step.new_tokens[chunk.request.id]]
            return chunk.output.followed_by(sample.token_id if sample else 0)

        with translate_oom():
            samples = step.samples.wait()
            decodes = [s.token_id if s else _NOT_FINITE for s in samples[: step.offsets[0]]]
            chunks = {
                chunk.request.id: self._result(chunk, samples[first:end])
                for chunk, (first, end) in zip(step.chunks, pairwise(step.offsets), strict=True)
            }
            if self._in_flight:
                self._start_sampling(output_so_far)
        return StepResult(chunks, decodes)

    def discard(self) -> None:
        self._in_flight.clear()
        self._device.synchronize()

    def forget(self, request_ids: Collection[int]) -> None:
        self._decode_rows.forget(request_ids)
        if self._matchers:
            self._matchers.forget(request_ids)

    def _pending_tokens(self, plan: Plan) -> PendingTokens | None:
        """Which of the previous step's samples replaces each placeholder, on the device."""
        if not self._in_flight:
            return None
        [previous], decodes = self._in_flight, plan.decodes
        assert previous.samples is not None
        index_of, known = previous.new_tokens, decodes.token_ids
        rows = {row: index_of[r.id] for row, r in enumerate(decodes.requests) if known[row] is None}
        firsts = accumulate([chunk.rows for chunk in plan.chunks], initial=len(known))
        for row, chunk in zip(firsts, plan.chunks, strict=False):
            if chunk.has_placeholder:
                rows[row] = index_of[chunk.request.id]
        return PendingTokens(previous.samples, rows) if rows else None

    def _start_sampling(self, output_so_far: Callable[[Chunk], TokenView]) -> None:
        """`output_so_far` adds any token that has been sampled since this step was planned."""
        [step] = self._in_flight
        rows = self._decode_rows.of(step.plan.decodes, output_so_far)
        chunks = [(chunk, output_so_far(chunk)) for chunk in step.chunks]
        guided = [(c, output) for c, output in chunks if c.request.grammar and c.samples]
        masks = self._matchers.masks(guided) if self._matchers and guided else {}
        for chunk, output in chunks:
            request = chunk.request
            for token_id in chunk.scored:
                rows.append(forced_row(token_id, request.sampling.logprobs))
            for drafted in range(chunk.samples + len(chunk.drafts)):
                before = output.followed_by(*chunk.drafts[:drafted]) if drafted else output
                rows.append(sampling_row(request, before))
                if request.grammar:
                    rows[-1].mask = masks[request.id][drafted]
        step.samples = self._device.sample(rows)
        if self._on_sampling:
            self._on_sampling(step.plan, step.batch, step.samples)

    def _result(self, chunk: Chunk, samples: list[Sample | None]) -> ChunkResult | Failure:
        tokens = []
        for sample in samples:
            if sample is None:  # not finite; harmless after a draft, which may be rejected
                break
            tokens.append(Token(*sample))
        scored = len(chunk.scored)
        if len(tokens) < scored + chunk.samples:
            return _NOT_FINITE
        sampled: list[Token] | Failure = tokens[scored:]
        if self._matchers and chunk.request.grammar and chunk.samples:
            sampled = self._matchers.advance(chunk, tokens[scored:])
        return sampled if isinstance(sampled, Failure) else ChunkResult(sampled, tokens[:scored])


def _batch(plan: Plan, pending: PendingTokens | None) -> Batch:
    decodes, chunks, ones = plan.decodes, plan.chunks, repeat(1)
    token_ids = [token_id or 0 for token_id in decodes.token_ids]
    token_ids += [token_id for c in chunks for token_id in (*c.token_ids, *c.drafts)]
    columns = decodes.starts, ones, decodes.tables, ones, decodes.states, decodes.saves
    spans = [*from_columns(Span, *columns)]
    spans += [Span(c.start, c.rows, c.tables, c.logit_rows, c.state, c.saves) for c in chunks]
    adapters, top = adapters_by_row(plan), top_logits(plan)
    batch = Batch(token_ids, spans, None, pending, adapters, top_logits=top)
    if not any(map(attrgetter("input_embeddings"), plan.requests)):
        return batch
    return replace(
        batch,
        embeddings=merge_input_embeddings(plan, token_ids),
        rope_positions=rope_positions(plan),
        visible_ends=visible_ends(plan),
    )


def adapters_by_row(plan: Plan) -> list[int]:
    adapters = [request.adapter for request in plan.decodes.requests]
    for chunk in plan.chunks:
        adapters += [chunk.request.adapter] * chunk.rows
    return adapters if max(adapters) >= 0 else []
