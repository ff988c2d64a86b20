"""The task of a reranker, and the two kinds of model that do it."""

import math
from abc import abstractmethod
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

from tercet_engine.checkpoints.generation_config import ModelDefaults
from tercet_engine.fair_limiter import on_behalf_of
from tercet_engine.inputs.processor import InputProcessor
from tercet_engine.runtime.lease import OpenLease
from tercet_engine.tasks.batching import EncoderBatcher
from tercet_engine.tasks.document_windows import PairLimits
from tercet_engine.tasks.pairs import Pair, PairFormat, find_template, qwen3_template
from tercet_engine.tasks.task import Job, Task, run_batches
from tercet_engine.types.client import Client
from tercet_engine.types.encoding import Tokens
from tercet_engine.types.errors import InvalidRequestError
from tercet_engine.types.sampling import Sampling

_MAX_TOKENS = 2**23  # in all the documents' windows, each of which holds the query again
_DOCUMENTS_AT_ONCE = 8
_FORCING_BIAS = 1e6


class RerankCall(NamedTuple):
    query: str
    documents: Sequence[str]
    instruction: str | None
    limits: PairLimits


@dataclass(frozen=True, slots=True)
class Ranking:
    scores: Sequence[float]
    """From 0 to 1, for each document in the order given."""
    order: Sequence[int]
    """The documents' indices, best first. A tie goes to the earlier one."""
    prompt_tokens: int
    """All that were computed: the query's count again in each document or window."""

    @classmethod
    def from_windows(cls, windows: Iterable[tuple[int, float]], prompt_tokens: int) -> Self:
        """From each window's document index and logit. A document gets its best window's score."""
        best: dict[int, float] = {}
        for index, logit in windows:
            best[index] = max(logit, best.get(index, logit))
        logits = [best[index] for index in range(len(best))]
        order = sorted(range(len(logits)), key=lambda index: -logits[index])
        return cls([*map(_sigmoid, logits)], order, prompt_tokens)


@dataclass(frozen=True, kw_only=True)
class Reranking(Task[RerankCall, Ranking]):
    capability, does, do = "rerank", "reranks", "rerank"
    answer_tokens: ClassVar[int] = 0
    """The room that a pair must leave in the context."""

    pairs: PairFormat

    async def prepare(self, call: RerankCall, adapter: int, client: Client) -> Job[Ranking]:
        total = min(call.limits.total, self.inputs.context - self.answer_tokens)
        call = call._replace(limits=call.limits._replace(total=total))
        texts = [call.query, *call.documents]
        encoded = await self.inputs.in_thread(lambda: _encode_pairs(self.pairs, call), texts)
        indices, pairs = zip(*encoded, strict=True)
        tokens = sum(len(pair.token_ids) for pair in pairs)

        @asynccontextmanager
        async def run(open_lease: OpenLease) -> AsyncIterator[Ranking]:
            logits = await self.logits(pairs, adapter, client, open_lease)
            yield Ranking.from_windows(zip(indices, logits, strict=True), tokens)

        return Job(tokens, run)

    @abstractmethod
    async def logits(
        self, pairs: Sequence[Tokens], adapter: int, client: Client, open_lease: OpenLease
    ) -> list[float]: ...


@dataclass(frozen=True, kw_only=True)
class CrossEncoder(Reranking):
    """An encoder whose one output is the logit of relevance."""

    batcher: EncoderBatcher

    async def logits(
        self, pairs: Sequence[Tokens], adapter: int, client: Client, open_lease: OpenLease
    ) -> list[float]:
        return [vector[0] for vector in await self.batcher.encode(pairs, client, open_lease)]


@dataclass(frozen=True, kw_only=True)
class Judge(Reranking):
    """A language model that is asked whether a document is relevant.

    The sampler reports the logprob of the token that it picks, so each answer is forced in a
    request of its own. The prefix cache shares the prompt between them, and the query among all.
    """

    answer_tokens = 1

    inputs: InputProcessor
    answers: Sequence[int]
    """The tokens for "yes" and "no"."""

    async def logits(
        self, pairs: Sequence[Tokens], adapter: int, client: Client, open_lease: OpenLease
    ) -> list[float]:
        prompts, by_answer = [pair.token_ids for pair in pairs], []
        for token in self.answers:
            bias = {token: _FORCING_BIAS}
            forced = Sampling(max_tokens=1, temperature=0, logprobs=0, logit_bias=bias)
            with on_behalf_of(client):
                replies = await self.inputs.process(
                    prompts, [forced] * len(prompts), adapter, client
                )
            by_answer.append([reply.request for reply in replies])
        requests = [request for both in zip(*by_answer, strict=True) for request in both]
        size = 2 * _DOCUMENTS_AT_ONCE
        batches = (requests[i : i + size] for i in range(0, len(requests), size))
        results = await run_batches(open_lease, batches)
        logprobs = [results[request.id].tokens[0].logprob or 0.0 for request in requests]
        return [yes - no for yes, no in zip(logprobs[::2], logprobs[1::2], strict=True)]


def find_judge(
    inputs: InputProcessor, config: Mapping[str, Any], open_lease: OpenLease, *, escapes: bool
) -> Judge | None:
    """Nothing but its weights tells Qwen3-Reranker's first release from any other Qwen3."""
    tokenizer = inputs.tokenizer
    yes, no = map(tokenizer.fast.token_to_id, ("yes", "no"))
    if yes is None or no is None:
        return None
    sources = inputs.renderer.template.source, qwen3_template(tokenizer, config)
    if not (pairs := find_template(tokenizer, sources, escapes=escapes)):
        return None
    # Or the checkpoint's generation settings could penalize an answer, or forbid it.
    inputs = replace(inputs, defaults=ModelDefaults())
    return Judge(inputs=inputs, open_lease=open_lease, pairs=pairs, answers=(yes, no))


def _encode_pairs(pairs: PairFormat, call: RerankCall) -> list[Pair]:
    """This blocks."""
    query, documents, instruction, limits = call
    if not (isinstance(query, str) and query.strip()):
        raise InvalidRequestError("query must be a text that is not blank", "query")
    if isinstance(documents, str) or not all(isinstance(text, str) for text in documents):
        raise InvalidRequestError("documents must be a list of texts", "documents")
    if not len(documents):
        raise InvalidRequestError("documents must hold at least one text", "documents")
    names = "max_tokens", "max_query_tokens", "max_document_tokens", "max_windows"
    for name, limit in zip(names, limits[:4], strict=True):
        if limit is not None and limit < 1:
            raise InvalidRequestError(f"{name} must be at least 1, not {limit}", name)
    encoded, total = [], 0
    for index, pair in pairs.encode(query, documents, instruction, limits):
        if not pair.token_ids:
            raise InvalidRequestError(f"documents[{index}] and the query have no tokens", "query")
        if (total := total + len(pair.token_ids)) > _MAX_TOKENS:
            problem = f"documents have over {_MAX_TOKENS} tokens, counting the query with each"
            advice = "window: send fewer at once, or set truncate to true"
            raise InvalidRequestError(f"{problem} {advice}", "documents")
        encoded.append((index, pair))
    return encoded


def _sigmoid(logit: float) -> float:
    odds = math.exp(-abs(logit))
    return (1 if logit >= 0 else odds) / (1 + odds)
