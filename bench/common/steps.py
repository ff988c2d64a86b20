"""Single steps of a decoder with random weights, on the `cpu` backend and with no engine."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from tercet_engine.checkpoints.weights.dummy_weights import RandomWeights
from tercet_engine.models.decoder import load_decoder
from tercet_engine.models.families.registry import read_architecture
from tercet_engine.runtime.device import LocalDevice
from tercet_kernels.caches import BLOCK_SIZE
from tercet_kernels.cpu.backend import CpuBackend
from tercet_kernels.interface import Batch, Capacity, Span


class Step(NamedTuple):
    sequences: int
    start: int
    rows: int
    """For each sequence."""

    @property
    def blocks(self) -> int:
        return -(-(self.start + self.rows) // BLOCK_SIZE)


class Stepper:
    """For a model whose layers all have full attention."""

    def __init__(
        self, config: Mapping[str, Any], backend: CpuBackend, *steps: Step, bits: int | None = None
    ) -> None:
        arch, context = read_architecture(config), max(s.start + s.rows for s in steps)
        model = load_decoder(
            arch, RandomWeights(backend.device, lambda: None), backend, context, bits
        )
        rows, spans = max(s.sequences * s.rows for s in steps), max(s.sequences for s in steps)
        blocks = max(step.sequences * step.blocks for step in steps)
        self._device = LocalDevice(model, backend, blocks, Capacity(rows, spans, context))
        # Pages that were never written would all be one page of zeros, which is always cached.
        for block in range(blocks):
            self._device.write_blocks([block], self._device.read_blocks([block]))

    def seconds(self, step: Step) -> float:
        tables = [range(i * step.blocks, (i + 1) * step.blocks) for i in range(step.sequences)]
        spans = [Span(step.start, step.rows, [[*table]], 1) for table in tables]
        batch = Batch([*range(step.sequences * step.rows)], spans)
        began = time.perf_counter()
        self._device.forward(batch)
        return time.perf_counter() - began
