"""Turns a plan into one forward pass and one sampling call."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tercet_engine.draws import draw_for
from tercet_engine.models.decoder import Decoder
from tercet_engine.plan import Chunk, Failure, Plan, Result, Token
from tercet_kernels.interface import Backend, Batch, Span


class ModelRunner:
    """The `Runner` of a model on one device. It owns the KV tensors."""

    def __init__(
        self, model: Decoder, backend: Backend, *, blocks: int, step_tokens: int, max_running: int
    ) -> None:
        caches = [backend.cache(shape, blocks) for shape in model.architecture.cache_shapes]
        self._backend = backend
        self._forward = backend.record(
            lambda ops: model.forward(ops, caches), step_tokens, max_running
        )
        self._launched: tuple[list[Chunk], torch.Tensor] | None = None

    def launch(self, plan: Plan) -> None:
        batch = Batch(
            [token_id for chunk in plan for token_id in chunk.token_ids],
            [Span(c.start, len(c.token_ids), c.blocks, c.samples) for c in plan],
        )
        with _plain_errors():
            self._launched = [chunk for chunk in plan if chunk.samples], self._forward(batch)

    def collect(self) -> Result:
        assert self._launched is not None
        (chunks, logits), self._launched = self._launched, None
        with _plain_errors():
            samples = self._backend.sample(logits, [draw_for(c.request, c.output) for c in chunks])
        return {
            chunk.request.id: [Token(*sample)]
            if sample
            else Failure("the model's logits are not finite")
            for chunk, sample in zip(chunks, samples, strict=True)
        }


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Raise what the step loop understands: it knows nothing of torch."""
    try:
        yield
    except RuntimeError as error:
        # The CPU allocator's error has no type of its own.
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise MemoryError(str(error)) from error
        raise
