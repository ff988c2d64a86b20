"""Drafts from the checkpoint's own multi-token head.

The head's keys and values are one more layer of the model's KV blocks, written after every step.
So they are held, shared, saved and freed with the rest. At a position they depend on the next
token too, so the last of a cached prefix may be another continuation's. That can only cost a draft.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from tercet_engine.runtime.device import Device, translate_oom
from tercet_engine.runtime.image_rows import rope_positions
from tercet_engine.runtime.runner import adapters_by_row
from tercet_engine.runtime.sampling_rows import sampling_row
from tercet_engine.runtime.speculation import Drafter
from tercet_engine.scheduler.cost_model import CostModel
from tercet_engine.speculation.calibration import ModelDrafts
from tercet_engine.types.plan import Chunk, Decode, Offer, Plan, TokenView
from tercet_kernels.caches import BLOCK_SIZE
from tercet_kernels.interface import Batch, PendingTokens, Sample, Samples, Span

_TOP_LOGITS = 32  # a draft may come from a screened LM head's estimates of the others


class MtpDrafter(Drafter):
    def __init__(self, device: Device, cost: CostModel) -> None:
        self._device, self._cost = device, cost
        self._drafts: dict[int, ModelDrafts] = {}
        # For each request whose hidden states the device has: their positions, and the first's row.
        self._hidden: dict[int, tuple[range, int]] = {}

    def fill_cache(self, plan: Plan, batch: Batch, samples: Samples) -> None:
        """For `ModelRunner`. A row that samples is followed by its sample, even after a draft."""
        next_tokens = [token_id for chunk in plan for token_id in _known_next_tokens(chunk)]
        sampled = {row: index for index, row in enumerate(batch.sampled_rows())}
        spans = [span._replace(samples=0) for span in batch.spans]
        pending = PendingTokens(samples, sampled) if sampled else None
        self._device.fill_mtp_cache(
            Batch(next_tokens, spans, None, pending, batch.adapters, batch.rope_positions)
        )
        first_rows = accumulate([chunk.rows for chunk in plan], initial=0)
        self._hidden = {
            chunk.request.id: (range(chunk.start, chunk.start + chunk.rows), first)
            for chunk, first in zip(plan, first_rows, strict=False)
        }

    def offer(self, decode: Decode, batch_size: int) -> Offer:
        request, position = decode.request, _position(decode)
        if request.id not in self._hidden:
            return Offer()
        drafts = self._drafts.get(request.id) or self._drafts.setdefault(request.id, ModelDrafts())
        drafts.follow(decode.output)
        cost = self._cost.decode(batch_size) / batch_size + self._cost.attend(position, 1)
        return Offer(drafts.expected_chances(_most_drafts(decode)), cost)

    def propose(self, decodes: Sequence[Decode]) -> dict[int, list[int]]:
        """One pass of the head for each draft. The first takes the model's hidden states."""
        hidden, self._hidden = self._hidden, {}
        going = []  # each reply, with the row of its hidden state
        for decode in decodes:
            positions, first = hidden[decode.request.id]
            if _position(decode) in positions:
                going.append((decode, first + positions.index(_position(decode))))
                self._drafts[decode.request.id].begin_round(decode)
        started = [decode.request.id for decode, _ in going]
        while going:
            decodes, rows = zip(*going, strict=True)
            results = enumerate(zip(decodes, self._run(decodes, rows), strict=True))
            going = [(decode, row) for row, (decode, new) in results if self._add(decode, new)]
        return {request_id: self._drafts[request_id].worth_verifying() for request_id in started}

    def forget(self, request_ids: Collection[int]) -> None:
        for request_id in request_ids:
            self._drafts.pop(request_id, None)

    def reset_cache(self) -> None:
        self._hidden = {}

    def _run(self, decodes: Sequence[Decode], rows: Sequence[int]) -> list[Sample | None]:
        chunks = []
        for decode in decodes:
            drafted = self._drafts[decode.request.id].token_ids
            output = TokenView(decode.output, len(decode.output), tuple(drafted))
            token_ids = drafted[-1:] or decode.output[-1:] or decode.request.prompt[-1:]
            start = _position(decode) + len(drafted)
            chunks.append(
                Chunk(decode.request, output, start, token_ids, decode.tables, samples=True)
            )
        plan = Plan(chunks)
        batch = Batch(
            [chunk.token_ids[0] for chunk in plan],
            [Span(chunk.start, 1, chunk.tables, 1) for chunk in plan],
            adapters=adapters_by_row(plan),
            rope_positions=rope_positions(plan),
            top_logits=_TOP_LOGITS,
        )
        draws = [replace(sampling_row(c.request, c.output), logprobs=0) for c in plan]
        with translate_oom():
            self._device.forward_mtp(batch, rows)
            return self._device.sample(draws).wait()

    def _add(self, decode: Decode, sample: Sample | None) -> bool:
        """Returns whether its reply goes on to another draft."""
        drafts = self._drafts[decode.request.id]
        if sample is None or not drafts.add(sample.token_id, sample.logprob or 0):
            return False
        is_end = sample.token_id in decode.request.end_tokens
        return not is_end and len(drafts.token_ids) < _most_drafts(decode)


def _known_next_tokens(chunk: Chunk) -> Iterator[int]:
    """For each row. A row that samples gets 0."""
    prompt, first = chunk.request.prompt, chunk.start + 1
    for position in range(first, first + chunk.rows - chunk.logit_rows):
        beyond = position - len(prompt)
        yield prompt[position] if beyond < 0 else chunk.output.tokens[beyond]
    yield from [0] * chunk.logit_rows


def _position(decode: Decode) -> int:
    """Of the row that sampled the reply's last token."""
    return len(decode.request.prompt) + len(decode.output) - 2


def _most_drafts(decode: Decode) -> int:
    """Each takes a position in the blocks that the reply already holds, which is two at least."""
    return min(decode.max_drafts, len(decode.tables[0]) * BLOCK_SIZE - _position(decode))
