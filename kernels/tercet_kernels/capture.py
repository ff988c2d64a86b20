"""Captures CUDA graphs, while other models in this process go on using the same GPU.

A capture fails if any thread waits for the whole device, which `torch.cuda.synchronize` does, and
so does freeing memory. So Tercet waits only on streams, and frees memory only under the lock here.
"""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeAlias

import torch

from tercet_kernels.interface import BackendError

HostWork: TypeAlias = Callable[[], object]
RunOnHost: TypeAlias = Callable[[HostWork], object]
"""Runs work that cannot be captured, as the host must read the device's results for it."""

_STREAM_POOL = 32  # PyTorch hands out this many streams in turn

# These are facts of the process, as PyTorch allows it one capture at a time.
_capturing = threading.RLock()
_captures: "weakref.WeakSet[Capture]" = weakref.WeakSet()


def empty_cache() -> None:
    with _capturing:
        torch.cuda.empty_cache()


def run_at_once(work: HostWork) -> None:
    work()


class Capture:
    """One model's graphs. They share a memory pool, so they must not overlap each other."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        with _capturing:
            # A graph keeps the cuBLAS workspace of the stream that it was captured on.
            taken = {capture.stream for capture in _captures}
            streams = (torch.cuda.Stream(device) for _ in range(_STREAM_POOL))
            if (stream := next((each for each in streams if each not in taken), None)) is None:
                raise BackendError(f"one process can have at most {_STREAM_POOL} models on a GPU")
            self.stream: torch.cuda.Stream = stream
            _captures.add(self)

    def __call__(self, runs: Sequence[Callable[[RunOnHost], object]]) -> list[list[HostWork]]:
        """What replays each run: one graph, or several with its host work between them."""
        self.stream.wait_stream(torch.cuda.current_stream(self._device))  # for the weights
        # Triton compiles and cuBLAS initializes at first use, and a capture forbids both.
        for run in runs:
            with _capturing, torch.cuda.stream(self.stream):
                run(run_at_once)
        self.stream.synchronize()
        empty_cache()  # the graphs' pool cannot reuse what those runs have freed
        return [*map(self._capture, runs)]

    def _capture(self, run: Callable[[RunOnHost], object]) -> list[HostWork]:
        replays: list[HostWork] = []
        graphs: list[torch.cuda.CUDAGraph] = []  # the one that is being captured

        def begin() -> None:
            graphs.append(graph := torch.cuda.CUDAGraph())
            graph.capture_begin(self._pool, capture_error_mode="thread_local")

        def end() -> None:
            (graph := graphs.pop()).capture_end()
            replays.append(graph.replay)

        def between_graphs(work: HostWork) -> None:
            end()
            replays.append(work)
            begin()

        with _capturing, torch.cuda.stream(self.stream), _gc_disabled():
            try:
                begin()
                run(between_graphs)
                end()
            finally:
                with suppress(RuntimeError):  # it would hide the error that spoiled the capture
                    for unfinished in graphs:
                        unfinished.capture_end()
        return replays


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
