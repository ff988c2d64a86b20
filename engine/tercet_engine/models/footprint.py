"""What a decoder would hold, found by a dry run of its load, before any weight is downloaded."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from tercet_engine.models.architecture import Architecture
from tercet_engine.models.builder import Builder
from tercet_engine.models.decoder import Decoder
from tercet_engine.models.projections import Projection, WeightSource
from tercet_engine.models.shard import UNSHARDED, IndivisibleError, Shard
from tercet_engine.types.errors import LoadError
from tercet_kernels.quantized import GROUP
from tercet_kernels.quantizer import bits_per_weight

_MAX_SUGGESTED_RANKS = 128


class Footprint:
    """One rank's matrices and caches. It is the `WeightLoader` of the dry run."""

    def __init__(self, arch: Architecture, shard: Shard = UNSHARDED) -> None:
        self._quantization = arch.quantization
        self._shard = shard
        self._stored_bits = 0.0  # of the matrices that the checkpoint has quantized
        self._floats = Counter[int]()  # the others' parameters, by their `min_bits`
        self.parameters = 0
        self.cache_specs = Decoder(Builder(arch, self, shard, context=1)).cache_specs

    def weight_bytes(self, dtype: torch.dtype, bits: int | None) -> int:
        def size(min_bits: int) -> float:
            width = max(bits or 16, min_bits)
            return bits_per_weight(width) if width < 16 else 8 * dtype.itemsize

        floats = sum(count * size(min_bits) for min_bits, count in self._floats.items())
        return int(self._stored_bits + floats) // 8

    def has(self, name: str) -> bool:
        return True

    def ignore(self, module: str) -> None:
        pass

    def tensor(self, name: str, shape: Sequence[int], *, integers: bool) -> Tensor:
        return torch.zeros([abs(size) for size in shape], dtype=torch.int64 if integers else None)

    def constant(self, values: Tensor) -> Tensor:
        return values

    activations = constant

    def projection(self, source: WeightSource) -> Projection:
        stated, count = self._quantization, math.prod(source.own_shape(self._shard))
        covered = {"all": True, "layers": source.min_bits == 4, "experts": bool(source.expert)}
        if stated and covered[stated.covers]:
            if any(width % GROUP for width in (source.split or ())[:-1]):
                raise IndivisibleError(f"{source.inputs} columns quantized in groups of {GROUP}")
            self._stored_bits += count * stated.bits
        else:
            self._floats[source.min_bits] += count
        self.parameters += count
        return Projection([])

    def stack(self, sources: Sequence[WeightSource]) -> list[Projection]:
        return [self.projection(source) for source in sources]

    def by_head(self, sources: Sequence[WeightSource], *, transposed: bool) -> Projection:
        return self.stack(sources)[0]


def check_tp_size(arch: Architecture, size: int) -> None:
    try:
        Footprint(arch, Shard(0, size))
    except IndivisibleError as error:
        sizes = []
        for other in range(1, _MAX_SUGGESTED_RANKS + 1):
            with suppress(IndivisibleError):
                Footprint(arch, Shard(0, other))
                sizes.append(str(other))
        raise LoadError(
            f"--tp {size} does not divide this model, which has {error}; "
            f"the sizes that do are {', '.join(sizes)}"
        ) from None
