"""Runs a forward pass over the static buffers: eagerly, or as one CUDA graph for each bucket."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tercet_kernels.capture import Capture, RunOnHost, run_at_once
from tercet_kernels.gpu.padding import Buffers, Inputs
from tercet_kernels.interface import Batch, Program

Step = Callable[[Inputs, RunOnHost], Tensor]


def eager_program(step: Step, buffers: Buffers) -> Program:
    return lambda batch: step(buffers.inputs(buffers.load(batch)), run_at_once)


class GraphProgram:
    """Prefill steps are CUDA graphs too, so that every step releases the GIL only a few times."""

    def __init__(self, step: Step, buffers: Buffers, device: torch.device) -> None:
        self._step = step  # keeps alive the tensors whose addresses the graphs hold
        self._buffers = buffers
        self._device = device
        # The buffers are all padding now, so these runs write to no cache.
        self._output = step(buffers.inputs(buffers.buckets[-1]), run_at_once)
        self._capture = Capture(device)  # no other model gets its stream while it lives
        # Largest first, so that the smaller graphs reuse its memory in the shared pool.
        buckets = buffers.buckets[::-1]
        runs = [partial(self._run, buffers.inputs(bucket)) for bucket in buckets]
        self._replays = dict(zip(buckets, self._capture(runs), strict=True))
        buffers.is_captured = True

    def __call__(self, batch: Batch) -> Tensor:
        use_device(self._device)
        for replay in self._replays[self._buffers.load(batch)]:
            replay()
        return self._output

    def _run(self, inputs: Inputs, run_on_host: RunOnHost) -> None:
        output = self._step(inputs, run_on_host)
        self._output[: len(output)].copy_(output)


def use_device(device: torch.device) -> None:
    """Triton launches on the current device, which each thread has to set for itself."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
