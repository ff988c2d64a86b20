"""The cpu backend's caches, which point into the one pool of blocks. See `src/kernels.h`."""

import torch

from tercet_kernels.caches import CacheLayout, IndexSpec, KVSpec, LatentSpec, PagedSpec, StateSpec
from tercet_kernels.cpu import _native
from tercet_kernels.cpu.memory import reserve
from tercet_kernels.interface import BackendError, Caches


def block_bytes(spec: PagedSpec, *, int8: bool) -> int:
    if spec.head_dim > _native.MAX_HEAD_DIM or spec.head_dim % 2:
        raise BackendError(
            f"heads of {spec.head_dim} are too large or odd (the limit is {_native.MAX_HEAD_DIM}); "
            "use the reference backend"
        )
    if int8 and isinstance(spec, LatentSpec):
        raise BackendError("--kv-cache-dtype int8 is not supported for latent attention (MLA)")
    return _native.block_bytes(*_shape(spec, int8))


def reserve_caches(layout: CacheLayout, blocks: int, *, int8: bool) -> Caches:
    pool = reserve(blocks * layout.block_bytes).view(layout.pages, blocks, layout.page_bytes)
    caches: list[_native.Cache | _native.State] = []
    for spec, place in zip(layout.specs, layout.places, strict=True):
        if isinstance(spec, StateSpec):
            floats = pool.view(torch.float32).numpy()
            caches.append(_native.State(floats, place.offset // 4, spec.size, layout.state_blocks))
        else:
            value_dim = spec.value_dim if isinstance(spec, LatentSpec) else spec.head_dim
            caches.append(_native.Cache(pool.numpy(), place, *_shape(spec, int8), value_dim))
    return Caches(caches, pool)


def _shape(spec: PagedSpec, int8: bool) -> tuple[_native.CacheKind, int, int, int, bool]:
    """The kind, the KV heads, their width, the tokens that a key stands for, and if it is int8."""
    if isinstance(spec, KVSpec):
        return _native.CacheKind.kv, spec.kv_heads, spec.head_dim, 1, int8
    if isinstance(spec, IndexSpec):
        return _native.CacheKind.index, 1, spec.head_dim, spec.group_size, False
    return _native.CacheKind.latent, 1, spec.head_dim, 1, False
