"""What the layers share during one forward pass."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, cast

from tercet_engine.models.shard import Shard
from tercet_kernels.interface import Cache, EncoderOperations, Operations

Rows: TypeAlias = Any
"""Activations, `[rows, width]`, of whatever type the backend has."""

Forward: TypeAlias = Callable[["Step", Rows], Rows]


class Step:
    def __init__(
        self, ops: Operations[Rows], caches: Sequence[Cache], shard: Shard, *, has_adapters: bool
    ) -> None:
        self.ops = ops
        self.caches = caches
        self.adapters = ops.adapters() if has_adapters else None
        self.inputs: dict[Hashable, Rows] = {}
        """What is computed once for several layers, such as RoPE's rotations."""
        self.writes_last_cache = False
        """Whether the running layer is the last one that writes to a cache."""
        self.only_writes_caches = False
        """Whether a layer's result is not needed, so that it may stop once its cache is written."""
        self._shard = shard

    @property
    def encoder_ops(self) -> EncoderOperations[Rows]:
        """An encoder is loaded only on a backend that has them."""
        return cast(EncoderOperations[Rows], self.ops)

    def all_reduce(self, x: Rows, width: int) -> Rows:
        return self._shard.all_reduce(self.ops, x, width)

    def after_mixing(self, *activations: Rows) -> Sequence[Rows]:
        """Once the last cache is written, only the rows that sample need the rest of the model."""
        if not self.writes_last_cache:
            return activations
        sampled = self.ops.sampled_rows
        self.adapters = None if self.adapters is None else sampled(self.adapters)
        self.inputs = {key: sampled(value) for key, value in self.inputs.items()}
        return [sampled(x) for x in activations]
