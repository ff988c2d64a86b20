"""Turns a plan into one forward pass and one sampling call."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from tercet_engine.grammar.matchers import GrammarMatchers
from tercet_engine.runtime.device import Device, translate_oom
from tercet_engine.runtime.image_rows import merge_input_embeddings, rope_positions, visible_ends
from tercet_engine.runtime.sampling_rows import forced_row, sampling_row
from tercet_engine.types.plan import Chunk, ChunkResult, Failure, Plan, StepResult, Token, TokenView
from tercet_kernels.interface import Batch, PendingTokens, Sample, Samples, Span


@dataclass
class _Step:
    chunks: list[Chunk]
    """Those that need logits."""
    samples: Samples | None = None

    def with_offsets(self) -> Iterator[tuple[Chunk, int]]:
        """Each chunk, and the index of its first sample."""
        counts = (chunk.logit_rows for chunk in self.chunks)
        return zip(self.chunks, accumulate(counts, initial=0), strict=False)


class ModelRunner:
    """The `Runner` of a model that generates.

    When steps overlap, only the forward pass runs ahead. Sampling starts once the previous step is
    collected, while that pass keeps the device busy. So penalties and grammars see every token.
    """

    def __init__(self, device: Device, matchers: GrammarMatchers | None = None) -> None:
        self._device = device
        self._matchers = matchers
        self._in_flight: list[_Step] = []

    def launch(self, plan: Plan) -> None:
        token_ids = [token_id for chunk in plan for token_id in (*chunk.token_ids, *chunk.drafts)]
        batch = Batch(
            token_ids,
            [Span(c.start, c.rows, c.tables, c.logit_rows, c.state, c.saves) for c in plan],
            merge_input_embeddings(plan, token_ids),
            pending=self._pending_tokens(plan),
            adapters=_adapters(plan),
            rope_positions=rope_positions(plan),
            visible_ends=visible_ends(plan),
        )
        with translate_oom():
            self._device.forward(batch)
            self._in_flight.append(_Step([chunk for chunk in plan if chunk.logit_rows]))
            if len(self._in_flight) == 1:
                self._start_sampling({})

    def collect(self) -> StepResult:
        step = self._in_flight.pop(0)
        assert step.samples is not None
        with translate_oom():
            samples = step.samples.wait()
            result = {
                chunk.request.id: self._result(chunk, samples[first : first + chunk.logit_rows])
                for chunk, first in step.with_offsets()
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

    def _pending_tokens(self, plan: Plan) -> PendingTokens | None:
        """Which of the previous step's samples replaces each placeholder, on the device."""
        if not any(chunk.has_placeholder for chunk in plan):
            return None
        [previous] = self._in_flight
        assert previous.samples is not None
        index_of = {c.request.id: first + len(c.scored) for c, first in previous.with_offsets()}
        ends = zip(accumulate(chunk.rows for chunk in plan), plan, strict=True)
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

    def _result(self, chunk: Chunk, samples: list[Sample | None]) -> ChunkResult | Failure:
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


def _adapters(plan: Plan) -> list[int]:
    if all(chunk.request.adapter < 0 for chunk in plan):
        return []
    return [chunk.request.adapter for chunk in plan for _ in range(chunk.rows)]


def _output_so_far(chunk: Chunk, previous: StepResult) -> TokenView:
    if not chunk.has_placeholder:
        return chunk.output
    result = previous[chunk.request.id]
    return chunk.output.followed_by(0 if isinstance(result, Failure) else result.tokens[-1].id)
