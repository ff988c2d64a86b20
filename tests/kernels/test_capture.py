"""The order of streams, events and captures, against a stand-in that has CUDA's rules for them."""

import gc
import threading
from contextlib import contextmanager
from itertools import cycle

import numpy as np
import pytest
import torch

from tercet_engine.loading.memory.sizing import release_unused_memory
from tercet_kernels.capture import Capture
from tercet_kernels.gpu.transfers import Transfers
from tercet_kernels.interface import BackendError
from tercet_kernels.reference.backend import ReferenceBackend

GPU = torch.device("cuda", 0)


class Cuda:
    """A capture is spoiled by a wait for the whole device or for its stream, and by a free."""

    def __init__(self):
        self.log, self.capturing, self.is_spoiled = [], None, False
        self._local = threading.local()
        self._default = _Stream(self, "default")
        self._pool = cycle([_Stream(self, f"side {n}") for n in range(32)])

    def install(self, monkeypatch):
        functions = {
            "Stream": lambda device: next(self._pool),
            "CUDAGraph": lambda: _Graph(self),
            "Event": lambda blocking: _Event(self),
            "graph_pool_handle": object,
            "stream": self._on,
            "current_stream": self.current,
            "synchronize": lambda device=None: self.spoil("wait for the device"),
            "empty_cache": lambda: self.spoil("free"),
        }
        for name, function in functions.items():
            monkeypatch.setattr(torch.cuda, name, function)

    def current(self, device=None):
        return getattr(self._local, "stream", self._default)

    def spoil(self, event):
        self.log.append(event)
        self.is_spoiled |= self.capturing is not None

    def work(self, name):
        stream = self.current()
        verb = "capture" if self.capturing is stream else "run"
        self.log.append(f"{verb} {name} on {stream.name}")

    @contextmanager
    def _on(self, stream):
        before, self._local.stream = self.current(), stream
        try:
            yield
        finally:
            self._local.stream = before


class _Stream:
    def __init__(self, cuda, name):
        self._cuda, self.name = cuda, name

    def wait_stream(self, other):
        self._cuda.log.append(f"{self.name} follows {other.name}")

    def synchronize(self):
        self._cuda.log.append(f"wait for {self.name}")
        self._cuda.is_spoiled |= self._cuda.capturing is self


class _Graph:
    def __init__(self, cuda):
        self._cuda = cuda

    def capture_begin(self, pool, capture_error_mode):
        assert (self._cuda.capturing, capture_error_mode, gc.isenabled()) == (
            None,
            "thread_local",
            False,
        )
        self._cuda.capturing, self._cuda.is_spoiled = self._cuda.current(), False

    def capture_end(self):
        self._cuda.capturing = None
        if self._cuda.is_spoiled:
            raise RuntimeError("the capture was invalidated")

    def replay(self):
        self._cuda.work("a graph")


class _Event:
    def __init__(self, cuda):
        self._cuda = cuda

    def record(self):
        self._cuda.log.append(("record", self))

    def synchronize(self):
        self._cuda.log.append(("wait", self))


@pytest.fixture
def cuda(monkeypatch):
    (cuda := Cuda()).install(monkeypatch)
    yield cuda
    gc.collect()  # so that no stream stays taken


def test_a_capture_follows_the_weights_and_a_warm_up_and_pauses_for_host_work(cuda):
    def run(run_on_host):
        cuda.work("a")
        run_on_host(lambda: cuda.work("host work"))
        cuda.work("b")

    for replay in Capture(GPU)([run])[0]:
        replay()
    assert cuda.log == [
        "side 0 follows default",
        *(f"run {name} on side 0" for name in ("a", "host work", "b")),
        *("wait for side 0", "free", "capture a on side 0", "capture b on side 0"),
        *(f"run {name} on default" for name in ("a graph", "host work", "a graph")),
    ]


@pytest.mark.parametrize(
    ("action", "waits"),
    [
        (release_unused_memory, True),  # an unload, or a load that is cancelled
        (lambda: Capture(GPU)([lambda run_on_host: None]), True),
        (ReferenceBackend(GPU, torch.float16).synchronize, False),  # after a failed step
        (lambda: torch.cuda.synchronize(), None),  # to show that the stand-in would notice
    ],
    ids=["unload", "load", "recovery", "device-wide wait"],
)
def test_another_model_does_not_spoil_a_capture(cuda, action, waits, monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: None)  # so that it gets to the device at once
    other, finished = threading.Thread(target=action), []

    def run(run_on_host):
        if cuda.capturing:
            other.start()
            other.join(0.2 if waits else None)
            finished.append(not other.is_alive())

    if waits is None:
        with pytest.raises(RuntimeError, match="invalidated"):
            Capture(GPU)([run])
    else:
        Capture(GPU)([run])
    other.join()
    assert finished == [not waits]


def test_a_capture_that_fails_is_ended_and_shows_its_own_error(cuda):
    def run(run_on_host):
        if cuda.capturing:
            cuda.is_spoiled = True
            raise MemoryError

    with pytest.raises(MemoryError):
        Capture(GPU)([run])
    assert (cuda.capturing, cuda.current().name, gc.isenabled()) == (None, "default", True)


def test_live_models_never_share_a_stream_and_so_a_cublas_workspace(cuda):
    captures = [Capture(GPU)]
    for _ in range(31):  # PyTorch's pool now comes round to the first
        Capture(GPU)
    captures += [Capture(GPU) for _ in range(31)]
    assert len({capture.stream for capture in captures}) == 32
    with pytest.raises(BackendError, match="at most 32 models"):
        Capture(GPU)


def test_a_pinned_buffer_is_reused_only_after_its_copy(cuda, monkeypatch):
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *size, dtype, pin_memory: empty(*size, dtype=dtype))
    transfers, target = Transfers(GPU), torch.zeros(1, dtype=torch.int32)
    for _ in range(5):
        transfers.upload(np.ones(1, np.int32), target)
    first = cuda.log[0][1]
    assert [kind for kind, event in cuda.log if event is first] == ["wait", "record"] * 2
