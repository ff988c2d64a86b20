"""Times each kernel variant that this machine can run, and says if one beats the default."""

from collections import defaultdict
from operator import truediv
from statistics import median

from bench.common import cli
from bench.common.stepper import Step, Stepper
from tercet_engine.loading.machine import available_cores
from tercet_kernels.cpu.backend import CpuBackend
from tercet_kernels.cpu.loading import cpu_variants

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
