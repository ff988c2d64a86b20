"""A model's logits over a text, with no engine, and how far apart two sets of logits are."""

from collections.abc import Callable

import torch

from tercet_engine.checkpoints.sources import open_checkpoint
from tercet_engine.loading.machine import available_cores
from tercet_engine.models.decoder import load_decoder
from tercet_engine.models.families.registry import read_architecture
from tercet_engine.types.options import EngineOptions
from tercet_kernels.caches import BLOCK_SIZE
from tercet_kernels.interface import Batch, Capacity, Span
from tercet_kernels.selection import choose_backend

CHUNK_TOKENS = 512


def scorer(
    model: str, backend_name: str, bits: int | None, dtype: str = "auto", kv_dtype: str = "auto"
) -> Callable[[list[int]], torch.Tensor]:
    """Returns a function from tokens to next-token logits, over the second half of the tokens.

    The last position is left out, as in llama.cpp.
    """
    checkpoint = open_checkpoint(model, EngineOptions(), lambda: None)
    backend = choose_backend(
        backend_name, "auto", dtype, "bfloat16", available_cores(), kv_dtype=kv_dtype
    )
    shape = read_architecture(checkpoint.config)
    decoder = load_decoder(shape, checkpoint.weights(shape.names), backend, CHUNK_TOKENS, bits)
    layout, length = backend.cache_layout(decoder.cache_specs), CHUNK_TOKENS // BLOCK_SIZE
    tables = [range(group * length, (group + 1) * length) for group in range(len(layout.windows))]
    caches = backend.caches(layout, max(len(tables), 1) * length)
    program = backend.record(
        lambda ops: decoder.forward(ops, caches), Capacity(*[CHUNK_TOKENS] * 3)
    )

    def score(tokens: list[int]) -> torch.Tensor:
        scored = len(tokens) // 2
        logits = program(Batch(tokens, [Span(0, len(tokens), tables, scored)]))
        return logits[: scored - 1].to("cpu", torch.float32, copy=True)

    return score


def divergence(exact: torch.Tensor, quantized: torch.Tensor) -> float:
    exact, quantized = exact.log_softmax(-1), quantized.log_softmax(-1)
    return float((exact.exp() * (exact - quantized)).sum(-1).mean())
