"""Reads a config's `quantization_config`. The tensors themselves say how each module is stored."""

from collections.abc import Mapping
from itertools import product
from typing import Any, Literal, NamedTuple

from tercet_engine.types.errors import LoadError
from tercet_kernels.quantized import FP8_GROUP, GROUP
from tercet_kernels.quantizer import bits_per_weight

_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)
FP8_BITS, _FP4_BITS = 8 + 32 / FP8_GROUP, 4.625


class QuantizationConfig(NamedTuple):
    format: str
    """`awq`, `gptq`, `gptq_v2`, `compressed-tensors`, `fp8`, `modelopt`, `mxfp4` or `gguf`."""
    bits: float
    """For each quantized weight in memory, scales included. It serves as an estimate."""
    group: int = -1
    """How many inputs share a scale. -1 means all, or that the scales' shape says."""
    block_outputs: int = -1
    """How many outputs share one, likewise."""
    covers: Literal["experts", "layers", "all"] = "layers"


def read_quantization_config(settings: Mapping[str, Any] | None) -> QuantizationConfig | None:
    if not settings:
        return None
    method = str(settings.get("quant_method", "unknown")).lower()
    if method in ("awq", "gptq"):
        return _awq_or_gptq(method, settings)
    outputs, inputs = settings.get("weight_block_size") or (-1, -1)
    if method in ("fp8", "fbgemm_fp8"):
        return QuantizationConfig("fp8", FP8_BITS, inputs, outputs)
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    if method == "modelopt":  # NVFP4, perhaps beside FP8; `Checkpoint` has refused the rest
        return QuantizationConfig(method, _FP4_BITS, inputs, outputs)
    if method == "mxfp4":
        return QuantizationConfig(method, 4 + 8 / GROUP, covers="experts")
    if method == "gguf" and isinstance(settings.get("bits"), float):  # from `GgufCheckpoint`
        return QuantizationConfig(method, settings["bits"], covers="all")
    raise _unsupported(method)


def _awq_or_gptq(method: str, settings: Mapping[str, Any]) -> QuantizationConfig:
    variant = settings.get("checkpoint_format") or settings.get("format") or settings.get("version")
    variant = str(variant or {"awq": "gemm"}.get(method, method)).lower()
    if (method, variant) not in (("awq", "gemm"), ("gptq", "gptq"), ("gptq", "gptq_v2")):
        raise _unsupported(f"{method} in the {variant} layout")
    if settings.get("zero_point") is False:
        raise _unsupported(f"{method} without zeros")
    bits = settings.get("bits", settings.get("w_bit"))
    group = settings.get("group_size", settings.get("q_group_size", 128))
    # GPTQModel's `dynamic` gives some modules other settings.
    overrides: list[Any] = [*filter(None, (settings.get("dynamic") or {}).values())]
    for each in settings, *overrides:
        if (its := each.get("bits", bits)) not in ((4,) if method == "awq" else (4, 8)):
            raise _unsupported(f"{method} with {its} bits")
        _check_group(method, each.get("group_size", group))
    return QuantizationConfig("awq" if method == "awq" else variant, bits_per_weight(bits), group)


def _compressed_tensors(settings: Mapping[str, Any]) -> QuantizationConfig:
    if settings.get("transform_config"):
        raise _unsupported("compressed-tensors with transforms")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _unsupported(f"compressed-tensors in the {sparsity} layout")
    widths, blocks = [], set()
    for scheme in (settings.get("config_groups") or {}).values():
        if not (weights := scheme.get("weights")):
            continue
        layout, kind = scheme.get("format") or settings.get("format"), weights.get("type", "int")
        if layout not in _COMPRESSED_FORMATS:
            raise _unsupported(f"compressed-tensors in the {layout} layout")
        if (kind, bits := weights.get("num_bits")) not in product(("int", "float"), (4, 8)):
            raise _unsupported(f"compressed-tensors with {kind}{bits} weights")
        if kind == "int":
            _check_group("compressed-tensors", weights.get("group_size") or -1)
        widths.append(bits_per_weight(bits) if kind == "int" else {4: _FP4_BITS, 8: FP8_BITS}[bits])
        blocks |= {tuple(weights["block_structure"])} if weights.get("block_structure") else set()
    outputs, inputs = blocks.pop() if len(blocks) == 1 else (-1, -1)
    return QuantizationConfig("compressed-tensors", max(widths, default=16), inputs, outputs)


def sharing(stated: int, size: int, scales: int, name: str) -> int:
    """How many of `size` inputs or outputs share each of the `scales` in the tensor `name`."""
    if stated > 0 and -(-size // stated) == scales:
        return stated
    if not scales or size % scales:
        raise LoadError(f"the tensor {name} has {scales} scales for {size} rows or columns")
    return size // scales


def _check_group(method: str, group: object) -> None:
    if not isinstance(group, int) or not (group == -1 or (group > 0 and group % GROUP == 0)):
        raise _unsupported(f"{method} with groups of {group}")


def _unsupported(problem: str) -> LoadError:
    return LoadError(
        f"checkpoints that are quantized this way ({problem}) are not supported; FP8, MXFP4 and "
        "NVFP4 are, and so are "
        f"AWQ, GPTQ and compressed-tensors, in 4 or 8 bits and groups of a multiple of {GROUP}"
    )
