"""Drafts from a smaller model with the same vocabulary.

It has a pool of blocks of its own, and a request's part of that is freed along with the request.
"""

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tercet_engine.loading.spec import MemoryProfile
from tercet_engine.runtime.device import Device
from tercet_engine.runtime.runner import ModelRunner
from tercet_engine.runtime.speculation import Drafter
from tercet_engine.scheduler.blocks import BlockPool
from tercet_engine.scheduler.cost_model import CostModel
from tercet_engine.scheduler.sequence import SequenceState
from tercet_engine.speculation.calibration import ModelDrafts
from tercet_engine.types.errors import DeviceLostError
from tercet_engine.types.plan import Chunk, Decode, Failure, Offer, Plan, Request, StepResult
from tercet_kernels.caches import BLOCK_SIZE

logger = logging.getLogger(__name__)

# As a share of the model's step. One that was asked for drafts even if it is too large to pay.
_MAX_COST = 1 / 3


@dataclass(eq=False)
class _Reply:
    """One reply, as the draft model follows it."""

    sequence: SequenceState
    max_length: int
    """Of the output and its drafts: what the draft model's context leaves, or 0 after a failure."""
    unverified: Chunk | None = None
    """The last round, which stays in flight until it is known how much of it to keep."""
    drafts: ModelDrafts = field(default_factory=ModelDrafts)

    def follow(self, new: Sequence[int]) -> None:
        """Take the reply's new tokens, and keep what the last round has computed of them."""
        sequence, kept = self.sequence, 0
        if chunk := self.unverified:
            sequence.end_step(chunk)
            self.unverified = None
            if not new:  # the step failed
                return sequence.rollback(chunk)
            # The last draft was only sampled, and has no keys and values.
            pairs = zip(new[:-1], self.drafts.token_ids[:-1], strict=False)
            kept = 1 + next(i for i, (a, b) in enumerate([*pairs, (0, 1)]) if a != b)
            for token_id in new[:kept]:
                sequence.append(token_id)
            sequence.commit(chunk)
        for token_id in new[kept:]:
            sequence.append(token_id)
        return None

    def free(self) -> None:
        self.follow(())
        self.sequence.free()

    def give_up(self) -> None:
        self.sequence.evict()  # its blocks may hold what made it fail
        self.free()
        self.max_length = 0


class ModelDrafter(Drafter):
    """It samples with each request's seed, and so tends to draw as the model does.

    `vocabulary` is the ids that both models have. Either may have padded its embeddings.
    """

    def __init__(
        self, device: Device, profile: MemoryProfile, vocabulary: int, target_cost: CostModel
    ) -> None:
        self.pool = BlockPool(profile.blocks)
        self._groups, self._capacity, self._vocabulary = (
            profile.groups,
            profile.capacity,
            vocabulary,
        )
        self._cost = profile.cost_model or target_cost
        self._cost_scale = min(_MAX_COST * target_cost.decode(1) / self._cost.decode(1), 1)
        self._device, self._runner = device, ModelRunner(device)
        self._replies: dict[int, _Reply] = {}

    def offer(self, decode: Decode, batch_size: int) -> Offer:
        request, output, cost = decode.request, decode.output, self._cost
        if (reply := self._replies.get(request.id)) is None:
            reply = self._replies[request.id] = self._start(request)
        sequence = reply.sequence
        reply.follow(self._known(output[len(sequence.output) :]))
        reply.drafts.follow(output)
        sequence.take_cached_prefix()
        position = sequence.computed + sequence.uncomputed
        each = cost.decode(batch_size) / batch_size + cost.attend(position, 1)
        # The rest of the reply has to repay the prefill of what the draft model has not seen.
        each += sequence.uncomputed * cost.per_row / (request.max_tokens - len(output))
        count = min(decode.max_drafts, reply.max_length - len(output))
        return Offer(reply.drafts.expected_chances(count), each * self._cost_scale)

    def propose(self, decodes: Sequence[Decode]) -> dict[int, list[int]]:
        """One step of the draft model for each draft. The first also catches up with the reply."""
        replies = {decode.request.id: self._replies[decode.request.id] for decode in decodes}
        try:
            step = self._plan_first_step(decodes)
            while step:
                self._runner.launch(Plan(step))
                result = self._runner.collect()
                step = [*filter(None, (self._advance(chunk, result) for chunk in step))]
        except DeviceLostError:
            raise
        except Exception:
            logger.exception("the draft model failed; these replies go on without it")
            self._runner.discard()
            for reply in replies.values():
                reply.give_up()
        return {key: its.drafts.worth_verifying() for key, its in replies.items() if its.unverified}

    def forget(self, request_ids: Collection[int]) -> None:
        for request_id in request_ids:
            if reply := self._replies.pop(request_id, None):
                reply.free()

    def reset_cache(self) -> None:
        for reply in self._replies.values():
            reply.free()
        self.pool.evict_all()
        self._runner = ModelRunner(self._device)

    def _start(self, request: Request) -> _Reply:
        given, (step_tokens, _, context) = request.sampling, self._capacity
        bias = {key: value for key, value in given.logit_bias.items() if key < self._vocabulary}
        unset: dict[str, Any] = {"echo": False, "max_tokens": None, "resume_token_ids": ()}
        own = Request(
            request.id,
            tuple(self._known(request.prompt)),
            request.max_tokens,
            frozenset(self._known(request.end_tokens)),
            replace(given, logit_bias=bias, logprobs=0, **unset),
            request.seed,
            request.group,
            thinking_budget=request.thinking_budget,
            client=request.client,
        )
        sequence = SequenceState(own, 0, self.pool, self._groups, BLOCK_SIZE, step_tokens)
        return _Reply(sequence, context - len(request.prompt))

    def _plan_first_step(self, decodes: Sequence[Decode]) -> list[Chunk]:
        """Allocate each round's blocks. A reply that is too far behind only catches up."""
        budget, step = self._capacity.rows, list[Chunk]()
        idle = self._replies.keys() - {decode.request.id for decode in decodes}
        pairs = [(self._replies[decode.request.id], decode) for decode in decodes]
        for reply, decode in sorted(pairs, key=lambda pair: pair[0].sequence.uncomputed):
            sequence = reply.sequence
            if (
                not (length := min(sequence.uncomputed, budget))
                or len(step) == self._capacity.spans
            ):
                break
            count = min(decode.max_drafts, reply.max_length - len(sequence.output))
            later_rows = count - 1 if length == sequence.uncomputed else 0
            end = sequence.computed + length + later_rows
            needed = sequence.cache.blocks_needed(sequence.computed, end)
            needed += later_rows * self._groups.state_blocks
            while idle and self.pool.available < needed:
                self._replies[idle.pop()].free()
            if self.pool.available < needed:
                reply.give_up()
                continue
            whole = sequence.schedule(length, [0] * later_rows, self.pool.available - needed)
            reply.unverified = whole
            reply.drafts.begin_round(decode)
            saves = tuple(save for save in whole.saves if save[0] <= length)
            step.append(whole._replace(drafts=(), saves=saves))
            budget -= length
        return step

    def _advance(self, chunk: Chunk, result: StepResult) -> Chunk | None:
        """Take a chunk's result, and give the next chunk of its round, if there is one."""
        reply = self._replies[chunk.request.id]
        whole, sampled = reply.unverified, result.chunks.get(chunk.request.id)
        assert whole is not None
        if sampled is None:  # it was only catching up
            reply.sequence.end_step(whole)
            reply.sequence.commit(whole)
            reply.unverified = None
            return None
        if isinstance(sampled, Failure):
            reply.give_up()
            return None
        [token] = sampled.tokens
        goes_on = reply.drafts.add(self._known([token.id])[0], token.logprob or 0)
        drafted = reply.drafts.token_ids
        rows = len(whole.token_ids) + len(drafted)
        if rows > whole.rows or not goes_on or chunk.request.stops_at(token):
            return None
        slots = dict(whole.saves)  # of a recurrent state, by the rows that it has seen
        return chunk._replace(
            output=whole.output.followed_by(*drafted),
            start=whole.start + rows - 1,
            token_ids=drafted[-1:],
            state=slots.get(rows - 1, ()),
            saves=((1, slots[rows]),) if slots else (),
        )

    def _known(self, token_ids: Iterable[int]) -> list[int]:
        return [each if each < self._vocabulary else 0 for each in token_ids]
