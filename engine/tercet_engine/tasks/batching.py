"""Feeds a request's inputs to an encoder, a step's worth at a time, so that others get between."""

import itertools
from collections.abc import Iterator, Sequence

from tercet_engine.runtime.lease import OpenLease
from tercet_engine.tasks.task import run_batches
from tercet_engine.types.client import Client
from tercet_engine.types.encoding import EncoderRequest, Tokens


class EncoderBatcher:
    def __init__(self, step_tokens: int, step_inputs: int) -> None:
        self._step_tokens, self._step_inputs = step_tokens, step_inputs
        self._ids = itertools.count()

    async def encode(
        self, inputs: Sequence[Tokens], client: Client, open_lease: OpenLease
    ) -> list[Sequence[float]]:
        group = next(self._ids)
        requests = [EncoderRequest(next(self._ids), each, group, client) for each in inputs]
        vectors = await run_batches(open_lease, self._batches(requests))
        return [vectors[request.id] for request in requests]

    def _batches(self, requests: Sequence[EncoderRequest]) -> Iterator[list[EncoderRequest]]:
        batch: list[EncoderRequest] = []
        tokens = 0
        for request in sorted(requests, key=lambda request: len(request.tokens.token_ids)):
            tokens += (length := len(request.tokens.token_ids))
            if batch and (tokens > self._step_tokens or len(batch) == self._step_inputs):
                yield batch
                batch, tokens = [], length
            batch.append(request)
        yield batch
