"""Times single steps of the cpu backend, with each form of weights and of KV cache.

The forms take turns, and each is compared with plain bfloat16 in the same round. A step may go past
the model's context length, as only its time matters. The model must have full attention.
"""

from collections import defaultdict
from operator import truediv
from statistics import median
from typing import Annotated

import torch
from torch.nn import functional
from typer import Option

from bench.common import cli
from bench.common.stepper import COMMON_TOKEN_ID, Step, Stepper
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.loading.machine import available_cores
from tercet_kernels.cpu.backend import CpuBackend
from tercet_kernels.cpu.loading import cpu_variants
from tercet_kernels.interface import Matrix
from tercet_kernels.quantized import FP8_GROUP, Quantized
from tests.support.launch import DEFAULT_MODEL

_STEPS = (
    "1,128,1",
    "2,128,1",
    "4,128,1",
    "8,128,1",
    "16,128,1",
    "1,128,256",
    "1,8000,1",
    "1,32000,1",
)
_TOP_K = 40


class Fp8Backend(CpuBackend):
    """It rounds every matrix to FP8, the LM head too."""

    def matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Matrix:
        inputs = weight.shape[1]
        groups = functional.pad(weight.float(), (0, -inputs % FP8_GROUP)).unflatten(
            1, (-1, FP8_GROUP)
        )
        scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
        codes = (groups / scales).to(torch.float8_e4m3fn).view(torch.uint8).flatten(1)[:, :inputs]
        return super().matrix(Quantized.from_codes("fp8", codes, scales[..., 0]), bias)


def main(
    model: str = DEFAULT_MODEL,
    steps: Annotated[list[str], Option(metavar="SEQUENCES,CONTEXT,ROWS")] = _STEPS,
    rounds: cli.Rounds = 15,
) -> None:
    checkpoint, setup = Checkpoint(model), (cpu_variants()[0], available_cores())
    parsed = [Step(*map(int, step.split(","))) for step in steps]

    def load(backend: CpuBackend) -> Stepper:
        return Stepper(checkpoint.config, backend, *parsed, weights=checkpoint.weights({}))

    plain, default = CpuBackend(*setup), load(CpuBackend(*setup))
    plain.compresses = False
    forms = {
        "16 bits": (load(plain), 0),
        "12 bits": (default, 0),
        "screened": (default, _TOP_K),
        "screened, int8 cache": (load(CpuBackend(*setup, int8_kv=True)), _TOP_K),
        "FP8": (load(Fp8Backend(*setup)), 0),
    }
    for text, step in zip(steps, parsed, strict=True):
        seconds = defaultdict(list)
        for token in range(COMMON_TOKEN_ID, COMMON_TOKEN_ID + rounds):
            for name, (stepper, top_logits) in forms.items():
                seconds[name].append(stepper.seconds(step, top_logits, token))
        base = seconds.pop("16 bits")
        ratios = (f"{name} {median(map(truediv, base, its)):.2f}x" for name, its in seconds.items())
        print(f"{text}: 16 bits {median(base) * 1e3:.1f} ms;", "; ".join(ratios), flush=True)


if __name__ == "__main__":
    cli.run(main)
