"""Reads the 4-bit tensors of AWQ and GPTQ checkpoints, without dequantizing them.

Both store a weight as `(code - zero) * scale`, with eight codes in an int32, lowest bits first.
Scales are `[groups, outputs]`, and zeros are packed along the outputs.

- AWQ's `qweight` is `[inputs, outputs / 8]`, with an int32's outputs in the order 0 2 4 6 1 3 5 7.
- GPTQ's is `[inputs / 8, outputs]`, in order. It stores `zero - 1`, except in `gptq_v2`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tercet_engine.models.weights.safetensors import Weights
from tercet_engine.types.errors import LoadError
from tercet_kernels.quantized import GROUP, Quantized

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble that holds each of an int32's eight outputs


class QuantizationConfig(NamedTuple):
    format: str
    """`awq`, `gptq` or `gptq_v2`."""
    group: int
    """The group size. -1 means one group of all the inputs."""


def read_quantization_config(settings: Mapping[str, Any] | None) -> QuantizationConfig | None:
    """From a config's `quantization_config`."""
    if not settings:
        return None
    method = str(settings.get("quant_method", "unknown")).lower()
    bits = settings.get("bits", settings.get("w_bit"))
    group = settings.get("group_size", settings.get("q_group_size", 128))
    variant = settings.get("checkpoint_format") or settings.get("format") or settings.get("version")
    variant = str(variant or {"awq": "gemm"}.get(method, method)).lower()
    if method not in ("awq", "gptq"):
        problem = method
    elif bits != 4:
        problem = f"{method} with {bits} bits"
    elif (method, variant) not in (("awq", "gemm"), ("gptq", "gptq"), ("gptq", "gptq_v2")):
        problem = f"{method} in the {variant} layout"
    elif not isinstance(group, int) or not (group == -1 or (group > 0 and group % GROUP == 0)):
        problem = f"{method} with groups of {group}"
    elif settings.get("zero_point") is False or settings.get("dynamic"):
        problem = f"{method} without zeros, or with settings for each layer"
    else:
        return QuantizationConfig("awq" if method == "awq" else variant, group)
    raise LoadError(
        f"checkpoints that are quantized this way ({problem}) are not supported; "
        f"4-bit AWQ and GPTQ are, with groups of a multiple of {GROUP}"
    )


def read_quantized(
    weights: Weights,
    quantization: QuantizationConfig,
    module: str,
    shape: tuple[int, int],
    rows: Tensor,
    columns: slice,
) -> tuple[Quantized, Tensor | None]:
    """These rows and columns of a weight and, with GPTQ's `desc_act`, each column's input index."""
    outputs, inputs = shape
    group = inputs if quantization.group == -1 else quantization.group
    groups = -(-inputs // group)
    scales = weights.read(f"{module}.scales", groups, outputs).T.half()
    zeros = weights.read(f"{module}.qzeros", groups, outputs // 8, dtype=torch.int32)
    order = None
    if quantization.format == "awq":
        words = weights.read(f"{module}.qweight", inputs, outputs // 8, dtype=torch.int32)
        needed, index = (rows // 8).unique(return_inverse=True)
        codes = _unpack(words[columns, needed], _AWQ_NIBBLES).T[index * 8 + rows % 8]
        zeros = _unpack(zeros, _AWQ_NIBBLES).T
    else:
        words = weights.read(f"{module}.qweight", inputs // 8, outputs, dtype=torch.int32)
        if (order := _act_order(weights, f"{module}.g_idx", inputs, group)) is None:
            codes = _unpack(words[columns.start // 8 : columns.stop // 8, rows].T)
        else:
            codes = _unpack(words[:, rows].T)[:, order := order[columns]]
        zeros = (_unpack(zeros).T + (quantization.format == "gptq")) & 15
    # The checkpoint's groups may be larger than GROUP, so their scales and zeros are repeated.
    stored_groups = torch.arange(columns.start, columns.stop, GROUP) // group
    scales, zeros = scales[rows][:, stored_groups], zeros[rows][:, stored_groups]
    return Quantized.from_codes(4, codes.contiguous(), scales, zeros), order


def _unpack(words: Tensor, nibbles: tuple[int, ...] = tuple(range(8))) -> Tensor:
    """From `[rows, words]` to `[rows, 8 * words]`, one uint8 for each code."""
    codes = [(words >> 4 * nibble & 15).to(torch.uint8) for nibble in nibbles]
    return torch.stack(codes, dim=-1).flatten(1)


def _act_order(weights: Weights, name: str, inputs: int, group: int) -> Tensor | None:
    if name not in weights:
        return None
    group_of = weights.read(name, inputs, dtype=torch.int32)
    in_order = torch.arange(inputs) // group
    if (group_of == in_order).all():
        return None
    order = group_of.argsort(stable=True)
    if (group_of[order] != in_order).any():
        raise LoadError(f"the tensor {name} does not put {group} inputs in each group")
    return order
