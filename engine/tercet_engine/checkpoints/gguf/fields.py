"""Reads the fields of GGUF's blocks, which are given as `[rows, blocks, bytes in a block]`."""

import torch
from torch import Tensor


def fields(blocks: Tensor, *sizes: int) -> tuple[Tensor, ...]:
    return blocks.split_with_sizes(sizes, dim=-1)


def half(field: Tensor) -> Tensor:
    return field.view(torch.float16)[..., 0]


def split_bytes(packed: Tensor, bits: int, run: int = 1) -> Tensor:
    """Each run of bytes gives a run of codes from its lowest bits, then one from the next, ..."""
    runs = packed.reshape(len(packed), -1, run)
    codes = [(runs >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(codes, 2).flatten(1)
