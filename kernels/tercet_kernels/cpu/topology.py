"""Which NUMA node each part of a weight belongs on."""

import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

HUGE_PAGE = 2**21  # it moves as a whole


class Core(NamedTuple):
    node: int
    cpus: Sequence[int]
    """Its hyperthreads."""


def has_several_nodes() -> bool:
    return len([*Path("/sys/devices/system/node").glob("node[0-9]*")]) > 1


def page_nodes(words: Tensor, cores: Sequence[Core]) -> tuple[list[int], list[int]]:
    """The addresses of a packed matrix's pages, and for each the node of the thread that reads it.

    The pool gives each thread an equal range of the panels, in order. `words` is
    `[strips, panels, ...]`, and takes the huge pages whose middles are in it.
    """
    start, strip_bytes = words.data_ptr(), words[0].nbytes
    addresses: list[int] = []
    nodes: list[int] = []
    for offset in range((HUGE_PAGE // 2 - start) % HUGE_PAGE, words.nbytes, HUGE_PAGE):
        first = start + offset - HUGE_PAGE // 2
        addresses += (pages := range(first, first + HUGE_PAGE, mmap.PAGESIZE))
        nodes += [cores[offset % strip_bytes * len(cores) // strip_bytes].node] * len(pages)
    return addresses, nodes
