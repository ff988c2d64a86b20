"""Loads a checkpoint's matrices into a backend: fused, sharded, quantized, and with their LoRA."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tercet_engine.models.adapters import Adapter
from tercet_engine.models.decoder import Projection
from tercet_engine.models.shard import Shard
from tercet_engine.models.weights.awq_gptq import QuantizationConfig, read_quantized
from tercet_engine.models.weights.safetensors import Weights
from tercet_engine.types.errors import LoadError
from tercet_kernels.interface import Backend, Stack, Weight
from tercet_kernels.quantized import Quantized, joined, quantize


class WeightSource(NamedTuple):
    """Where in a checkpoint one of our matrices comes from."""

    modules: Mapping[str, int]
    """The modules that are fused into one matmul, each with its number of outputs."""
    inputs: int
    rows: Tensor | None = None
    """Which fused outputs to take, or None for all. They are reordered only within a module."""
    split: Sequence[int] | None = None
    """Each rank's number of inputs, if the matrix is row-parallel."""
    biased: bool = False
    zero_row: bool = False
    """Whether to append a row of zeros, which the tokens of other ranks look up."""


class Projections:
    def __init__(
        self,
        weights: Weights,
        quantization: QuantizationConfig | None,
        adapters: Sequence[Adapter],
        backend: Backend,
        shard: Shard,
    ) -> None:
        self._weights = weights
        self._quantization = quantization
        self._adapters = adapters
        self._backend = backend
        self._shard = shard

    def projection(self, source: WeightSource, bits: int | None) -> Projection:
        """If `bits` is given, floating-point weights are quantized."""
        weight, order = self._read(source, bits)
        bias = None
        # Row-parallel outputs are summed over the ranks, so only rank 0 adds their bias.
        if source.biased and not (source.split and self._shard.rank):
            parts = [self._weights.read(f"{m}.bias", size) for m, size in source.modules.items()]
            bias = _select_rows(torch.cat(parts), source.rows)
        return Projection(
            self._backend.matrix(weight, bias),
            None if order is None else self._backend.constant(order),
            self._lora(source),
            (self._shard, source.split) if source.split and order is not None else None,
        )

    def stack(self, sources: Sequence[WeightSource], bits: int | None) -> Stack:
        def read(source: WeightSource) -> Weight:
            weight, order = self._read(source, bits)
            if order is not None:
                raise LoadError("GPTQ's desc_act is not supported for a mixture of experts")
            return weight

        return self._backend.stack(map(read, sources))

    def _read(self, source: WeightSource, bits: int | None) -> tuple[Weight, Tensor | None]:
        parts, rows = [], source.rows
        for module, outputs in source.modules.items():
            module_rows = None if rows is None else rows[rows < outputs]
            parts.append(self._read_one(source, module, module_rows))
            rows = None if rows is None else rows[rows >= outputs] - outputs
        kinds = {(type(w), None if order is None else tuple(order.tolist())) for w, order in parts}
        if len(kinds) > 1:
            names = ", ".join(source.modules)
            raise LoadError(f"{names} are not quantized alike, which is not supported")
        weight = joined([weight for weight, _ in parts])
        if bits and not isinstance(weight, Quantized):
            weight = quantize(weight, bits, self._backend.device)
        return weight, parts[0][1]

    def _read_one(
        self, source: WeightSource, module: str, rows: Tensor | None
    ) -> tuple[Weight, Tensor | None]:
        """The file is memory-mapped, so slicing first avoids reading other ranks' shards."""
        shape, columns = (source.modules[module], source.inputs), self._columns(source)
        # A quantized checkpoint keeps some modules as floats.
        if self._quantization and f"{module}.weight" not in self._weights:
            rows = torch.arange(shape[0]) if rows is None else rows
            return read_quantized(self._weights, self._quantization, module, shape, rows, columns)
        weight = _select_rows(self._weights.read(f"{module}.weight", *shape)[:, columns], rows)
        return functional.pad(weight, (0, 0, 0, 1)) if source.zero_row else weight, None

    def _columns(self, source: WeightSource) -> slice:
        return self._shard.own_slice(source.split) if source.split else slice(0, source.inputs)

    def _lora(self, source: WeightSource) -> tuple[Stack, Stack] | None:
        """Fuse each adapter's modules into one A and one B, zero-padded to the top LoRA rank."""
        downs, ups, inputs = [], [], source.inputs
        for adapter in self._adapters:
            pairs = [
                adapter.take(module, size, inputs) or (torch.empty(0, inputs), torch.empty(size, 0))
                for module, size in source.modules.items()
            ]
            downs.append(torch.cat([down for down, _ in pairs])[:, self._columns(source)])
            up = _select_rows(torch.block_diag(*(up for _, up in pairs)), source.rows)
            ups.append(functional.pad(up, (0, 0, 0, int(source.zero_row))))
        if not (rank := max(map(len, downs), default=0)):
            return None
        return (
            self._backend.stack(functional.pad(d, (0, 0, 0, rank - len(d))) for d in downs),
            self._backend.stack(functional.pad(up, (0, rank - up.shape[1])) for up in ups),
        )


def _select_rows(tensor: Tensor, rows: Tensor | None) -> Tensor:
    """`tensor[rows]`, without a copy if that is the whole tensor in order."""
    return tensor if rows is None or rows.equal(torch.arange(len(tensor))) else tensor[rows]
