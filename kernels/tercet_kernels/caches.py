"""What each layer caches, and how the caches of all layers share one pool of blocks.

The pool is `[pages, blocks, page_bytes]`, so a block is one page of each plane. Layers with the
same window form groups, and a group has a block table of its own, as in vLLM's hybrid KV cache.
A block then holds 16 tokens of one group's layers, or a part of one sequence's recurrent state.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

BLOCK_SIZE = 16
"""Tokens in a KV block."""

_ALIGNMENT = 64
_STATE_PAGE_BYTES = 2**15  # for a model that has no attention at all
_MAX_PADDING = 1 / 8


@dataclass(frozen=True, slots=True)
class KVSpec:
    """Keys and values."""

    kv_heads: int
    head_dim: int
    window: int | None = None
    fp8_scales: tuple[float, float] = field(default=(1.0, 1.0), compare=False)
    """In an FP8 cache, keys and values are divided by these."""


@dataclass(frozen=True, slots=True)
class LatentSpec:
    """Latent attention (MLA): one key a token, whose first `value_dim` values are its value too."""

    head_dim: int
    value_dim: int
    fp8_scales: tuple[float, float] = field(default=(1.0, 1.0), compare=False)
    """As in `KVSpec`, but equal."""


@dataclass(frozen=True, slots=True)
class IndexSpec:
    """The keys of a sparse attention's indexer: one for each `group_size` tokens."""

    head_dim: int
    group_size: int

    @property
    def keys_per_block(self) -> int:
        """A key is stored in the block of its last token, at `position % 16 // group_size`."""
        return -(-BLOCK_SIZE // self.group_size)


@dataclass(frozen=True, slots=True)
class StateSpec:
    """Recurrent state: this many float32 values for each sequence, which start at zero."""

    size: int


PagedSpec: TypeAlias = KVSpec | LatentSpec | IndexSpec
CacheSpec: TypeAlias = PagedSpec | StateSpec


class Place(NamedTuple):
    """Where in a block a cache is. A state has only an offset, into its sequence's blocks.

    That counts through all the pages of the first block, then of the second, and so on.
    """

    group: int
    page: int
    offset: int  # in bytes


class CacheLayout(NamedTuple):
    specs: Sequence[CacheSpec]
    places: Sequence[Place]
    pages: int
    page_bytes: int
    windows: tuple[int | None, ...]
    """Each group's sliding window, or None if it keeps every token."""
    state_blocks: int
    """How many blocks hold one sequence's state."""

    @property
    def block_bytes(self) -> int:
        return self.pages * self.page_bytes


def lay_out(specs: Sequence[CacheSpec], size_of: Callable[[PagedSpec], int]) -> CacheLayout:
    """`size_of` gives the bytes that one layer needs for one block of tokens."""
    sizes = {i: _aligned(size_of(s)) for i, s in enumerate(specs) if not isinstance(s, StateSpec)}
    page_bytes = max(sizes.values(), default=_STATE_PAGE_BYTES)
    by_window: dict[int | None, list[list[int]]] = {}  # the pages, each a list of its specs
    for index in sorted(sizes, key=lambda index: -sizes[index]):
        pages = by_window.setdefault(getattr(specs[index], "window", None), [])
        if not pages or sum(sizes[i] for i in pages[-1]) + sizes[index] > page_bytes:
            pages.append([])
        pages[-1].append(index)

    widest_first = sorted(by_window, key=lambda window: -(window or float("inf")))
    group_pages = _pages_per_group([len(by_window[window]) for window in widest_first])
    places: dict[int, Place] = {}
    windows: list[int | None] = []
    for window in widest_first:
        for number, page in enumerate(by_window[window]):
            if number % group_pages == 0:
                windows.append(window)
            for at, index in enumerate(page):
                offset = sum(sizes[i] for i in page[:at])
                places[index] = Place(len(windows) - 1, number % group_pages, offset)

    state_bytes = 0
    for index, spec in enumerate(specs):
        if isinstance(spec, StateSpec):
            places[index] = Place(0, 0, state_bytes)
            state_bytes += _aligned(4 * spec.size)
    state_blocks = -(-state_bytes // (group_pages * page_bytes))
    in_order = [places[index] for index in range(len(specs))]
    return CacheLayout(specs, in_order, group_pages, page_bytes, tuple(windows), state_blocks)


def _pages_per_group(counts: Sequence[int]) -> int:
    """As large as wastes little. The layers that keep the most tokens come first and waste none."""
    for size in range(min(counts, default=1), 1, -1):
        padding = sum(-count % size for count in counts)
        if counts[0] % size == 0 and padding <= _MAX_PADDING * sum(counts):
            return size
    return 1


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
