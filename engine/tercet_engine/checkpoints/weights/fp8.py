"""Reads an FP8 weight, whose scales are for the whole tensor, for each output, or for blocks."""

import torch
from torch import Tensor

from tercet_engine.checkpoints.weights.quantization import QuantizationConfig, sharing
from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.types.errors import LoadError
from tercet_kernels.interface import Weight
from tercet_kernels.quantized import FP8_GROUP, Quantized

FP8 = torch.float8_e4m3fn
# For quantizing activations, which Tercet keeps more exact.
_ACTIVATION_SCALES = (
    *("input_scale", "input_zero_point", "input_scale_ub", "input_global_scale"),
    "activation_scale",
)


def read_scales(weights: Weights, weight_name: str) -> tuple[Tensor, str]:
    """The scales and their name. Despite its name, `scale_inv` multiplies too."""
    name = f"{weight_name}_scale_inv"
    name = name if name in weights else f"{weight_name}_scale"
    if not (scales := weights.get(name)).is_floating_point():
        raise LoadError(f"the tensor {name} is {scales.dtype}, and not floats")
    return scales, name


def with_scales(
    codes: Tensor, scales: Tensor, name: str, quantization: QuantizationConfig, columns: slice
) -> Weight:
    """These columns. They are dequantized if a block ends inside one of the kernels' groups."""
    scales = scales.float().reshape(len(scales) if scales.ndim else 1, -1)
    (outputs, inputs), stated = codes.shape, (quantization.block_outputs, quantization.group)
    sizes = zip(stated, codes.shape, scales.shape, strict=True)
    height, width = (sharing(*each, name) for each in sizes)
    scales = scales[torch.arange(outputs) // height]
    blocks = torch.arange(inputs)[columns] // width
    groups = blocks[::FP8_GROUP]
    if groups.repeat_interleave(FP8_GROUP)[: len(blocks)].equal(blocks):
        return Quantized.from_codes("fp8", codes[:, columns].view(torch.uint8), scales[:, groups])
    return codes[:, columns].float().mul_(scales[:, blocks])


def ignore_activation_scales(weights: Weights, module: str, separator: str = ".") -> None:
    for name in (module + separator + scale for scale in _ACTIVATION_SCALES):
        if name in weights:
            weights.get(name)
