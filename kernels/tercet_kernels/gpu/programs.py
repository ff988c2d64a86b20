"""Runs a forward pass over the static buffers: eagerly, or as one CUDA graph for each bucket."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from tercet_kernels.gpu.padding import Buffers, Inputs
from tercet_kernels.interface import Batch, Program

Step = Callable[[Inputs], Tensor]


def eager_program(step: Step, buffers: Buffers) -> Program:
    return lambda batch: step(buffers.inputs(buffers.load(batch)))


class GraphProgram:
    """Prefill steps are CUDA graphs too, so that every step releases the GIL only a few times."""

    def __init__(self, step: Step, buffers: Buffers, device: torch.device) -> None:
        self._step = step  # keeps alive the tensors whose addresses the graphs hold
        self._buffers = buffers
        self._device = device
        # The buffers are all padding now, so these runs touch only the null block.
        self._output = step(buffers.inputs(buffers.buckets[-1]))
        capture = Capture(device)
        # Largest first, so that the smaller graphs reuse its memory in the shared pool.
        self._replays = {
            bucket: capture(partial(self._run, buffers.inputs(bucket)))
            for bucket in reversed(buffers.buckets)
        }

    def __call__(self, batch: Batch) -> Tensor:
        use_device(self._device)
        self._replays[self._buffers.load(batch)]()
        return self._output

    def _run(self, inputs: Inputs) -> None:
        output = self._step(inputs)
        self._output[: len(output)].copy_(output)


class Capture:
    """Captures functions as CUDA graphs. They share a memory pool, so they must not overlap."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, run: Callable[[], None]) -> Callable[[], None]:
        # Warm up: Triton compiles and cuBLAS initializes at first use, and capture forbids both.
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            run()
        graph = torch.cuda.CUDAGraph()
        with (
            _gc_disabled(),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            run()
        return graph.replay


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """If the garbage collector destroyed an old graph during a capture, the capture would fail."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def use_device(device: torch.device) -> None:
    """Triton launches on the current device, which each thread has to set for itself."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
