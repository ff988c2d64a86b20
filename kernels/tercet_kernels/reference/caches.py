"""The reference backend's caches, which are views of the one pool of blocks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tercet_kernels.caches import BLOCK_SIZE, CacheLayout, IndexSpec, KVSpec, PagedSpec, StateSpec


class PagedCache(NamedTuple):
    spec: PagedSpec
    group: int
    data: Tensor  # [blocks, *block_shape(spec)]

    @property
    def tokens_per_entry(self) -> int:
        return self.spec.group_size if isinstance(self.spec, IndexSpec) else 1


class StateCache(NamedTuple):
    pool: Tensor  # float32 [pages, blocks, page size]
    first: int
    size: int

    def read(self, blocks: Sequence[int]) -> Tensor:
        return self.pool[self._places(blocks)] if blocks else self.pool.new_zeros(self.size)

    def write(self, blocks: Sequence[int], values: Tensor) -> None:
        self.pool[self._places(blocks)] = values.flatten()

    def _places(self, blocks: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        pages, _, page_size = self.pool.shape
        at = torch.arange(self.first, self.first + self.size, device=self.pool.device)
        page = at // page_size
        return page % pages, at.new_tensor(blocks)[page // pages], at % page_size


def block_shape(spec: PagedSpec) -> torch.Size:
    if isinstance(spec, KVSpec):
        return torch.Size([BLOCK_SIZE, 2, spec.kv_heads, spec.head_dim])  # keys, then values
    entries = spec.keys_per_block if isinstance(spec, IndexSpec) else BLOCK_SIZE
    return torch.Size([entries, spec.head_dim])


def views(pool: Tensor, layout: CacheLayout, dtype: torch.dtype) -> list[PagedCache | StateCache]:
    caches: list[PagedCache | StateCache] = []
    for spec, place in zip(layout.specs, layout.places, strict=True):
        if isinstance(spec, StateSpec):
            caches.append(StateCache(pool.view(torch.float32), place.offset // 4, spec.size))
        else:
            shape = block_shape(spec)
            data = pool[place.page, :, place.offset :].view(dtype)[:, : shape.numel()]
            caches.append(PagedCache(spec, place.group, data.unflatten(1, shape)))
    return caches
