"""Reads the tensors of AWQ and GPTQ checkpoints, without dequantizing them.

Both store a weight as `(code - zero) * scale`, with eight codes in an int32, lowest bits first.
Scales are `[groups, outputs]`, and zeros are packed along the outputs.

- AWQ's `qweight` is `[inputs, outputs / 8]`, with an int32's outputs in the order 0 2 4 6 1 3 5 7.
- GPTQ's is `[inputs / 8, outputs]`, in order. It stores `zero - 1`, except in `gptq_v2`.
  It may have 8 bits, and so four codes in an int32.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tercet_engine.checkpoints.weights.quantization import QuantizationConfig, sharing
from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.types.errors import LoadError
from tercet_kernels.quantized import GROUP, Quantized, integer_format

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble that holds each of an int32's eight outputs


def read_awq_gptq(
    weights: Weights,
    quantization: QuantizationConfig,
    module: str,
    shape: tuple[int, int],
    rows: Tensor,
    columns: slice,
) -> tuple[Quantized, Tensor | None]:
    """These rows and columns of a weight and, with GPTQ's `desc_act`, each column's input index."""
    outputs, inputs = shape
    scales = weights.read(f"{module}.scales", -1, outputs).T.half()
    # With GPTQ's `dynamic`, a module may have other settings than the config's.
    group = sharing(quantization.group, inputs, groups := scales.shape[1], f"{module}.scales")
    if groups > 1 and group % GROUP:
        raise LoadError(f"{module} has groups of {group} inputs, which is no multiple of {GROUP}")
    is_awq, name = quantization.format == "awq", f"{module}.qweight"
    bits = 8 if not is_awq and weights.shape(name) == (inputs // 4, outputs) else 4
    per_word, order = 32 // bits, None
    zeros = weights.read(f"{module}.qzeros", groups, outputs // per_word, dtype=torch.int32)
    if is_awq:
        words = weights.read(name, inputs, outputs // 8, dtype=torch.int32)
        needed, index = (rows // 8).unique(return_inverse=True)
        codes = unpack(words[columns, needed], 4, _AWQ_NIBBLES).T[index * 8 + rows % 8]
        zeros = unpack(zeros, 4, _AWQ_NIBBLES).T
    else:
        words = weights.read(name, inputs // per_word, outputs, dtype=torch.int32)
        if (order := act_order(weights, f"{module}.g_idx", inputs, group)) is None:
            own = slice(columns.start // per_word, columns.stop // per_word)
            codes = unpack(words[own, rows].T, bits)
        else:
            codes = unpack(words[:, rows].T, bits)[:, order := order[columns]]
        zeros = (unpack(zeros, bits).T + (quantization.format == "gptq")) & 2**bits - 1
    # The checkpoint's groups may be larger than GROUP, so their scales and zeros are repeated.
    stored_groups = torch.arange(columns.start, columns.stop, GROUP) // group
    scales, zeros = scales[rows][:, stored_groups], zeros[rows][:, stored_groups]
    return Quantized.from_codes(integer_format(bits), codes, scales, zeros), order


def unpack(words: Tensor, bits: int, places: Sequence[int] = ()) -> Tensor:
    """From `[rows, words]` to `[rows, codes]`, one uint8 for each code."""
    shifts = (bits * place for place in places or range(32 // bits))
    codes = [(words >> shift & 2**bits - 1).to(torch.uint8) for shift in shifts]
    return torch.stack(codes, dim=-1).flatten(1)


def act_order(weights: Weights, name: str, inputs: int, group: int) -> Tensor | None:
    if name not in weights:
        return None
    group_of = weights.read(name, inputs, dtype=torch.int32)
    in_order = torch.arange(inputs) // group
    if (group_of == in_order).all() or (group_of == -1).all():  # the second means "not set"
        return None
    order = group_of.argsort(stable=True)
    if (group_of[order] != in_order).any():
        raise LoadError(f"the tensor {name} does not put {group} inputs in each group")
    return order
