"""The triton backend's caches, which are views of the one pool of blocks, and their addresses."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet_kernels import caches
from tercet_kernels.caches import CacheLayout, IndexSpec, KVSpec, PagedSpec, StateSpec
from tercet_kernels.gpu.floats import from_e4m3, to_e4m3
from tercet_kernels.gpu.padding import Columns

BLOCK_SIZE = tl.constexpr(caches.BLOCK_SIZE)


class Pages(NamedTuple):
    """A paged cache in one step, as kernels take it. Fields in capitals are `tl.constexpr`."""

    data: Tensor
    table_starts: Tensor
    blocks: Tensor
    BLOCK_STRIDE: Any


class PagedCache(NamedTuple):
    spec: PagedSpec
    group: int
    data: Tensor  # [blocks, *block_shape(spec)]; uint8 stands for FP8

    @property
    def scales(self) -> tuple[float, float]:
        """What its keys and its values have been divided by."""
        if isinstance(self.spec, IndexSpec) or self.data.dtype != torch.uint8:
            return 1.0, 1.0
        return self.spec.fp8_scales

    def pages(self, columns: Columns) -> Pages:
        stride = tl.constexpr(self.data.stride(0))
        return Pages(self.data, columns.table_starts[self.group], columns.blocks, stride)


class StateCache(NamedTuple):
    """One layer's part of each state slot. Kernels take this as it is."""

    pool: Tensor  # float32 [pages, blocks, page size]
    first: int
    blocks: int
    PAGES: Any
    PAGE_SIZE: Any


def block_shape(spec: PagedSpec) -> torch.Size:
    if isinstance(spec, KVSpec):
        return torch.Size([2, spec.kv_heads, caches.BLOCK_SIZE, spec.head_dim])  # keys, then values
    entries = spec.keys_per_block if isinstance(spec, IndexSpec) else caches.BLOCK_SIZE
    return torch.Size([entries, spec.head_dim])


def stored_dtype(spec: PagedSpec, dtype: torch.dtype, *, fp8: bool) -> torch.dtype:
    """An indexer's keys are few, and their errors would change which tokens are seen."""
    return torch.uint8 if fp8 and not isinstance(spec, IndexSpec) else dtype


def views(
    pool: Tensor, layout: CacheLayout, dtype: torch.dtype, *, fp8: bool
) -> list[PagedCache | StateCache]:
    found: list[PagedCache | StateCache] = []
    for spec, place in zip(layout.specs, layout.places, strict=True):
        if isinstance(spec, StateSpec):
            sizes = pool.shape[1], *map(tl.constexpr, (layout.pages, layout.page_bytes // 4))
            found.append(StateCache(pool.view(torch.float32), place.offset // 4, *sizes))
        else:
            shape, page = block_shape(spec), pool[place.page, :, place.offset :]
            data = page.view(stored_dtype(spec, dtype, fp8=fp8))[:, : shape.numel()]
            found.append(PagedCache(spec, place.group, data.unflatten(1, shape)))
    return found


@triton.jit
def block_table(pages, span):
    return pages.blocks + tl.load(pages.table_starts + span)


@triton.jit
def block_of(pages, span, position):
    """The start of the block that has this position."""
    block = tl.load(block_table(pages, span) + position // BLOCK_SIZE)
    return pages.data + block.to(tl.int64) * pages.BLOCK_STRIDE


@triton.jit
def write_entries(places, values, mask):
    if places.dtype.element_ty == tl.uint8:
        tl.store(places, to_e4m3(values), mask)
    else:
        tl.store(places, values, mask)


@triton.jit
def read_entries(places, mask, DTYPE: tl.constexpr, HAS_FP8: tl.constexpr):
    entries = tl.load(places, mask, 0)
    if places.dtype.element_ty == tl.uint8:
        entries = from_e4m3(entries, DTYPE, HAS_FP8)
    return entries


@triton.jit
def state_places(state, slot, index, mask):
    """Where a layer's values are, in the slot whose list of blocks is at `slot`."""
    at = state.first + index
    page = at // state.PAGE_SIZE
    block = tl.load(slot + page // state.PAGES, mask, 0)
    page_start = ((page % state.PAGES).to(tl.int64) * state.blocks + block) * state.PAGE_SIZE
    return state.pool + page_start + at % state.PAGE_SIZE
