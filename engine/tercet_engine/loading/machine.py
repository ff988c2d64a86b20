"""How much memory and how many cores this process may use, inside a container too."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from tercet_kernels.cpu.topology import Core

_MEMORY_FILES = [  # for cgroup v2 and v1: the limit, the usage, and the prefix of the statistics
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]
_PAGE_CACHE = ("active_file", "inactive_file")  # usage that the kernel can drop


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can still be had without swapping or passing a cgroup's limit."""
    room = [psutil.virtual_memory().available]
    for group in _cgroups(root, "memory"):
        for limit, usage, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # the other cgroup version, or "max"
                free = int((group / limit).read_text()) - int((group / usage).read_text())
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                room.append(free + sum(int(stat.get(prefix + name, 0)) for name in _PAGE_CACHE))
    return max(0, min(room))


def available_cores(root: Path = Path("/")) -> int:
    """Physical cores, within the affinity mask and any cgroup quota."""
    cores = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if allowed := physical_cores(root):
        cores.append(len(allowed))
    for group in _cgroups(root, "cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / f).read_text() for f in files).split())
                if quota > 0:
                    cores.append(math.ceil(quota / period))
    return min(cores)


def physical_cores(root: Path = Path("/")) -> list[Core]:
    """Those within the affinity mask, by NUMA node. It is empty where there is no such mask."""
    siblings: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ():
        siblings.setdefault(_core_of(root, cpu), []).append(cpu)
    return sorted(Core(_node_of(root, cpus[0]), cpus) for cpus in siblings.values())


def _node_of(root: Path, cpu: int) -> int:
    links = (root / f"sys/devices/system/cpu/cpu{cpu}").glob("node[0-9]*")
    return next((int(link.name.removeprefix("node")) for link in links), 0)


def _core_of(root: Path, cpu: int) -> str:
    """The same for all the hyperthreads of one core."""
    try:
        return (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, since each has limits."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(path.lstrip("/"))
            yield from (mount / part for part in (relative, *relative.parents))
