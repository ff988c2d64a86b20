"""Copies a checkpoint's matrices into a back end: stacked, reordered, rounded and adapted."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tercet_engine.errors import LoadError
from tercet_engine.models.adapters import Adapter
from tercet_engine.models.decoder import Projection
from tercet_engine.models.packed import Packing, read_packed
from tercet_engine.models.weights import Weights
from tercet_kernels.interface import Backend, Stack, Weight
from tercet_kernels.quantized import Quantized, joined, quantize

Modules = Mapping[str, int]
"""Those that share an input, and so are computed in one product: each one's number of outputs."""


class Projections:
    def __init__(
        self,
        weights: Weights,
        packing: Packing | None,
        adapters: Sequence[Adapter],
        backend: Backend,
    ) -> None:
        self._weights = weights
        self._packing = packing
        self._adapters = adapters
        self._backend = backend

    def projection(
        self,
        modules: Modules,
        inputs: int,
        bits: int | None,
        *,
        biased: bool = False,
        rows: Tensor | None = None,
    ) -> Projection:
        """`rows` is the order to put the outputs in. Floats are rounded to `bits`, if given."""
        weight, order = self._read(modules, inputs, bits)
        bias = None
        if biased:
            bias = torch.cat([self._weights.read(f"{m}.bias", size) for m, size in modules.items()])
        if rows is not None:
            weight, bias = weight[rows], None if bias is None else bias[rows]
        return Projection(
            self._backend.matrix(weight, bias),
            None if order is None else self._backend.constant(order),
            self._adapted(modules, inputs, rows),
        )

    def stack(self, each: Sequence[Modules], inputs: int, bits: int | None) -> Stack:
        def read(modules: Modules) -> Weight:
            weight, order = self._read(modules, inputs, bits)
            if order is not None:
                raise LoadError("GPTQ's desc_act is not supported for a mixture of experts")
            return weight

        return self._backend.stack(map(read, each))

    def _read(
        self, modules: Modules, inputs: int, bits: int | None
    ) -> tuple[Weight, Tensor | None]:
        parts = [self._read_one(module, outputs, inputs) for module, outputs in modules.items()]
        kinds = {(type(w), None if order is None else tuple(order.tolist())) for w, order in parts}
        if len(kinds) > 1:
            raise LoadError(f"{', '.join(modules)} are not quantized alike, which is not supported")
        weight = joined([weight for weight, _ in parts])
        if bits and not isinstance(weight, Quantized):
            weight = quantize(weight, bits, self._backend.device)
        return weight, parts[0][1]

    def _read_one(self, module: str, outputs: int, inputs: int) -> tuple[Weight, Tensor | None]:
        # A quantized checkpoint keeps some modules as floats.
        if self._packing and f"{module}.weight" not in self._weights:
            return read_packed(self._weights, self._packing, module, outputs, inputs)
        return self._weights.read(f"{module}.weight", outputs, inputs), None

    def _adapted(
        self, modules: Modules, inputs: int, rows: Tensor | None
    ) -> tuple[Stack, Stack] | None:
        """Each adapter's modules become one of a larger rank, padded to the largest with zeros."""
        downs, ups = [], []
        for adapter in self._adapters:
            pairs = [
                adapter.take(module, size, inputs) or (torch.empty(0, inputs), torch.empty(size, 0))
                for module, size in modules.items()
            ]
            downs.append(torch.cat([down for down, _ in pairs]))
            up = torch.block_diag(*(up for _, up in pairs))
            ups.append(up if rows is None else up[rows])
        if not (rank := max(map(len, downs), default=0)):
            return None
        return (
            self._backend.stack(functional.pad(d, (0, 0, 0, rank - len(d))) for d in downs),
            self._backend.stack(functional.pad(up, (0, rank - up.shape[1])) for up in ups),
        )
