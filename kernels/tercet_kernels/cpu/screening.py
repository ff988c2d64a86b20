"""Prepares what lets an LM head be screened. See `src/screen.h`."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tercet_kernels.cpu._native import SCREEN_RATIO, Matrix
from tercet_kernels.quantized import GROUP, Quantized

_ROUNDED_UP = 1 + 2**-7  # so that the nearest bfloat16 is not below the value
UNDERFLOW = 1e-30
"""More than is lost where a product is subnormal, or a variant takes a subnormal for 0."""


class ScreenedHead(NamedTuple):
    head: Matrix
    copy: Matrix
    errors: Matrix


def coarse_copy(rows: Tensor) -> tuple[Quantized, Tensor]:
    """Some of a head's rows in int8, and their `errors`: `[rows, inputs / GROUP]`."""
    inputs = rows.shape[1]
    groups: Tensor = functional.pad(rows, (0, -inputs % GROUP)).unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(-1, keepdim=True) / 127 * _ROUNDED_UP).bfloat16()
    levels = (groups / scales).nan_to_num_(0, 0, 0).round_().clamp_(-127, 127)
    # In float32, the squares of tiny weights would be 0.
    norm = partial(torch.linalg.vector_norm, dim=-1, dtype=torch.float64)
    error = norm((levels * scales).sub_(groups))
    errors = error.maximum((norm(groups) + error) / SCREEN_RATIO) * _ROUNDED_UP + UNDERFLOW
    codes = levels.add_(128).to(torch.uint8).flatten(1)[:, :inputs]
    return Quantized.from_codes("int8", codes, scales[..., 0]), errors.bfloat16()
