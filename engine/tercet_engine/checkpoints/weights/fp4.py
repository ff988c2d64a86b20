"""Reads 4-bit floats (E2M1), without dequantizing them. A byte has two, the low one first.

- MXFP4 has a scale of `2 ** (byte - 127)` for every 32 inputs.
- NVFP4 has an FP8 scale for every 16, and one more for the whole tensor. ModelOpt stores that as a
  factor, and compressed-tensors as a divisor.
"""

import torch
from torch import Tensor

from tercet_engine.checkpoints.weights.fp8 import FP8, ignore_activation_scales
from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_kernels.quantized import GROUP, SUPERBLOCK, Quantized


def read_fp4(weights: Weights, module: str, name: str, shape: tuple[int, int]) -> Quantized:
    """`name` is the module's tensor of codes."""
    (outputs, inputs), scale = shape, f"{module}.weight_scale"
    pairs = weights.read(name, outputs, inputs // 2, dtype=torch.uint8)
    ignore_activation_scales(weights, module)
    if weights.dtype(scale) == torch.uint8:
        return mxfp4(pairs, weights.read(scale, outputs, inputs // GROUP, dtype=torch.uint8))
    scales = weights.read(scale, outputs, inputs // 16, dtype=FP8)
    # Codes are padded to whole groups of 32.
    scales = torch.cat([scales, scales[:, : scales.shape[1] % 2]], 1)
    if f"{scale}_2" in weights:
        factor = weights.get(f"{scale}_2").float()
    else:
        factor = 1 / weights.get(f"{module}.weight_global_scale").float()
    factors = factor.reshape(1, 1).expand(outputs, -(-inputs // SUPERBLOCK))
    return Quantized.from_codes("nvfp4", _codes(pairs), scales, super_scales=factors)


def mxfp4(pairs: Tensor, exponents: Tensor) -> Quantized:
    return Quantized.from_codes("fp4", _codes(pairs), exponents.view(torch.float8_e8m0fnu))


def _codes(pairs: Tensor) -> Tensor:
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)
