"""Runs a forward pass over the fixed buffers: eagerly, or as one CUDA graph for each bucket."""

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
    """Steps with prompts are graphs too, so that any step gives up the GIL only a few times."""

    def __init__(self, step: Step, buffers: Buffers, device: torch.device) -> None:
        self._step = step  # graphs hold only addresses, and this keeps the tensors there alive
        self._buffers = buffers
        self._device = device
        # The buffers are all padding now, so these runs touch only the null block.
        self._output = step(buffers.inputs(buffers.buckets[-1]))
        capture = Capture(device)
        # Largest first, so that the smaller ones fit in the memory that it has given back.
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
    """Turns functions into graphs that share one pool of memory, and so must run one at a time."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, run: Callable[[], None]) -> Callable[[], None]:
        # Kernels compile, and cuBLAS sets up for this stream, at first use. Capture forbids both.
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            run()
        graph = torch.cuda.CUDAGraph()
        with (
            _no_collection(),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            run()
        return graph.replay


@contextmanager
def _no_collection() -> Iterator[None]:
    """To destroy an old graph in the middle of a capture would spoil it."""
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
