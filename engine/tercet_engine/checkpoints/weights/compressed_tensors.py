"""Reads the integer weights of compressed-tensors checkpoints, without dequantizing them.

A weight is `(code - zero) * scale`, with signed codes, and scales of `[outputs, groups]`.

- `weight` holds one int8 for each code.
- `weight_packed` adds half the range to each, and packs them along the inputs into int32s, lowest
  bits first. Its zero points are packed likewise, but along the outputs.
"""

import torch
from torch import Tensor

from tercet_engine.checkpoints.weights.awq_gptq import act_order, unpack
from tercet_engine.checkpoints.weights.fp8 import ignore_activation_scales
from tercet_engine.checkpoints.weights.quantization import sharing
from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.types.errors import LoadError
from tercet_kernels.quantized import GROUP, Quantized, integer_format


def read_compressed(
    weights: Weights, module: str, shape: tuple[int, int], rows: Tensor, columns: slice
) -> tuple[Quantized, Tensor | None]:
    """These rows and columns and, if its groups are in the order of activation, that order."""
    (outputs, inputs), name = shape, f"{module}.weight_scale"
    stored = weights.get(name)
    stored = stored.reshape(len(stored) if stored.ndim else 1, -1)
    group = sharing(-1, inputs, stored.shape[1], name)
    if len(stored) not in (1, outputs) or (group != inputs and group % GROUP):
        raise LoadError(f"the tensor {name} is {list(stored.shape)}, which is not supported")
    if f"{module}.weight_packed" in weights:
        bits, codes, zeros = _packed(weights, module, shape, rows)
    else:
        bits, codes = 8, _unsigned(weights.read(f"{module}.weight", *shape, dtype=torch.int8)[rows])
        zeros = None
    if zeros is None and (has_zeros := f"{module}.weight_zero_point") in weights:
        zeros = _unsigned(weights.get(has_zeros).reshape(stored.shape), bits)
    ignore_activation_scales(weights, module)
    order = act_order(weights, f"{module}.weight_g_idx", inputs, group)
    order = None if order is None else order[columns]
    groups = torch.arange(columns.start, columns.stop, GROUP) // group
    # A float32 scale for each of our groups would add much to 4-bit codes.
    stored = stored.half() if stored.itemsize > 2 and bits == 4 else stored
    scales = stored.expand(outputs, -1)[rows][:, groups]
    zeros = None if zeros is None else zeros.expand(outputs, -1)[rows][:, groups]
    codes = codes[:, columns if order is None else order]
    return Quantized.from_codes(integer_format(bits), codes, scales, zeros), order


def _packed(
    weights: Weights, module: str, shape: tuple[int, int], rows: Tensor
) -> tuple[int, Tensor, Tensor | None]:
    """Its bits, the codes of these rows, and all the zero points if they are packed too."""
    (outputs, inputs), name = shape, f"{module}.weight_packed"
    bits = 4 if weights.shape(name) == (outputs, -(-inputs // 8)) else 8
    words = weights.read(name, outputs, -(-inputs * bits // 32), dtype=torch.int32)
    if (stated := f"{module}.weight_shape") in weights:
        weights.get(stated)  # the config gives it, and the packed shape has been checked
    zeros, name = None, f"{module}.weight_zero_point"
    if name in weights and weights.get(name).dtype == torch.int32:
        packed = weights.read(name, -(-outputs * bits // 32), -1, dtype=torch.int32)
        zeros = unpack(packed.T, bits).T[:outputs]
    return bits, unpack(words[rows], bits)[:, :inputs], zeros


def _unsigned(codes: Tensor, bits: int = 8) -> Tensor:
    return codes.short().add(1 << bits - 1).to(torch.uint8)
