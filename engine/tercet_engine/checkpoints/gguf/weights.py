"""Reads a GGUF file's tensors by transformers' names."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor

from tercet_engine.checkpoints.gguf import blocks
from tercet_engine.checkpoints.gguf.views import View
from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.types.errors import CancelCheck, LoadError
from tercet_kernels.interface import Weight
from tercet_kernels.quantized import Quantized, in_chunks, rows_of

logger = logging.getLogger(__name__)

_CHUNK_VALUES = 2**21  # so that the temporaries stay small


class GgufWeights(Weights):
    config_name = "the GGUF metadata"
    reads_by_row = True

    def __init__(self, views: Mapping[str, View], check_cancelled: CancelCheck) -> None:
        super().__init__([], check_cancelled)
        self._views, self._stored_names = views, {name: name for name in views}
        kinds = {view.stored.type: view.stored.name for view in views.values()}
        inexact = sorted(kinds.keys() - blocks.EXACT - blocks.FLOATS.keys())
        if kind := next((kind for kind in inexact if not blocks.can_read(kind)), None):
            raise LoadError(f"the tensor {kinds[kind]} is {kind.name}, which is not supported")
        if inexact:
            names = ", ".join(kind.name for kind in inexact)
            logger.warning("the weights in %s are widened to 8 bits, and take more memory", names)

    def label(self, name: str) -> str:
        return self._view(name).stored.name

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._view(name).shape if name in self else None

    def dtype(self, name: str) -> torch.dtype | None:
        return torch.float32 if name in self else None

    def quantized_bits(self, name: str) -> float | None:
        kind = self._view(name).stored.type
        return None if kind in blocks.FLOATS else blocks.bits_in_memory(kind)

    def get(self, name: str) -> Tensor:
        """The whole tensor, dequantized."""
        self._use(name)
        return self._view(name).values()

    def matrix(
        self, name: str, shape: tuple[int, int], rows: Tensor | None
    ) -> tuple[Weight, Tensor | None]:
        self._use(name)
        self._check_shape(name, (view := self._view(name)).shape, shape)
        if len(view.stored.shape) == 1:
            return rows_of(view.values(), rows), None
        view = view if rows is None else view.select(rows)
        stored, indexes = view.stored, view.indexes().numpy()
        if stored.type in blocks.FLOATS:
            return blocks.to_floats(stored.type, stored.read(indexes)), view.order

        def read(rows: slice) -> Quantized:
            return blocks.to_quantized(stored.type, stored.read(indexes[rows]))

        return in_chunks(read, view.shape, _CHUNK_VALUES), view.order

    def _view(self, name: str) -> View:
        return self._views[self.stored_name(name)]
