"""Packs a weight into the panel layout of `Matrix` in `src/kernels.h`."""

import torch
from torch import Tensor
from torch.nn import functional

from tercet_kernels.cpu._native import PANEL, STRIP, Matrix
from tercet_kernels.cpu.memory import Arena
from tercet_kernels.interface import Weight
from tercet_kernels.quantized import Quantized

_CHUNK_ROWS = 32 * PANEL  # so that a large embedding table needs no full-size temporary


def pack(weight: Weight, bias: Tensor | None, arena: Arena) -> Matrix:
    outputs, inputs = weight.shape
    panels = -(-outputs // PANEL)
    width = _words(weight[:1]).shape[1]
    words = arena.zeros(PANEL // STRIP, panels, width, STRIP, dtype=torch.int32)
    for first in range(0, outputs, _CHUNK_ROWS):
        part = _by_panel(_words(weight[first : first + _CHUNK_ROWS]))  # [panels, width, PANEL]
        strips = part.unflatten(-1, (-1, STRIP)).permute(2, 0, 1, 3)
        words[:, first // PANEL :][:, : len(part)] = strips
    bias_array = None if bias is None else bias.numpy()
    if not isinstance(weight, Quantized):
        return Matrix(words.numpy(), None, bias_array, inputs, outputs, 16)
    groups = arena.zeros(panels, weight.scales.shape[1], 3 * PANEL, dtype=torch.uint8)
    groups[..., : 2 * PANEL].view(torch.float16).copy_(_by_panel(weight.scales))
    groups[..., 2 * PANEL :].copy_(_by_panel(weight.zeros))
    return Matrix(words.numpy(), groups.numpy(), bias_array, inputs, outputs, weight.bits)


def _words(weight: Weight) -> Tensor:
    if isinstance(weight, Quantized):
        return weight.codes.flatten(1).contiguous().view(torch.int32)
    weight = weight.to(torch.bfloat16).clone(memory_format=torch.contiguous_format)
    return (functional.pad(weight, (0, 1)) if weight.shape[1] % 2 else weight).view(torch.int32)


def _by_panel(rows: Tensor) -> Tensor:
    """From `[outputs, width]` to `[panels, width, PANEL]`."""
    if missing := -len(rows) % PANEL:
        rows = functional.pad(rows, (0, 0, 0, missing))
    return rows.reshape(-1, PANEL, rows.shape[1]).transpose(1, 2)
