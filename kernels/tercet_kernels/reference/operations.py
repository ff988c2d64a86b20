"""Each operation in plain PyTorch, written to be read."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tercet_kernels.interface import BLOCK_SIZE, Batch, TensorFunction, Weight
from tercet_kernels.quantized import Quantized


class Linear(NamedTuple):
    weight: Weight  # [outputs, inputs]
    bias: Tensor | None  # [outputs]
    dtype: torch.dtype

    def rows(self, outputs: Tensor | slice = slice(None)) -> Tensor:
        """These rows of the weight, dequantized if need be."""
        rows = self.weight[outputs]
        return rows.values(self.dtype) if isinstance(rows, Quantized) else rows


class LinearStack(NamedTuple):
    weight: Weight  # [matrices * outputs, inputs]
    matrices: int
    dtype: torch.dtype

    @property
    def outputs(self) -> int:
        return self.weight.shape[0] // self.matrices

    def linear(self, x: Tensor, matrix: int) -> Tensor:
        rows = slice(matrix * self.outputs, (matrix + 1) * self.outputs)
        return functional.linear(x, Linear(self.weight, None, self.dtype).rows(rows))


def choose_experts(scores: Tensor, top_k: int, normalize: bool) -> tuple[Tensor, Tensor]:
    """The top-k experts' routing weights and indexes, each `[rows, top_k]`."""
    weights, chosen = scores.float().softmax(-1).topk(top_k)
    return weights / weights.sum(-1, keepdim=True) if normalize else weights, chosen


class EagerOperations:
    """`Operations` over tensors. A cache is `[slots, 2, kv_heads, head_dim]`: keys, then values."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        self._batch = batch
        self._device = device
        self._positions = []  # for each span, the positions of its rows
        self._slots = []  # for each span, the cache slots of its whole sequence
        for span in batch.spans:
            positions = torch.arange(span.start + span.length, device=device)
            blocks = torch.tensor(span.blocks, device=device)
            self._positions.append(positions[span.start :])
            self._slots.append(
                blocks[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
            )
        self.row_positions = torch.cat(self._positions)
        self._row_slots = torch.cat(
            [slots[span.start :] for span, slots in zip(batch.spans, self._slots, strict=True)]
        )

    def token_ids(self) -> Tensor:
        return torch.tensor(self._batch.all_token_ids(), device=self._device)

    def embed(self, table: Linear) -> Tensor:
        ids = self.token_ids()
        x = table.rows(ids.clamp(min=0))  # [rows, hidden]
        if self._batch.embeddings is not None:
            x[ids < 0] = self._batch.embeddings.to(x)[-1 - ids[ids < 0]]
        return x

    def linear(self, x: Tensor, matrix: Linear) -> Tensor:
        return functional.linear(x, matrix.rows(), matrix.bias)

    def columns(self, x: Tensor, order: Tensor) -> Tensor:
        return x[:, order]

    def host_call(self, x: Tensor, function: TensorFunction, width: int) -> Tensor:
        return function(x)

    def experts(
        self,
        x: Tensor,
        scores: Tensor,
        gate_up: LinearStack,
        down: LinearStack,
        top_k: int,
        normalize: bool,
    ) -> Tensor:
        weights, chosen = choose_experts(scores, top_k, normalize)
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == expert)
            result = down.linear(self.gated_silu(gate_up.linear(x[rows], expert)), expert)
            total[rows] += weights[rows, ranks, None] * result
        return total.to(x.dtype)

    def adapters(self) -> Tensor:
        none = [-1] * len(self._batch.token_ids)
        return torch.tensor(self._batch.adapters or none, device=self._device)

    def add_adapted(
        self, y: Tensor, x: Tensor, adapters: Tensor, down: LinearStack, up: LinearStack
    ) -> Tensor:
        y = y.clone()
        for adapter in set(self._batch.adapters) - {-1}:
            rows = adapters == adapter
            y[rows] += up.linear(down.linear(x[rows], adapter), adapter)
        return y

    def head_norm(self, x: Tensor, weights: Tensor, eps: float) -> Tensor:
        heads = x[:, : weights.numel()].unflatten(-1, weights.shape).float()
        normed = functional.rms_norm(heads, weights.shape[1:], eps=eps) * weights
        return torch.cat([normed.flatten(1).to(x.dtype), x[:, weights.numel() :]], dim=-1)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = x + residual
        return self.rms_norm(total, weight, eps), total

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def rope_and_store(self, qkv: Tensor, rotations: Tensor, cache: Tensor) -> Tensor:
        _, _, kv_heads, head_dim = cache.shape
        heads = qkv.unflatten(-1, (-1, head_dim))  # [rows, heads + 2 * kv_heads, head_dim]
        cos, sin = rotations[self.row_positions, None].chunk(2, dim=-1)  # [rows, 1, head_dim / 2]
        low, high = heads[:, :-kv_heads].chunk(2, dim=-1)
        rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(qkv.dtype)
        self.store(rotated[:, -kv_heads:], heads[:, -kv_heads:], cache)
        return rotated[:, :-kv_heads].flatten(1)

    def store(self, keys: Tensor, values: Tensor, cache: Tensor) -> None:
        """Each is `[rows, kv_heads, head_dim]`."""
        cache[self._row_slots, 0] = keys
        cache[self._row_slots, 1] = values

    def attention(
        self,
        queries: Tensor,
        cache: Tensor,
        scale: float,
        window: int | None = None,
        attend: Callable[..., Tensor] = functional.scaled_dot_product_attention,
    ) -> Tensor:
        """Only this backend takes `attend`, a replacement for PyTorch's SDPA."""
        heads = queries.unflatten(-1, (-1, cache.shape[-1]))  # [rows, heads, head_dim]
        by_span = heads.split([span.length for span in self._batch.spans])
        outputs = []
        for rows, positions, slots in zip(by_span, self._positions, self._slots, strict=True):
            keys, values = cache[slots].permute(1, 2, 0, 3)  # [kv_heads, tokens, head_dim]
            key_positions = torch.arange(len(slots), device=self._device)
            visible = key_positions <= positions[:, None]  # [rows, tokens]
            if window is not None:
                visible &= key_positions > positions[:, None] - window
            output = attend(
                rows.transpose(0, 1)[None],
                keys[None],
                values[None],
                attn_mask=visible,
                scale=scale,
                enable_gqa=True,
            )  # [1, heads, rows, head_dim]
            outputs.append(output[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def sampled_rows(self, x: Tensor) -> Tensor:
        return x[self._batch.sampled_rows()]
