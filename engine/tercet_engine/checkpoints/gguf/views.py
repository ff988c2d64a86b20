"""Undoes what llama.cpp's converter does to tensors: it fuses, stacks, reorders and shifts them.

Each of transformers' tensors becomes a view of some rows of a stored one, so nothing is rounded.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tercet_engine.checkpoints.gguf.blocks import to_floats
from tercet_engine.checkpoints.gguf.files import GgufFile, StoredTensor
from tercet_engine.checkpoints.gguf.names import transformers_name

Named = tuple[str, "View"]
Config = Mapping[str, Any]

_IN_THE_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_PERMUTED_HEADS = ("llama", "internlm2", "smollm3", "granite", "mistral3")
_TILED_VALUE_HEADS = ("qwen35", "qwen35moe")
# These are stored by head, or as a vector if they have one row.
_RESHAPED_MATRICES = re.compile(
    r"([kv]_b_proj|shared_expert_gate|token_type_embeddings|classifier|score)\.weight$"
)
_SHIFTED_NORMS = ("gemma3", "gemma-embedding", "qwen3next", *_TILED_VALUE_HEADS)


@dataclass(frozen=True)
class View:
    stored: StoredTensor
    shape: tuple[int, ...]
    rows: range | Tensor
    """The stored tensor's rows that it has, in order. A vector's elements count as rows."""
    order: Tensor | None = None
    """For each stored column, the input that it multiplies."""
    restore: Callable[[Tensor], Tensor] | None = None

    @classmethod
    def whole(cls, stored: StoredTensor) -> "View":
        is_vector = len(stored.shape) == 1
        return cls(stored, stored.shape, range(stored.shape[0] if is_vector else stored.rows))

    def values(self) -> Tensor:
        """Dequantized."""
        stored, indexes = self.stored, self.indexes()
        if 1 in (len(stored.shape), len(self.shape)):
            values = to_floats(stored.type, stored.read(np.arange(stored.rows))).flatten()[indexes]
        else:
            values = to_floats(stored.type, stored.read(indexes.numpy()))
        return (self.restore(values) if self.restore else values).reshape(self.shape)

    def select(self, rows: slice | Tensor) -> "View":
        own = self.rows[rows] if isinstance(rows, slice) else self.indexes()[rows]
        return replace(self, shape=(len(own), *self.shape[1:]), rows=own)

    def indexes(self) -> Tensor:
        rows = self.rows
        return torch.arange(rows.start, rows.stop) if isinstance(rows, range) else rows


def views_of(file: GgufFile, config: Config) -> dict[str, View]:
    architecture = file.metadata["general.architecture"]
    views: dict[str, View] = {}
    for stored in file.tensors.values():
        if stored.name in _IN_THE_CONFIG:
            continue
        name = transformers_name(architecture, stored.name)
        for named in _by_expert(name, View.whole(stored)):
            for name, view in _unfused(*named, config):
                if name in views:
                    raise ValueError(f"{stored.name} repeats {views[name].stored.name}")
                views[name] = _restored(name, view, architecture, config)
    return views


def _by_expert(name: str, view: View) -> Iterator[Named]:
    module, found, projection = name.partition(".experts.")
    if not (found and len(view.shape) == (2 if name.endswith(".bias") else 3)):
        yield name, view
        return
    total, height = view.shape[:2]
    for number in range(total):
        rows = range(number * height, (number + 1) * height)
        yield f"{module}.experts.{number}.{projection}", View(view.stored, view.shape[1:], rows)


def _unfused(name: str, view: View, config: Config) -> Iterator[Named]:
    module, _, kind = name.rpartition(".")
    parent, _, last = module.rpartition(".")
    layer, total = re.match(r"model\.layers\.(\d+)\.", name), view.shape[0]
    # A linear attention layer's projection has the same name in the file as a fused q, k and v.
    kinds = config.get("layer_types", [])[int(layer[1]) :] if layer else []
    is_attention = last in ("qkv_proj", "in_proj_qkv") and kinds[:1] != ["linear_attention"]
    parts: Mapping[str, slice | Tensor] = {last: slice(None)}
    if last == "gate_up_proj" and ".experts." in name:
        parts = _cut(["gate_proj", "up_proj"], [total // 2] * 2)
        if config["model_type"] == "gpt_oss":  # only Ollama's converter leaves them fused
            parts = dict(zip(parts, torch.arange(total).view(-1, 2).T, strict=True))
    elif last == "in_proj_qkv_z":
        values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        parts = _cut(["in_proj_qkv", "in_proj_z"], [total - values, values])
    elif last == "in_proj_b_a":
        parts = _cut(["in_proj_b", "in_proj_a"], [total // 2] * 2)
    elif last in ("in_proj_ba", "in_proj_qkvz"):
        parts = _ungrouped(last, total, config)
    elif layer and is_attention and config["model_type"] != "phi3":  # Phi-3's is fused anyway
        own = {**config, **config.get("per_layer_config", {}).get(int(layer[1]), {})}
        keys, parent = own["num_key_value_heads"] * own["head_dim"], f"{layer[0]}self_attn"
        parts = _cut(["q_proj", "k_proj", "v_proj"], [total - 2 * keys, keys, keys])
    if [*parts] == [last]:
        yield name, view
    else:
        yield from ((f"{parent}.{part}.{kind}", view.select(rows)) for part, rows in parts.items())


def _ungrouped(module: str, total: int, config: Config) -> dict[str, Tensor]:
    """Qwen3-Next's fused projections have all their parts for one key head, and then the next."""
    by_head = torch.arange(total).view(config["linear_num_key_heads"], -1)
    if module == "in_proj_ba":
        b, a = by_head.chunk(2, 1)
        return {"in_proj_b": b.flatten(), "in_proj_a": a.flatten()}
    keys = config["linear_key_head_dim"]
    *qkv, z = by_head.split_with_sizes([keys] * 2 + [by_head.shape[1] // 2 - keys] * 2, 1)
    return {"in_proj_qkv": torch.cat([part.flatten() for part in qkv]), "in_proj_z": z.flatten()}


def _cut(names: Sequence[str], sizes: Sequence[int]) -> dict[str, slice]:
    return {name: slice(sum(sizes[:i]), sum(sizes[: i + 1])) for i, name in enumerate(names)}


def _restored(name: str, view: View, architecture: str, config: Config) -> View:
    if architecture in _PERMUTED_HEADS and re.search(r"\.[qk]_proj\.", name):
        # llama.cpp's RoPE pairs adjacent dimensions, and transformers' the two halves of a head.
        pairs = torch.arange(view.shape[0]).view(-1, config["head_dim"] // 2, 2)
        return view.select(pairs.mT.flatten())
    if architecture in _TILED_VALUE_HEADS and ".linear_attn." in name:
        view = _with_grouped_heads(name, view, config)
    if name == "score.weight" and view.shape[:-1] == (2,):  # the logits of "yes" and of "no"
        return replace(
            view, shape=(1, view.shape[1]), restore=lambda rows: -rows.float().diff(dim=0)
        )
    if name.endswith("A_log"):
        return replace(view, restore=lambda rates: rates.neg().log())
    if name.endswith(("conv1d.weight", "conv.conv.weight")):
        return replace(view, shape=(view.shape[0], 1, view.shape[-1]))
    if _RESHAPED_MATRICES.search(name):
        return replace(view, shape=(view.stored.rows, view.shape[-1]))
    is_shifted = name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight")
    if architecture in _SHIFTED_NORMS and is_shifted:
        return replace(view, restore=lambda weight: weight.float() - 1)
    return view


def _with_grouped_heads(name: str, view: View, config: Config) -> View:
    """transformers has each key head's value heads together. The file cycles through them."""
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    if key_heads == heads or name.endswith("norm.weight"):
        return view
    is_scalar = re.search(r"A_log|dt_bias|in_proj_[ab]\.", name)
    width = heads * (1 if is_scalar else config["linear_value_head_dim"])
    places = torch.arange(width).view(heads // key_heads, key_heads, -1).transpose(0, 1).flatten()
    if ".out_proj." in name:  # its columns are quantized together, so the activations move instead
        return replace(view, order=places.argsort())
    first = view.shape[0] - width  # any queries and keys come before
    return view.select(torch.cat([torch.arange(first), first + places]))
