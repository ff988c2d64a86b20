"""Times single steps of a decoder with full attention, with no engine."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from tercet_engine.checkpoints.weights.dummy_weights import RandomWeights
from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.models.decoder import load_decoder
from tercet_engine.models.families.registry import read_architecture
from tercet_engine.runtime.device import LocalDevice
from tercet_kernels.caches import BLOCK_SIZE
from tercet_kernels.cpu.backend import CpuBackend
from tercet_kernels.interface import Batch, Capacity, Span

COMMON_TOKEN_ID = 1000
"""It and those after it are ordinary words, past the special tokens and the bytes."""


class Step(NamedTuple):
    sequences: int
    start: int
    rows: int
    """For each sequence."""

    @property
    def blocks(self) -> int:
        return -(-(self.start + self.rows) // BLOCK_SIZE)


class Stepper:
    """With no `weights`, they are random."""

    def __init__(
        self,
        config: Mapping[str, Any],
        backend: CpuBackend,
        *steps: Step,
        weights: Weights | None = None,
    ) -> None:
        arch, context = read_architecture(config), max(s.start + s.rows for s in steps)
        self._vocabulary = arch.vocabulary
        weights = RandomWeights(backend.device, lambda: None) if weights is None else weights
        model = load_decoder(arch, weights, backend, context)
        rows, spans = max(s.sequences * s.rows for s in steps), max(s.sequences for s in steps)
        blocks = max(step.sequences * step.blocks for step in steps)
        capacity = Capacity(max(rows, BLOCK_SIZE), spans, max(context, BLOCK_SIZE))
        self._device = LocalDevice(model, backend, blocks, capacity)
        # Pages that were never written would all be one page of zeros, which is always cached.
        self.seconds(Step(1, 0, BLOCK_SIZE), first_token=COMMON_TOKEN_ID)
        first = self._device.read_blocks([0])
        for block in range(blocks):
            self._device.write_blocks([block], first)

    def seconds(self, step: Step, top_logits: int = 0, first_token: int = 0) -> float:
        tables = [range(i * step.blocks, (i + 1) * step.blocks) for i in range(step.sequences)]
        spans = [Span(step.start, step.rows, [[*table]], 1) for table in tables]
        rows = range(step.sequences * step.rows)
        batch = Batch(
            [(first_token + row) % self._vocabulary for row in rows], spans, top_logits=top_logits
        )
        began = time.perf_counter()
        self._device.forward(batch)
        return time.perf_counter() - began
