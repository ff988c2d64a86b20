"""Threads are pinned to cores, and weights go to the NUMA node of the threads that read them."""

import mmap
import os
from pathlib import Path

import pytest
import torch

from tercet_engine.loading.backends import own_cores
from tercet_engine.loading.machine import physical_cores
from tercet_engine.loading.spec import Placement
from tercet_kernels.cpu import _native, backend
from tercet_kernels.cpu.loading import cpu_backend
from tercet_kernels.cpu.memory import reserve
from tercet_kernels.cpu.topology import HUGE_PAGE, Core, page_nodes
from tests.kernels.cases import linear, noise, run

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")


@pytest.fixture
def two_sockets(tmp_path, monkeypatch):
    """Eight cores of two hyperthreads, on alternating nodes."""
    for cpu in range(16):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        (folder / f"node{cpu % 2}").mkdir(parents=True)
        (folder / "topology").mkdir()
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    return tmp_path


def test_each_rank_gets_the_cores_of_one_node(two_sockets):
    assert [core.node for core in own_cores(8, Placement(), two_sockets)] == [0] * 4 + [1] * 4
    second = own_cores(4, Placement(local_ranks=2, local_rank=1), two_sockets)
    assert second == [Core(1, [cpu, cpu + 8]) for cpu in (1, 3, 5, 7)]


@pytest.mark.parametrize("threads", [4, 16])
def test_threads_that_do_not_match_the_cores_are_not_pinned(two_sockets, threads):
    assert own_cores(threads, Placement(), two_sockets) == []


def test_each_half_of_every_strip_goes_to_its_own_node():
    memory = reserve(17 * HUGE_PAGE)
    words = memory[-memory.data_ptr() % HUGE_PAGE :][: 16 * HUGE_PAGE].view(torch.int32).view(4, -1)
    addresses, nodes = page_nodes(words, [Core(node, ()) for node in (0, 0, 3, 3)])
    assert addresses == [*range(words.data_ptr(), words.data_ptr() + words.nbytes, mmap.PAGESIZE)]
    assert nodes[:: HUGE_PAGE // mmap.PAGESIZE] == [0, 0, 3, 3] * 4


def test_workers_are_pinned_and_the_recorded_weights_are_placed(monkeypatch):
    def threads():
        return {int(task.name) for task in Path("/proc/self/task").iterdir()}

    before, cpu = threads(), cpu_backend(None, 2)
    [worker], core = threads() - before, physical_cores()[-1]
    build, x = linear(noise(2048, 2048)), noise(1, 2048)
    expected, moved, move = run(cpu, build, x), [], _native.move_pages
    cpu.pin([core, core])
    assert os.sched_getaffinity(worker) == set(core.cpus)

    monkeypatch.setattr(backend, "has_several_nodes", lambda: True)
    monkeypatch.setattr(_native, "move_pages", lambda *pages: moved.extend(move(*pages)))
    assert torch.equal(run(cpu, build, x), expected)
    assert len(moved) == (12 if cpu.compresses else 16) * 2048 * 2048 // 8 // mmap.PAGESIZE
    assert {node for node in moved if node >= 0} <= {core.node}
