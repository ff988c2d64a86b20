"""Computes an embedding model's steps: transformers' own modules, run eagerly."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from tercet_engine.embedding.modules import Modules
from tercet_engine.runtime.device import Device, translate_oom, wait_for_device
from tercet_engine.types.plan import Chunk, ChunkResult, Failure, Plan, StepResult
from tercet_kernels.interface import Backend

_MAX_PADDING = 64  # this many padded rows cost about as much as one more forward pass
_NOT_FINITE = Failure("the model's embedding is not finite")


class EncoderRunner:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._plan: Plan = []

    def launch(self, plan: Plan) -> None:
        self._plan = plan

    def collect(self) -> StepResult:
        return self._device.embed(self._plan)

    def discard(self) -> None:
        self._device.synchronize()

    def forget(self, request_ids: Iterable[int]) -> None:
        """Nothing is kept between steps."""


class Encoder(Device):
    def __init__(self, transformer: Any, modules: Modules, backend: Backend) -> None:
        self._transformer = transformer
        self._modules = modules
        self._backend = backend
        self._padding = getattr(transformer.config, "pad_token_id", None) or 0

    def embed(self, plan: Plan) -> StepResult:
        result: dict[int, ChunkResult | Failure] = {}
        for chunks in _group_by_length(plan):
            with translate_oom():
                vectors = self.encode([chunk.token_ids for chunk in chunks]).cpu()
            finite = vectors.isfinite().all(1).tolist()
            for chunk, vector, is_finite in zip(chunks, vectors.numpy(), finite, strict=True):
                embedded = ChunkResult(embedding=array("f", vector.tobytes()))
                result[chunk.request.id] = embedded if is_finite else _NOT_FINITE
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


def _group_by_length(plan: Plan) -> Iterator[list[Chunk]]:
    """A forward pass pads every input to its longest, so group those of similar length."""
    chunks: list[Chunk] = []
    padding = 0
    for chunk in sorted(plan, key=lambda chunk: -chunk.rows):
        padding += chunks[0].rows - chunk.rows if chunks else 0
        if padding > _MAX_PADDING:
            yield chunks
            chunks, padding = [], 0
        chunks.append(chunk)
    yield chunks
