"""Times each kernel variant that this machine can run, and says if one beats the default."""

import time
from collections import defaultdict
from collections.abc import Mapping
from operator import truediv
from statistics import median
from typing import Any, NamedTuple

from bench.common import cli
from tercet_engine.checkpoints.weights.dummy_weights import RandomWeights
from tercet_engine.loading.machine import available_cores
from tercet_engine.models.decoder import load_decoder
from tercet_engine.models.families.registry import read_architecture
from tercet_engine.runtime.device import LocalDevice
from tercet_kernels.caches import BLOCK_SIZE
from tercet_kernels.cpu.backend import CpuBackend
from tercet_kernels.cpu.loading import cpu_variants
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
    """Runs single steps of a decoder with random weights and full attention, with no engine."""

    def __init__(self, config: Mapping[str, Any], backend: CpuBackend, *steps: Step) -> None:
        arch, context = read_architecture(config), max(s.start + s.rows for s in steps)
        model = load_decoder(
            arch, RandomWeights(backend.device, lambda: None), backend, context, None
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


# Four layers of a 1.7B model, which are more than a processor's cache holds.
_CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 1024,
}
_STEPS = {"single": Step(1, 128, 1), "batch": Step(16, 320, 1), "prefill": Step(1, 512, 128)}
_ROUNDS = 11
_NOISE = 1.1


def advice() -> str:
    variants = cpu_variants()
    variants = variants[:-1] or variants  # the portable one is the last resort
    if len(variants) < 2:
        return "there is no other kernel variant to compare with"
    backends = {name: CpuBackend(name, available_cores()) for name in variants}
    steppers = {name: Stepper(_CONFIG, each, *_STEPS.values()) for name, each in backends.items()}
    seconds = defaultdict(list)
    for _ in range(_ROUNDS):
        for title, step in _STEPS.items():
            for name, stepper in steppers.items():
                seconds[title, name].append(stepper.seconds(step))

    default, lines, faster = variants[0], [], []
    for name in variants[1:]:
        # Of neighbouring runs, as a shared host's memory bandwidth changes within seconds.
        ratios = {s: median(map(truediv, seconds[s, default], seconds[s, name])) for s in _STEPS}
        shown = ", ".join(f"{title} {ratio:.2f}x" for title, ratio in ratios.items())
        lines.append(f"{name} relative to {default}: {shown}")
        if wins := [title for title, ratio in ratios.items() if ratio > _NOISE]:
            faster.append(f"--backend {name} would be faster here on {' and '.join(wins)}")
    return "\n".join([*lines, *(faster or [f"no variant is faster here than {default}"])])


def main() -> None:
    print(advice())


if __name__ == "__main__":
    cli.run(main)
