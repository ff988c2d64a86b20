"""Calculates how much of a recorded step could run on more threads than this machine has.

The step is cut into tasks for that many threads, and one thread times them one by one. Each job
then ends when its last task would, if every task went to the first thread that is free. This leaves
out the memory's bandwidth, which limits a decode long before the threads do.
"""

import argparse
import heapq
import statistics
from typing import Any

from bench.common.steps import Step, Stepper
from tercet_kernels.cpu.backend import CpuBackend
from tercet_kernels.cpu.loading import cpu_variants

_SHARED = {"hidden_size": 2048, "num_key_value_heads": 4, "head_dim": 128}
SHAPES: dict[str, dict[str, Any]] = {
    "SmolLM3-3B": {
        **_SHARED,
        "model_type": "llama",
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "intermediate_size": 11008,
        "vocab_size": 128_256,
    },
    "Qwen3-30B-A3B": {
        **_SHARED,
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "vocab_size": 151_936,
    },
}
STEPS = {
    "1 decode at 4,000": Step(1, 4000, 1),
    "16 decodes at 1,000": Step(16, 1000, 1),
    "256 rows of prefill at 1,000": Step(1, 1000, 256),
}
_BARRIER_SECONDS = 2e-6  # assumed, for each job that is shared out
_LAYERS = 3


def job_seconds(tasks: list[float], threads: int) -> float:
    free_at = [0.0] * threads
    for seconds in tasks:
        heapq.heapreplace(free_at, free_at[0] + seconds)
    return max(free_at) + _BARRIER_SECONDS * (len(tasks) > 1)


def speedup(stepper: Stepper, backend: CpuBackend, step: Step, layers: int, threads: int) -> float:
    """The first layer's jobs are counted once for each layer that was left out, too."""
    runs = []
    for _ in range(3):
        backend.processor.start_trace()
        total = stepper.seconds(step)
        runs.append((total, backend.processor.end_trace()))
    between_jobs = min(total - sum(map(sum, jobs)) for total, jobs in runs) * layers / _LAYERS
    # Each task's median, as one interruption would otherwise hold up its whole job.
    same_jobs = zip(*(jobs for _, jobs in runs), strict=True)
    jobs = [[*map(statistics.median, zip(*job, strict=True))] for job in same_jobs]
    jobs += jobs[: (len(jobs) - 2) // _LAYERS] * (layers - _LAYERS)
    shared = sum(job_seconds(tasks, threads) for tasks in jobs)
    return (between_jobs + sum(map(sum, jobs))) / (between_jobs + shared)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[8, 32, 64])
    options = parser.parse_args()
    for name, shape in SHAPES.items():
        config = shape | {"num_hidden_layers": _LAYERS, "max_position_embeddings": 8192}
        for threads in options.threads:
            backend = CpuBackend(cpu_variants()[0], threads)
            stepper = Stepper(config, backend, *STEPS.values())
            for title, step in STEPS.items():
                times = speedup(stepper, backend, step, shape["num_hidden_layers"], threads)
                print(f"{name}, {title}: {times:.1f} of {threads} threads busy", flush=True)


if __name__ == "__main__":
    main()
