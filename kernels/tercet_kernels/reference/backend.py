"""The reference backend's weights and KV cache. Its steps run eagerly."""

from collections.abc import Iterable, Sequence

import torch

from tercet_kernels.caches import CacheLayout, CacheSpec, lay_out
from tercet_kernels.interface import (
    Backend,
    Batch,
    Caches,
    Capacity,
    Forward,
    Program,
    ReadySamples,
    Samples,
    SamplingRow,
    Weight,
)
from tercet_kernels.quantized import Quantized, joined
from tercet_kernels.reference.caches import block_shape, views
from tercet_kernels.reference.operations import EagerOperations, Linear, LinearStack
from tercet_kernels.reference.sampling import sample_row


class TorchTensors(Backend):
    """Stores weights as ordinary PyTorch tensors, for the reference and triton backends."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def copied(self, weight: Weight) -> Weight:
        if isinstance(weight, Quantized):
            return weight.to(self.device)
        return weight.to(self.device, self.dtype, copy=True)

    def copied_bias(self, bias: torch.Tensor | None) -> torch.Tensor | None:
        return None if bias is None else bias.to(self.device, self.dtype, copy=True)


class ReferenceBackend(TorchTensors):
    name = "reference"
    asynchronous = False

    def matrix(self, weight: Weight, bias: torch.Tensor | None = None) -> Linear:
        return Linear(self.copied(weight), self.copied_bias(bias), self.dtype)

    def matrix_from_chunks(self, chunks: Iterable[Weight], outputs: int) -> Linear:
        return self.matrix(joined([*chunks]))

    def stack(self, weights: Iterable[Weight], biases: torch.Tensor | None = None) -> LinearStack:
        copies = [*map(self.copied, weights)]
        return LinearStack(joined(copies), len(copies), self.dtype, self.copied_bias(biases))

    def cache_layout(self, specs: Sequence[CacheSpec]) -> CacheLayout:
        return lay_out(specs, lambda spec: block_shape(spec).numel() * self.dtype.itemsize)

    def caches(self, layout: CacheLayout, blocks: int) -> Caches:
        size = layout.pages, blocks, layout.page_bytes
        pool = torch.empty(size, device=self.device, dtype=torch.uint8)
        return Caches(views(pool, layout, self.dtype), pool)

    def record(self, forward: Forward, capacity: Capacity) -> Program:
        @torch.inference_mode()
        def run(batch: Batch) -> torch.Tensor:
            output: torch.Tensor = forward(EagerOperations(batch, self.device))
            return output

        return run

    @torch.inference_mode()
    def sample(self, logits: torch.Tensor, sampling_rows: Sequence[SamplingRow]) -> Samples:
        return ReadySamples([sample_row(logits[i], row) for i, row in enumerate(sampling_rows)])
