"""Reads part of a module's matrix, with the reader for the format that it is stored in."""

import torch
from torch import Tensor

from tercet_engine.checkpoints.weights import fp8
from tercet_engine.checkpoints.weights.awq_gptq import read_awq_gptq
from tercet_engine.checkpoints.weights.compressed_tensors import read_compressed
from tercet_engine.checkpoints.weights.fp4 import read_fp4
from tercet_engine.checkpoints.weights.quantization import QuantizationConfig
from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_kernels.interface import Weight
from tercet_kernels.quantized import columns_of, rows_of

_INTEGER_METHODS = ("awq", "gptq", "gptq_v2", "compressed-tensors")


def read_matrix(
    weights: Weights,
    quantization: QuantizationConfig | None,
    module: str,
    shape: tuple[int, int],
    rows: Tensor | None,
    columns: slice,
) -> tuple[Weight, Tensor | None]:
    """These rows and columns and, if the inputs are stored in another order, each column's input.

    The tensors say how the module is stored, as a quantized checkpoint keeps some as floats.
    """
    name, packed = f"{module}.weight", f"{module}.weight_packed"
    method = quantization.format if quantization else None
    if quantization and weights.dtype(name) == fp8.FP8:
        fp8.ignore_activation_scales(weights, module)
        stored = weights.read(name, *shape, dtype=fp8.FP8), *fp8.read_scales(weights, name)
        return rows_of(fp8.with_scales(*stored, quantization, columns), rows), None
    if method in ("modelopt", "compressed-tensors"):
        codes = packed if packed in weights else name
        if weights.dtype(codes) == torch.uint8:
            return rows_of(read_fp4(weights, module, codes, shape).columns(columns), rows), None
    if quantization and method in _INTEGER_METHODS and weights.dtype(name) in (None, torch.int8):
        rows = torch.arange(shape[0]) if rows is None else rows
        if method == "compressed-tensors":
            return read_compressed(weights, module, shape, rows, columns)
        return read_awq_gptq(weights, quantization, module, shape, rows, columns)
    weight, order = weights.matrix(name, shape, rows)
    return columns_of(weight, columns), None if order is None else order[columns]
