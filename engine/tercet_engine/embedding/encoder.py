"""Computes an embedding model's steps: transformers' own modules, run eagerly."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import torch

from tercet_engine.embedding.modules import Modules
from tercet_engine.runtime.device import plain_errors, wait_for_device
from tercet_engine.types.plan import Chunk, Failure, Plan
from tercet_kernels.interface import Backend

_PADDING_A_PASS = 64  # rows that cost about as much as another pass does

Vectors: TypeAlias = dict[int, Sequence[float] | Failure]


class Embedder(Protocol):
    """An `Encoder`, which may be in another process."""

    def embed(self, plan: Plan) -> Vectors: ...

    def synchronize(self) -> None: ...


class EncoderRunner:
    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder
        self._plan: Plan = []

    def launch(self, plan: Plan) -> None:
        self._plan = plan

    def collect(self) -> Vectors:
        return self._embedder.embed(self._plan)

    def discard(self) -> None:
        self._embedder.synchronize()

    def forget(self, request_ids: Iterable[int]) -> None:
        """Nothing outlives a step."""


class Encoder:
    def __init__(self, transformer: Any, modules: Modules, backend: Backend) -> None:
        self._transformer = transformer
        self._modules = modules
        self._backend = backend
        self._padding = getattr(transformer.config, "pad_token_id", None) or 0

    def embed(self, plan: Plan) -> Vectors:
        result: Vectors = {}
        for chunks in _of_like_length(plan):
            with plain_errors():
                vectors = self.encode([chunk.token_ids for chunk in chunks]).cpu()
            finite = vectors.isfinite().all(1).tolist()
            for chunk, vector, sound in zip(chunks, vectors.numpy(), finite, strict=True):
                failure = Failure("the model's embedding is not finite")
                result[chunk.request.id] = array("f", vector.tobytes()) if sound else failure
        return result

    def synchronize(self) -> None:
        wait_for_device(self._backend)

    @torch.inference_mode()
    def encode(self, inputs: Sequence[Sequence[int]]) -> torch.Tensor:
        device, longest = self._backend.device, max(map(len, inputs))
        padded = [[*ids, *[self._padding] * (longest - len(ids))] for ids in inputs]
        lengths = torch.tensor([len(ids) for ids in inputs], device=device)
        states = self._transformer(
            input_ids=torch.tensor(padded, device=device),
            attention_mask=(torch.arange(longest, device=device) < lengths[:, None]).long(),
        ).last_hidden_state  # [inputs, longest, hidden]
        return self._modules([rows[: len(ids)] for rows, ids in zip(states, inputs, strict=True)])


def _of_like_length(plan: Plan) -> Iterator[list[Chunk]]:
    """A pass pads every input to its longest."""
    chunks: list[Chunk] = []
    padding = 0
    for chunk in sorted(plan, key=lambda chunk: -chunk.rows):
        padding += chunks[0].rows - chunk.rows if chunks else 0
        if padding > _PADDING_A_PASS:
            yield chunks
            chunks, padding = [], 0
        chunks.append(chunk)
    yield chunks
