"""What a decoder would hold, found by a dry run of its load, before any weight is downloaded."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.loading.memory.stored_bits import StoredBits, bits_in_config, bits_in_headers
from tercet_engine.models.architecture import Architecture
from tercet_engine.models.builder import Builder
from tercet_engine.models.decoder import Decoder
from tercet_engine.models.projections import Projection, WeightSource
from tercet_engine.models.shard import UNSHARDED, IndivisibleError, Shard
from tercet_engine.types.errors import LoadError
from tercet_kernels.quantized import FP8_GROUP, GROUP
from tercet_kernels.quantizer import bits_per_weight

_MAX_SUGGESTED_RANKS = 128
_FP8_BITS = 8 + 32 / FP8_GROUP


class Footprint:
    """One rank's matrices and caches. It is the `WeightLoader` of the dry run."""

    def __init__(
        self, arch: Architecture, shard: Shard = UNSHARDED, bits_of: StoredBits = lambda *_: None
    ) -> None:
        self._quantization = arch.quantization
        self._shard, self._bits_of = shard, bits_of
        self._stored_bits = 0.0  # of the matrices that stay as the checkpoint has quantized them
        # The others' parameters, which `--quantize` rounds, by `min_bits` and their FP8 bits if any
        self._floats = Counter[tuple[int, float | None]]()
        self.parameters = 0
        self.cache_specs = Decoder(Builder(arch, self, shard, context=1)).cache_specs

    def weight_bytes(self, dtype: torch.dtype, bits: int | None) -> int:
        def size(min_bits: int, fp8_bits: float | None) -> float:
            width = max(bits or 16, min_bits)
            return bits_per_weight(width) if width < 16 else fp8_bits or 8 * dtype.itemsize

        floats = sum(count * size(*kind) for kind, count in self._floats.items())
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
        count, outputs = math.prod(source.own_shape(self._shard)), sum(source.modules.values())
        for module, its_outputs in source.modules.items():
            part = count * its_outputs // outputs
            bits = self._quantized_bits(source, module)
            if bits and any(width % GROUP for width in (source.split or ())[:-1]):
                raise IndivisibleError(f"{source.inputs} columns quantized in groups of {GROUP}")
            if bits and bits != _FP8_BITS:
                self._stored_bits += part * bits
            else:
                self._floats[source.min_bits, bits] += part
        self.parameters += count
        return Projection([])

    def _quantized_bits(self, source: WeightSource, module: str) -> float | None:
        """For each of its weights in memory, with the scales. None if it is stored as floats."""
        if not (stated := self._quantization):
            return None
        experts = source.expert.total if source.expert else 1
        bits = self._bits_of(module, experts * source.modules[module] * source.inputs)
        if bits is None:
            usual = {"all": True, "layers": source.min_bits == 4, "experts": bool(source.expert)}
            return stated.bits if usual[stated.covers] else None
        if bits >= 16:
            return None
        return stated.bits if bits == int(stated.bits) else bits_per_weight(bits)

    def stack(self, sources: Sequence[WeightSource]) -> list[Projection]:
        return [self.projection(source) for source in sources]

    def by_head(self, sources: Sequence[WeightSource], *, transposed: bool) -> Projection:
        return self.stack(sources)[0]


def footprint_of(arch: Architecture, checkpoint: AnyCheckpoint, shard: Shard) -> Footprint:
    """With each module's own bits, if the checkpoint is quantized. It downloads no weights."""
    if not (arch.quantization and isinstance(checkpoint, Checkpoint)):
        return Footprint(arch, shard)
    bits_of = bits_in_config(arch, checkpoint.config)
    if checkpoint.has_weights_on_disk():
        with suppress(LoadError):  # the load reports it
            bits_of = bits_in_headers(arch, checkpoint.weights(arch.names))
    return Footprint(arch, shard, bits_of)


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
