"""Computes a `Head`: pools each input's states, and passes the results through its layers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from tercet_engine.models.heads import Head
from tercet_engine.models.step import Rows
from tercet_kernels.interface import Backend, Batch, Capacity, EncoderOperations, Span

States: TypeAlias = Any
"""One input's `[tokens, hidden]`, in float32: an array from our kernels, or else a tensor."""

Vectors: TypeAlias = NDArray[np.float32]


def _weighted_mean(states: States, start: int) -> States:
    """A token's weight is its position in the whole input, counting from 1.

    Token `i` of these `n` has the weight `start + i`, and is in `n + 1 - i` running sums.
    """
    sums, count = states.cumsum(0), len(states)
    weighted = sums[-1] - sums.sum(0) / (start + count + 1)
    return weighted * (2 / count * (start + count + 1) / (2 * start + count + 1))


# Each takes the states from position `start` on. Legacy configs concatenate them in this order.
POOLINGS: Mapping[str, Callable[[States, int], States]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.amax(0) if torch.is_tensor(states) else states.max(0),
    "mean": lambda states, _: states.sum(0) / len(states),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, _: states[-1],
}


class Pooler:
    def __init__(self, head: Head, hidden: int, backend: Backend, max_inputs: int) -> None:
        self._poolings = [POOLINGS[mode] for mode in head.poolings]
        pooled = width = hidden * len(head.poolings)
        layers = []
        for layer in head.layers:
            compute, width = layer.load(backend, width)
            layers.append(compute)

        def forward(ops: EncoderOperations[Rows]) -> Rows:
            x = ops.input_features(0, pooled)
            for compute in layers:
                x = compute(ops, x)
            return x

        self._program = backend.record(forward, Capacity(max_inputs, 1, max_inputs))

    def __call__(self, inputs: Sequence[States], starts: Sequence[int]) -> Vectors:
        """Each input is pooled from its start on. The result is valid until the next call."""
        count = len(inputs)
        parts = [
            pool(states[start:], start)
            for states, start in zip(inputs, starts, strict=True)
            for pool in self._poolings
        ]
        pooled = (
            torch.stack(parts) if torch.is_tensor(parts[0]) else torch.from_numpy(np.array(parts))
        )
        batch = Batch([*range(-1, -1 - count, -1)], [Span(0, count, (), 0)], pooled.view(count, -1))
        return self._program(batch).cpu().numpy()
