"""Packs a weight into the panel layout of `Matrix` in `src/kernels.h`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tercet_kernels.cpu._native import PANEL, STRIP, Format, Matrix, ScaleType
from tercet_kernels.cpu.memory import Arena
from tercet_kernels.interface import Weight
from tercet_kernels.quantized import Quantized

_CHUNK_ROWS = 32 * PANEL  # so that a large embedding table needs no full-size temporary
_FP8_NAN = 0x7F


class PackedMatrix(Matrix):
    """It keeps what it was made from, so that it can be saved."""

    def __init__(self, format: str, inputs: int, outputs: int, tensors: Sequence[Any]) -> None:
        """`tensors` has the words, the bias, and those of `Quantized.scale_tensors`."""
        self.format, self.tensors = format, tensors
        words, bias = (None if each is None else each.numpy() for each in tensors[:2])
        scales = [None if each is None else _typed(each) for each in tensors[2:]]
        super().__init__(Format[format], inputs, outputs, cast(Any, words), bias, scales)


def pack(weight: Weight, bias: Tensor | None, arena: Arena) -> PackedMatrix:
    outputs, inputs = weight.shape
    width = _words(weight[:1]).shape[1]
    words = arena.zeros(PANEL // STRIP, -(-outputs // PANEL), width, STRIP, dtype=torch.int32)
    for first in range(0, outputs, _CHUNK_ROWS):
        part = _by_panel(_words(weight[first : first + _CHUNK_ROWS]))  # [panels, width, PANEL]
        strips = part.unflatten(-1, (-1, STRIP)).permute(2, 0, 1, 3)
        words[:, first // PANEL :][:, : len(part)] = strips
    if not isinstance(weight, Quantized):
        return PackedMatrix("bfloat16", inputs, outputs, [words, bias, *[None] * 5])
    weight = _with_nans_in_scales(weight) if weight.format == "fp8" else weight
    scales = [None if each is None else _scales(each, arena) for each in weight.scale_tensors]
    return PackedMatrix(weight.format, inputs, outputs, [words, bias, *scales])


def _words(weight: Weight) -> Tensor:
    if isinstance(weight, Quantized):
        codes = weight.codes.flatten(1)
        if weight.format == "fp8":  # the kernel takes a word's even bytes, and then its odd ones
            codes = codes.unflatten(1, (-1, 2, 2)).mT.flatten(1)
        return codes.contiguous().view(torch.int32)
    weight = weight.to(torch.bfloat16).clone(memory_format=torch.contiguous_format)
    return (functional.pad(weight, (0, 1)) if weight.shape[1] % 2 else weight).view(torch.int32)


def _scales(values: Tensor, arena: Arena) -> Tensor:
    # PyTorch cannot pad every float8 type.
    panels = _by_panel(values.view(torch.uint8) if values.itemsize == 1 else values)
    return arena.zeros(*panels.shape, dtype=panels.dtype).copy_(panels).view(values.dtype)


def _typed(scales: Tensor) -> tuple[ScaleType, NDArray[np.uint8]]:
    return ScaleType[str(scales.dtype).removeprefix("torch.")], scales.view(torch.uint8).numpy()


def _with_nans_in_scales(weight: Quantized) -> Quantized:
    """The kernel would read FP8's NaN as a number."""
    has_nan = (weight.codes & _FP8_NAN).flatten(1).amax(1, keepdim=True) == _FP8_NAN
    return replace(weight, scales=weight.scales.masked_fill(has_nan, torch.nan))


def _by_panel(rows: Tensor) -> Tensor:
    """From `[outputs, width]` to `[panels, width, PANEL]`."""
    if missing := -len(rows) % PANEL:
        rows = functional.pad(rows, (0, 0, 0, missing))
    return rows.reshape(-1, PANEL, rows.shape[1]).transpose(1, 2)
