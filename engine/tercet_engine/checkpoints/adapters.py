"""Reads a PEFT LoRA adapter, from a folder or from the Hub."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tercet_engine.checkpoints.hub import ADAPTER_CONFIG, Repository
from tercet_engine.checkpoints.text_files import read_json
from tercet_engine.checkpoints.weights.safetensors import Weights, decoder_name
from tercet_engine.types.errors import CancelCheck, LoadError

_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
# Where PEFT saves the whole of the embeddings or of the LM head. The first that is there counts.
_WHOLE = "modules_to_save.weight", "weight", "base_layer.weight", "token_adapter.base_layer.weight"
_TRAINED_ROWS = "token_adapter.trainable_tokens_delta"  # despite its name, they replace the rows
# Any other setting that is on may change what an adapter computes, as DoRA and KaSA do.
_KNOWN_SETTINGS = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("task_type", "base_model_name_or_path", "revision", "auto_mapping", "peft_version"),
    # These decide which tensors are stored, and a tensor that we cannot use is refused.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("target_parameters", "modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
    *("bias", "lora_bias", "enable_lora"),
    # These matter only to training, or to a setting that is refused.
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "merge_weights", "runtime_config"),
    *("megatron_config", "megatron_core", "velora_config", "monteclora_config"),
    *("init_lora_weights", "eva_config", "loftq_config", "corda_config", "astra_config"),
    *("lora_ga_config", "qalora_group_size"),
    *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr", "unsloth_training_method"),  # from trainers
}
# The others, such as PiSSA, subtract the initial adapter from the base weights.
_PLAIN_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")


class Adapter:
    def __init__(self, name: str, source: str, check_cancelled: CancelCheck = lambda: None) -> None:
        self._error = partial(adapter_error, name)
        self.folder = folder = adapter_folder(name, source, check_cancelled)
        self.files = [folder / ADAPTER_CONFIG, folder / _WEIGHTS]
        self._config = read_json(self.files[0])
        if (kind := self._config.get("peft_type")) != "LORA":
            raise self._error(f"it is of the type {kind}, and not LORA")
        if str(init := self._config.get("init_lora_weights")).lower() not in _PLAIN_INITS:
            raise self._error(
                f"init_lora_weights {init!r} changes the base model, or is unknown; "
                "convert it to a plain LoRA"
            )
        if unknown := [k for k, on in self._config.items() if on and k not in _KNOWN_SETTINGS]:
            raise self._error(f"{unknown[0]} is not supported")
        stored = Weights(self.files[1:])
        self._weights = stored.renamed(lambda name: decoder_name(name.removeprefix(_PREFIX)))
        self._unread, self._merged = set(self._weights), set[str]()
        if not self._unread:
            raise self._error(f"its {_WEIGHTS} holds no tensors")

    def take(self, module: str, outputs: int, inputs: int) -> tuple[Tensor, Tensor] | None:
        """LoRA's A and scaled B for this module, if it has them. The weight's delta is `B @ A`."""
        names = [f"{module}.lora_{letter}.weight" for letter in "AB"]
        if names[0] not in self._weights or module in self._merged:
            return None
        return self._pair(names, outputs, inputs)

    @property
    def trains_embeddings(self) -> bool:
        return any(re.search(r"\.(embed_tokens|\w*embeddings)\.", name) for name in self._weights)

    def saved_rows(self, module: str) -> int | None:
        """The size of its vocabulary, if it has the whole of this table."""
        shapes = (self._weights.shape(f"{module}.{name}") for name in _WHOLE)
        return next((shape[0] for shape in shapes if shape), None)

    def take_table(
        self, module: str, width: int, base: Callable[[], Tensor], tied_to: str | None = None
    ) -> Tensor | None:
        """The embeddings or the LM head with all its training merged in, if that changes them.

        `base` reads the base model's, of which an LM head may be `tied_to` the embeddings.
        """
        own = {name.removeprefix(f"{module}."): name for name in self._weights}
        own = {kind: name for kind, name in own.items() if kind != name}
        rows_name = own.get(_TRAINED_ROWS)
        if tied_to and not own and f"{tied_to}.{_TRAINED_ROWS}" in self._weights:
            rows_name = f"{tied_to}.{_TRAINED_ROWS}"
        # LoRA alone, on an LM head that is not tied, is left to `take`.
        if not (rows_name or own.keys() - (() if tied_to else ("lora_A.weight", "lora_B.weight"))):
            return None
        self._merged.add(module)
        self._unread -= {
            own.get(kind) for kind in (*_WHOLE, "original_module.weight", _TRAINED_ROWS)
        }
        whole = next(filter(None, map(own.get, _WHOLE)), None)
        table = self._read(whole, -1, width) if whole else base()
        if rows_name:
            indexes = self._trained_tokens(rows_name, len(table))
            rows = self._read(rows_name, len(indexes), width).float()
            table = table.to(torch.float32, copy=True).index_copy_(0, indexes, rows)
        if "lora_A.weight" in own:
            down, up = self._pair([f"{module}.lora_{x}.weight" for x in "AB"], len(table), width)
            return table.float().addmm(up, down)
        if "lora_embedding_A" in own:
            down, up = self._pair([f"{module}.lora_embedding_{x}" for x in "AB"], width, len(table))
            return table.float().addmm(down.T, up.T)
        # Trainers often save a table that they have not trained.
        return None if whole and not rows_name and _is_equal(table, base()) else table

    def _trained_tokens(self, name: str, vocabulary: int) -> Tensor:
        stated = self._config.get("trainable_token_indices") or []
        if isinstance(stated, dict):  # by module. A tied head has those of the embeddings.
            own = (ids for module, ids in stated.items() if f"{module}.{_TRAINED_ROWS}" in name)
            stated = next(own, next(iter(stated.values())))
        if not all(isinstance(token, int) and 0 <= token < vocabulary for token in stated):
            raise self._error("its trainable_token_indices are not all in its vocabulary")
        return torch.tensor(stated, dtype=torch.int64)

    def _read(self, name: str, *shape: int) -> Tensor:
        try:
            return self._weights.read(name, *shape)
        except LoadError as error:
            raise self._error(f"{error}; is it for another model?") from error

    def _pair(self, names: list[str], outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
        self._unread -= set(names)
        stored = self._weights.stored_name(names[0]).removeprefix(_PREFIX).rpartition(".lora_")[0]
        rank = self._setting_for(stored, "rank_pattern", "r")
        alpha = self._setting_for(stored, "alpha_pattern", "lora_alpha")
        down, up = self._read(names[0], rank, inputs), self._read(names[1], outputs, rank)
        scale = alpha / (rank**0.5 if self._config.get("use_rslora") else rank)
        return down.float(), up.float() * scale

    def check_all_taken(self) -> None:
        if self._unread:
            name = self._weights.stored_name(min(self._unread))
            raise self._error(
                f"it has the tensor {name}, but only this decoder's embeddings, its LM head and "
                "the projections of its attention and dense networks can be adapted"
            )

    def _setting_for(self, module: str, pattern_key: str, default_key: str) -> Any:
        for pattern, value in (self._config.get(pattern_key) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return self._config.get(default_key, 8)


def _is_equal(table: Tensor, base: Tensor) -> bool:
    pairs = zip(table.split(4096), base.split(4096), strict=True)  # so that no copy is large
    return table.shape == base.shape and all(a.float().equal(b.float()) for a, b in pairs)


def adapter_folder(name: str, source: str, check_cancelled: CancelCheck) -> Path:
    """The folder with its config, its weights and any tokenizer, which it downloads if need be."""
    if source.lower().endswith(".gguf"):
        raise adapter_error(name, "it is in GGUF, and only PEFT's folders are supported")
    files = ADAPTER_CONFIG, _WEIGHTS
    if not (folder := Path(source).expanduser()).is_dir():
        repository = Repository(source, None, check_cancelled, config_name=ADAPTER_CONFIG)
        folder = repository.folder
        for file in files:
            repository.fetch(file)
    if missing := [file for file in files if not (folder / file).is_file()]:
        raise LoadError(f"{source} has no {missing[0]}")
    return folder


def adapter_error(name: str, problem: str) -> LoadError:
    return LoadError(f"cannot use the adapter {name}: {problem}")
