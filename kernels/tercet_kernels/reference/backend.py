"""Tensors of the reference back end. A step runs eagerly."""

from collections.abc import Sequence

import torch

from tercet_kernels.interface import (
    BLOCK_SIZE,
    Batch,
    CacheShape,
    Draw,
    Forward,
    Program,
    Sample,
)
from tercet_kernels.reference.operations import EagerOperations, Linear
from tercet_kernels.reference.sampling import sample_row


class ReferenceBackend:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.name = "reference"
        self.device = device
        self.dtype = dtype

    def matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Linear:
        return Linear(
            weight.to(self.device, self.dtype, copy=True),
            None if bias is None else bias.to(self.device, self.dtype, copy=True),
        )

    def constant(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self.device, torch.float32, copy=True)

    def cache(self, shape: CacheShape, blocks: int) -> torch.Tensor:
        size = (blocks * BLOCK_SIZE, 2, shape.kv_heads, shape.head_dim)
        return torch.empty(size, device=self.device, dtype=self.dtype)

    def block_bytes(self, shape: CacheShape) -> int:
        return BLOCK_SIZE * 2 * shape.kv_heads * shape.head_dim * self.dtype.itemsize

    def record(self, forward: Forward, max_rows: int, max_spans: int) -> Program:
        @torch.inference_mode()
        def run(batch: Batch) -> torch.Tensor:
            output: torch.Tensor = forward(EagerOperations(batch, self.device))
            return output

        return run

    @torch.inference_mode()
    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> list[Sample | None]:
        return [sample_row(row, draw) for row, draw in zip(logits, draws, strict=True)]
