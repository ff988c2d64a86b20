"""Reads a PEFT LoRA adapter, from a folder or from the Hub."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from tercet_engine.checkpoints.hub import ADAPTER_CONFIG, Repository
from tercet_engine.checkpoints.text_files import read_json
from tercet_engine.checkpoints.weights.safetensors import Weights, decoder_name
from tercet_engine.types.errors import CancelCheck, LoadError

_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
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
        folder = adapter_folder(name, source, check_cancelled)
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
        self._unread = set(self._weights)
        if not self._unread:
            raise self._error(f"its {_WEIGHTS} holds no tensors")

    def take(self, module: str, outputs: int, inputs: int) -> tuple[Tensor, Tensor] | None:
        """LoRA's A and scaled B for this module, if it has them. The weight's delta is `B @ A`."""
        names = [f"{module}.lora_{letter}.weight" for letter in "AB"]
        if names[0] not in self._weights:
            return None
        self._unread -= set(names)
        stored = self._weights.stored_name(names[0]).removeprefix(_PREFIX).rpartition(".lora_")[0]
        rank = self._setting_for(stored, "rank_pattern", "r")
        alpha = self._setting_for(stored, "alpha_pattern", "lora_alpha")
        try:
            down = self._weights.read(names[0], rank, inputs)
            up = self._weights.read(names[1], outputs, rank)
        except LoadError as error:
            raise self._error(f"{error}; is it for another model?") from error
        scale = alpha / (rank**0.5 if self._config.get("use_rslora") else rank)
        return down.float(), up.float() * scale

    def check_all_taken(self) -> None:
        if self._unread:
            name = self._weights.stored_name(min(self._unread))
            raise self._error(
                f"it has the tensor {name}, but only the projections of this decoder's "
                "attention and dense networks can be adapted"
            )

    def _setting_for(self, module: str, pattern_key: str, default_key: str) -> Any:
        for pattern, value in (self._config.get(pattern_key) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return self._config.get(default_key, 8)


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
