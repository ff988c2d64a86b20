"""Reads an FP8 weight, whose scales are for the whole tensor, for each output, or for blocks."""

import torch
from torch import Tensor

from tercet_engine.models.weights.quantization import QuantizationConfig, sharing
from tercet_engine.models.weights.safetensors import Weights
from tercet_engine.types.errors import LoadError

FP8 = torch.float8_e4m3fn
# For quantizing activations, which Tercet keeps more exact.
_ACTIVATION_SCALES = ("input_scale", "input_zero_point", "activation_scale", "input_scale_ub")


def read_fp8(
    weights: Weights, quantization: QuantizationConfig, module: str, shape: tuple[int, int]
) -> Tensor:
    """As float32. Despite its name, `weight_scale_inv` multiplies too."""
    name = f"{module}.weight_scale_inv"
    name = name if name in weights else f"{module}.weight_scale"
    if not (scales := weights.get(name)).is_floating_point():
        raise LoadError(f"the tensor {name} is {scales.dtype}, and not floats")
    scales = scales.float().reshape(len(scales) if scales.ndim else 1, -1)
    (outputs, inputs), stated = shape, (quantization.block_outputs, quantization.group)
    height, width = (sharing(*each, name) for each in zip(stated, shape, scales.shape, strict=True))
    values = weights.read(f"{module}.weight", *shape, dtype=FP8).float()
    ignore_activation_scales(weights, module)
    scales = scales[torch.arange(outputs) // height]
    return values.mul_(scales if width == inputs else scales[:, torch.arange(inputs) // width])


def ignore_activation_scales(weights: Weights, module: str) -> None:
    for name in _ACTIVATION_SCALES:
        if f"{module}.{name}" in weights:
            weights.get(f"{module}.{name}")
