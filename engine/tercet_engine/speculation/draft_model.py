"""Drafts from a smaller model with the same vocabulary.

It has a pool of blocks of its own, and a request's part of that is freed along with the request.
"""

import logging
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tercet_engine.runtime.device import Device
from tercet_engine.runtime.runner import ModelRunner
from tercet_engine.scheduler.blocks import BlockPool
from tercet_engine.scheduler.sequence import SequenceState
from tercet_engine.types.errors import DeviceLostError
from tercet_engine.types.plan import CacheGroups, Chunk, Decode, Failure, Request, StepResult
from tercet_kernels.caches import BLOCK_SIZE

logger = logging.getLogger(__name__)

_MIN_CONFIDENCE = math.log(0.35)  # in all the drafts so far; below it, another does not pay
_TOLERATED_MISSES = 4  # rounds in a row with no draft accepted
_MAX_PAUSE = 64


class DraftModel(NamedTuple):
    device: Device
    blocks: int
    groups: CacheGroups
    step_tokens: int
    context: int
    vocabulary: int
    """The ids that both models have. Either may have padded its embeddings."""


@dataclass(eq=False)
class _Reply:
    """One reply, as the draft model follows it. A *round* makes the drafts for one step."""

    sequence: SequenceState
    max_length: int
    """Of the output and its drafts: what the draft model's context leaves, or 0 after a failure."""
    unverified: Chunk | None = None
    """The last round, which stays in flight until it is known how much of it to keep."""
    drafted: list[int] = field(default_factory=list)
    confidence: float = 0
    """The logprob of `drafted`."""
    misses: int = 0
    paused_until: int = 0

    def follow(self, new: Sequence[int]) -> None:
        """Take the reply's new tokens, and keep what the last round has computed of them."""
        sequence, kept = self.sequence, 0
        if chunk := self.unverified:
            sequence.end_step(chunk)
            self.unverified = None
            if not new:  # the step failed
                return sequence.rollback(chunk)
            # The last draft was only sampled, and has no keys and values.
            pairs = zip(new[:-1], self.drafted[:-1], strict=False)
            kept = 1 + next(i for i, (a, b) in enumerate([*pairs, (0, 1)]) if a != b)
            for token_id in new[:kept]:
                sequence.append(token_id)
            sequence.commit(chunk)
            self._back_off(missed=new[0] != self.drafted[0])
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

    def _back_off(self, *, missed: bool) -> None:
        self.misses = self.misses + 1 if missed else 0
        if (excess := self.misses - _TOLERATED_MISSES) > 0:
            self.paused_until = len(self.sequence.output) + min(2**excess, _MAX_PAUSE)


class ModelDrafter:
    """A `Drafter`. It samples with each request's seed, and so tends to draw as the model does."""

    def __init__(self, model: DraftModel) -> None:
        self.pool = BlockPool(model.blocks)
        self._model = model
        self._runner = ModelRunner(model.device)
        self._replies: dict[int, _Reply] = {}

    def can_draft(self, decode: Decode) -> bool:
        request, output, _ = decode
        if (reply := self._replies.get(request.id)) is None:
            reply = self._replies[request.id] = self._start(request)
        reply.follow(self._known(output[len(reply.sequence.output) :]))
        return reply.paused_until <= len(output) < reply.max_length

    def propose(self, decodes: Sequence[Decode]) -> dict[int, list[int]]:
        """One step of the draft model for each draft. The first also catches up with the reply."""
        replies = {decode.request.id: self._replies[decode.request.id] for decode in decodes}
        try:
            step = self._plan_first_step(decodes)
            while step:
                self._runner.launch(step)
                result = self._runner.collect()
                step = [*filter(None, (self._advance(chunk, result) for chunk in step))]
        except DeviceLostError:
            raise
        except Exception:
            logger.exception("the draft model failed; these replies go on without it")
            self._runner.discard()
            for reply in replies.values():
                reply.give_up()
        return {key: reply.drafted for key, reply in replies.items() if reply.unverified}

    def forget(self, request_ids: Collection[int]) -> None:
        for request_id in request_ids:
            if reply := self._replies.pop(request_id, None):
                reply.free()

    def _start(self, request: Request) -> _Reply:
        model, given = self._model, request.sampling
        bias = {key: value for key, value in given.logit_bias.items() if key < model.vocabulary}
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
        sequence = SequenceState(own, 0, self.pool, model.groups, BLOCK_SIZE, model.step_tokens)
        return _Reply(sequence, model.context - len(request.prompt))

    def _plan_first_step(self, decodes: Sequence[Decode]) -> list[Chunk]:
        """Allocate each round's blocks. A reply that is too far behind only catches up."""
        budget, step = self._model.step_tokens, []
        idle = self._replies.keys() - {decode.request.id for decode in decodes}
        pairs = [(self._replies[decode.request.id], decode.max_drafts) for decode in decodes]
        for reply, max_drafts in sorted(pairs, key=lambda pair: pair[0].sequence.uncomputed):
            sequence = reply.sequence
            sequence.take_cached_prefix()
            if not (length := min(sequence.uncomputed, budget)):
                break
            count = min(max_drafts, reply.max_length - len(sequence.output))
            later_rows = count - 1 if length == sequence.uncomputed else 0
            end = sequence.computed + length + later_rows
            needed = sequence.cache.blocks_needed(sequence.computed, end)
            needed += later_rows * self._model.groups.state_blocks
            while idle and self.pool.available < needed:
                self._replies[idle.pop()].free()
            if self.pool.available < needed:
                reply.give_up()
                continue
            whole = sequence.schedule(length, [0] * later_rows, self.pool.available - needed)
            reply.unverified, reply.drafted, reply.confidence = whole, [], 0
            saves = tuple(save for save in whole.saves if save[0] <= length)
            step.append(whole._replace(drafts=(), saves=saves))
            budget -= length
        return step

    def _advance(self, chunk: Chunk, result: StepResult) -> Chunk | None:
        """Take a chunk's result, and give the next chunk of its round, if there is one."""
        reply = self._replies[chunk.request.id]
        whole, sampled = reply.unverified, result.get(chunk.request.id)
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
        reply.drafted += self._known([token.id])
        reply.confidence += token.logprob or 0
        rows = len(whole.token_ids) + len(reply.drafted)
        if rows > whole.rows or reply.confidence < _MIN_CONFIDENCE or chunk.request.stops_at(token):
            return None
        slots = dict(whole.saves)  # of a recurrent state, by the rows that it has seen
        return chunk._replace(
            output=whole.output.followed_by(*reply.drafted),
            start=whole.start + rows - 1,
            token_ids=reply.drafted[-1:],
            state=slots.get(rows - 1, ()),
            saves=((1, slots[rows]),) if slots else (),
        )

    def _known(self, token_ids: Iterable[int]) -> list[int]:
        return [each if each < self._model.vocabulary else 0 for each in token_ids]
