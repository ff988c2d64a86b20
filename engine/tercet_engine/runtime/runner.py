"""Turns a plan into one forward pass and one sampling call."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import accumulate, compress, pairwise

from tercet_engine.grammar.matchers import GrammarMatchers
from tercet_engine.runtime.device import Device, translate_oom
from tercet_engine.runtime.image_rows import merge_input_embeddings, rope_positions, visible_ends
from tercet_engine.runtime.sampling_rows import forced_row, sampling_row, top_logits
from tercet_engine.types.plan import Chunk, ChunkResult, Failure, Plan, StepResult, Token, TokenView
from tercet_kernels.interface import Batch, PendingTokens, Sample, Samples, Span


@dataclass
class _Step:
    plan: Plan
    batch: Batch
    chunks: list[Chunk]
    """Those that need logits."""
    offsets: list[int]
    """The index of each one's first sample, and then the total."""
    samples: Samples | None = None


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

    def launch(self, plan: Plan) -> None:
        token_ids = [token_id for chunk in plan for token_id in (*chunk.token_ids, *chunk.drafts)]
        spans = [Span(c.start, c.rows, c.tables, c.logit_rows, c.state, c.saves) for c in plan]
        pending, top = self._pending_tokens(plan, spans), top_logits(plan)
        batch = Batch(token_ids, spans, None, pending, adapters_by_row(plan), top_logits=top)
        if any(chunk.request.input_embeddings for chunk in plan):
            batch = replace(
                batch,
                embeddings=merge_input_embeddings(plan, token_ids),
                rope_positions=rope_positions(plan),
                visible_ends=visible_ends(plan),
            )
        counts = [span.samples for span in spans]
        offsets = [0, *accumulate(filter(None, counts))]
        step = _Step(plan, batch, [*compress(plan, counts)], offsets)
        with translate_oom():
            self._device.forward(batch)
            self._in_flight.append(step)
            if len(self._in_flight) == 1:
                self._start_sampling({})

    def collect(self) -> StepResult:
        step = self._in_flight.pop(0)
        assert step.samples is not None
        with translate_oom():
            samples = step.samples.wait()
            result = {
                chunk.request.id: self._result(chunk, samples[first:end])
                for chunk, (first, end) in zip(step.chunks, pairwise(step.offsets), strict=True)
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

    def _pending_tokens(self, plan: Plan, spans: list[Span]) -> PendingTokens | None:
        """Which of the previous step's samples replaces each placeholder, on the device."""
        if not any(chunk.has_placeholder for chunk in plan):
            return None
        [previous] = self._in_flight
        assert previous.samples is not None
        firsts = zip(previous.chunks, previous.offsets, strict=False)
        index_of = {chunk.request.id: first + len(chunk.scored) for chunk, first in firsts}
        ends = zip(accumulate([span.length for span in spans]), plan, strict=True)
        rows = {end - 1: index_of[c.request.id] for end, c in ends if c.has_placeholder}
        return PendingTokens(previous.samples, rows)

    def _start_sampling(self, previous: StepResult) -> None:
        """`previous` has the tokens that have been sampled since this step was planned."""
        [step] = self._in_flight
        chunks = [(chunk, _output_so_far(chunk, previous)) for chunk in step.chunks]
        guided = [(c, output) for c, output in chunks if c.request.grammar and c.samples]
        masks = self._matchers.masks(guided) if self._matchers and guided else {}
        rows = []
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
        if len(samples) == chunk.samples and samples[0] and not chunk.request.grammar:
            return ChunkResult([Token(*samples[0])])  # most chunks: one new token, and no more
        tokens = []
        for sample in samples:
            if sample is None:  # not finite; harmless after a draft, which may be rejected
                break
            tokens.append(Token(*sample))
        scored = len(chunk.scored)
        if len(tokens) < scored + chunk.samples:
            return Failure("the model's logits are not finite")
        sampled: list[Token] | Failure = tokens[scored:]
        if self._matchers and chunk.request.grammar and chunk.samples:
            sampled = self._matchers.advance(chunk, tokens[scored:])
        return sampled if isinstance(sampled, Failure) else ChunkResult(sampled, tokens[:scored])


def adapters_by_row(plan: Plan) -> list[int]:
    if all(chunk.request.adapter < 0 for chunk in plan):
        return []
    return [chunk.request.adapter for chunk in plan for _ in range(chunk.rows)]


def _output_so_far(chunk: Chunk, previous: StepResult) -> TokenView:
    if not chunk.has_placeholder:
        return chunk.output
    result = previous[chunk.request.id]
    return chunk.output.followed_by(0 if isinstance(result, Failure) else result.tokens[-1].id)
