"""How many bits each module of a quantized checkpoint has, as few quantize all of them alike.

The tensors' headers know. Until they have been downloaded, the config's lists of modules serve.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from fnmatch import translate
from typing import Any

from tercet_engine.checkpoints.weights.safetensors import Weights, decoder_name
from tercet_engine.models.architecture import Architecture

StoredBits = Callable[[str, int], int | None]
"""From a module's name in Llama and its number of weights, to a weight's bits, if known."""

_CODES = (".qweight", ".weight_packed", ".weight", "_blocks", "")  # the last two for fused experts
_UNQUANTIZED = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
_DECODERS = ("model.", "model.language_model.", "language_model.model.")


def bits_in_headers(arch: Architecture, weights: Weights) -> StoredBits:
    weights = weights.renamed(decoder_name)

    def bits(module: str, count: int) -> int | None:
        for name in (each + suffix for each in _names(arch, module) for suffix in _CODES):
            if (shape := weights.shape(name)) and (dtype := weights.dtype(name)):
                return round(8 * dtype.itemsize * math.prod(shape) / max(count, 1))
        return None

    return bits


def bits_in_config(arch: Architecture, config: Mapping[str, Any]) -> StoredBits:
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
