"""Packs a weight into the panel layout of `Matrix` in `src/kernels.h`."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tercet_kernels.cpu._native import (
    MAX_GRID_ENTRIES,
    PANEL,
    STRIP,
    Format,
    Matrix,
    Processor,
    ScaleType,
)
from tercet_kernels.cpu.memory import Arena
from tercet_kernels.interface import Weight
from tercet_kernels.quantized import GRID_WIDTHS, Quantized


class PackedMatrix(Matrix):
    """It keeps what it was made from, so that it can be saved."""

    def __init__(self, format: str, inputs: int, outputs: int, tensors: Sequence[Any]) -> None:
        """`tensors` has the words, the bias, the codebooks, and `Quantized.scale_tensors`."""
        self.format, self.tensors = format, tensors
        words, bias, codebooks = (None if each is None else each.numpy() for each in tensors[:3])
        scales = [None if each is None else _typed(each) for each in tensors[3:]]
        super().__init__(Format[format], inputs, outputs, cast(Any, words), bias, scales, codebooks)


def pack(
    chunks: Iterable[Weight],
    outputs: int,
    bias: Tensor | None,
    dtype: torch.dtype,
    arena: Arena,
    processor: Processor,
    *,
    compresses: bool,
) -> PackedMatrix:
    """Each chunk of rows but the last must be whole panels. They keep the temporaries small."""
    panels, done = -(-outputs // PANEL), 0
    for chunk in chunks:
        part, own_scales = _by_panel(_words(chunk, dtype)), _scales(chunk)  # [panels, width, PANEL]
        if not done:
            words = arena.zeros(PANEL // STRIP, panels, part.shape[1], STRIP, dtype=torch.int32)
            scales = [
                None if each is None else arena.zeros(panels, *each.shape[1:], dtype=each.dtype)
                for each in own_scales
            ]
        own, done = slice(done, done + len(part)), done + len(part)
        words[:, own] = part.unflatten(-1, (-1, STRIP)).permute(2, 0, 1, 3)
        for whole, each in zip(scales, own_scales, strict=True):
            if whole is not None and each is not None:
                whole[own] = each
    format = chunk.format if isinstance(chunk, Quantized) else _name_of(dtype)
    inputs, codebooks = chunk.shape[1], None
    if isinstance(chunk, Quantized) and chunk.grid:
        codebooks = _grid_codebook(chunk)
    has_codebooks = format == "fp8" or (format == "bfloat16" and compresses)
    if has_codebooks and (written := processor.compress(Format[format], inputs, words.numpy())):
        codebooks = torch.frombuffer(written, dtype=torch.int32)
        if format == "bfloat16":
            format = "compressed"
            words = arena.shrink(words, *words.shape[:2], words.shape[2] * 3 // 4, STRIP)
    return PackedMatrix(format, inputs, outputs, [words, bias, codebooks, *scales])


def _words(weight: Weight, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, Quantized):
        return weight.codes.flatten(1).contiguous().view(torch.int32)
    weight = weight.to(dtype).clone(memory_format=torch.contiguous_format)
    has_half_word = weight.shape[1] * dtype.itemsize % 4
    return (functional.pad(weight, (0, 1)) if has_half_word else weight).view(torch.int32)


def _grid_codebook(weight: Quantized) -> Tensor:
    """The grid as `src/grids.h` reads it."""
    pairs, codes = weight.grid_levels().flatten(0, 1).unique(dim=0, return_inverse=True)
    levels = functional.pad(pairs.T, (0, 8 - len(pairs))).flatten().add(64).byte()
    quads = codes.view(-1, GRID_WIDTHS[weight.format] // 4, 4)
    entries = (quads << 4 * torch.arange(quads.shape[1])[:, None]).sum(1, dtype=torch.uint8)
    # Any index then has an entry.
    padding = entries.new_zeros(MAX_GRID_ENTRIES - len(entries), 4)
    return torch.cat([levels, entries.flatten(), padding.flatten()]).view(torch.int32)


def _scales(weight: Weight) -> list[Tensor | None]:
    def by_panel(values: Tensor) -> Tensor:
        # PyTorch cannot pad every float8 type.
        raw = values.view(torch.uint8) if values.itemsize == 1 else values
        return _by_panel(raw).view(values.dtype)

    if not isinstance(weight, Quantized):
        return [None] * 6
    return [None if each is None else by_panel(each) for each in weight.scale_tensors]


def _typed(scales: Tensor) -> tuple[ScaleType, NDArray[np.uint8]]:
    return ScaleType[_name_of(scales.dtype)], scales.view(torch.uint8).numpy()


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _by_panel(rows: Tensor) -> Tensor:
    """From `[outputs, width]` to `[panels, width, PANEL]`."""
    if missing := -len(rows) % PANEL:
        rows = functional.pad(rows, (0, 0, 0, missing))
    return rows.reshape(-1, PANEL, rows.shape[1]).transpose(1, 2)
