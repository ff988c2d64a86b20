"""What a decoder would hold, found by a dry run of its load, before any weight is downloaded.

Few quantized checkpoints give all modules the same bits. The tensors' headers know each one's.
Until they have been downloaded, the config's lists of modules serve.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import translate
from typing import Any

import torch
from torch import Tensor

from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.checkpoints.weights.quantization import FP8_BITS
from tercet_engine.checkpoints.weights.safetensors import Weights, decoder_name
from tercet_engine.models.architecture import Architecture
from tercet_engine.models.builder import Builder
from tercet_engine.models.decoder import Decoder
from tercet_engine.models.projections import Projection, WeightSource
from tercet_engine.models.shard import UNSHARDED, IndivisibleError, Shard
from tercet_engine.types.errors import LoadError
from tercet_kernels.quantized import GROUP
from tercet_kernels.quantizer import bits_per_weight

StoredBits = Callable[[str, int], int | None]
"""From a module's name in Llama and its number of weights, to a weight's bits, if known."""

_CODES = (".qweight", ".weight_packed", ".weight", "_blocks", "")  # the last two for fused experts
_UNQUANTIZED = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
_DECODERS = ("model.", "model.language_model.", "language_model.model.")
_MAX_SUGGESTED_RANKS = 128
# About what llama.cpp's mixes take in our memory, with their embeddings and more sensitive layers.
_GGUF_BITS = {
    "Q8_0": 8.5,
    "Q6_K": 6.6,
    "Q5_K_M": 5.9,
    "Q4_K_M": 5.1,
    "Q3_K_M": 4.2,
    "IQ3_XXS": 3.6,
    "IQ2_M": 3.2,
    "IQ2_XXS": 2.7,
}
_COMPRESSED_BITS = 12
_SCREEN_BITS = 9  # an int8 copy, with a scale and a bound for each group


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
        self.parameters = self._screened = 0
        self.cache_specs = Decoder(Builder(arch, self, shard, context=1)).cache_specs

    def weight_bytes(self, dtype: torch.dtype, bits: int | None, *, compresses: bool) -> int:
        """`compresses` is the backend's. Nearly every matrix of a trained model allows that."""
        float_bits = _COMPRESSED_BITS if compresses else 8 * dtype.itemsize

        def size(min_bits: int, fp8_bits: float | None) -> float:
            width = max(bits or 16, min_bits)
            return bits_per_weight(width) if width < 16 else fp8_bits or float_bits

        floats = sum(count * size(*kind) for kind, count in self._floats.items())
        return int(self._stored_bits + floats) // 8 + self.screen_bytes(bits, compresses=compresses)

    def smaller_sizes(self, dtype: torch.dtype, *, as_gguf: bool) -> dict[str, int]:
        """Its bytes, by each way to shrink it. Those that lose least come first."""
        flags = {
            f"--quantize int{n}": self.weight_bytes(dtype, n, compresses=False) for n in (8, 4)
        }
        files = {
            f"a GGUF file in {kind}": bits * self.parameters / 8
            for kind, bits in _GGUF_BITS.items()
            if as_gguf
        }
        return flags | {way: int(size) for way, size in files.items()}

    def screen_bytes(self, bits: int | None, *, compresses: bool) -> int:
        """The part of `weight_bytes` that is the LM head's screen."""
        return self._screened * _SCREEN_BITS // 8 if compresses and not bits else 0

    def has(self, name: str) -> bool:
        return True

    def ignore(self, module: str) -> None:
        pass

    def tensor(self, name: str, shape: Sequence[int], *, integers: bool) -> Tensor:
        return torch.zeros([abs(size) for size in shape], dtype=torch.int64 if integers else None)

    def largest(self, name: str) -> float:
        return 1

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
            if bits and bits != FP8_BITS:
                self._stored_bits += part * bits
            else:
                self._floats[source.min_bits, bits] += part
                self._screened += part if source.screened and not bits else 0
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
    bits_of = _bits_in_config(arch, checkpoint.config)
    if checkpoint.has_weights_on_disk():
        with suppress(LoadError):  # the load reports it
            bits_of = _bits_in_headers(arch, checkpoint.weights(arch.names))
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


def _bits_in_headers(arch: Architecture, weights: Weights) -> StoredBits:
    weights = weights.renamed(decoder_name)

    def bits(module: str, count: int) -> int | None:
        for name in (each + suffix for each in _names(arch, module) for suffix in _CODES):
            if (shape := weights.shape(name)) and (dtype := weights.dtype(name)):
                return round(8 * dtype.itemsize * math.prod(shape) / max(count, 1))
        return None

    return bits


def _bits_in_config(arch: Architecture, config: Mapping[str, Any]) -> StoredBits:
    stated = (each.get("quantization_config") for each in (config, config.get("text_config") or {}))
    rules = []
    for pattern, width in _rules(next(filter(None, stated), {})):
        with suppress(re.error):  # the headers will tell
            rules.append((re.compile(pattern).match, width))

    def bits(module: str, count: int) -> int | None:
        names = {n.replace("model.", each, 1) for n in _names(arch, module) for each in _DECODERS}
        return next((width for matches, width in rules if any(map(matches, names))), None)

    return bits


def _rules(settings: Mapping[str, Any]) -> Iterator[tuple[str, int | None]]:
    """Regular expressions for modules, each with their bits. The first that matches decides."""
    for name in _UNQUANTIZED:
        if entries := settings.get(name):
            yield "|".join(map(_as_regex, entries)), 16
    for pattern, own in (settings.get("dynamic") or {}).items():  # GPTQ's
        bits = 16 if pattern.startswith("-:") else (own or {}).get("bits")
        yield re.sub("^[-+]:", "", pattern), bits
    # Those of compressed-tensors. The class `Linear` stands for all the rest.
    groups = [each for each in (settings.get("config_groups") or {}).values() if "targets" in each]
    for group in sorted(groups, key=lambda group: "Linear" in group["targets"]):
        targets = (r".*\.layers\." if t == "Linear" else _as_regex(t) for t in group["targets"])
        yield "|".join(targets), (group.get("weights") or {}).get("num_bits", 16)
    if groups:
        yield "", 16


def _as_regex(entry: object) -> str:
    """An entry is `re:` and an expression, or a glob for some parts of a name."""
    if (text := str(entry)).startswith("re:"):
        return f"(?:{text.removeprefix('re:')})"
    glob = translate(text.strip("."))[:-2]  # less its anchor at the end
    return rf"(?:.*\.)?{glob}(?:\.|$)"


def _names(arch: Architecture, module: str) -> set[str]:
    """transformers can save some families under Llama's names as well as under their own."""
    return {module, ".".join(arch.names.get(part, part) for part in module.split("."))}
