"""Reads a PEFT LoRA adapter, from a folder or from the Hub."""

import re
from typing import Any

from torch import Tensor

from tercet_engine.models.checkpoint import find_file, read_json
from tercet_engine.models.weights.safetensors import Weights, decoder_name
from tercet_engine.types.errors import CancelCheck, LoadError

_PREFIX = "base_model.model."
# Each of these changes what an adapter computes, so loading it as plain LoRA would be wrong.
_UNSUPPORTED_SETTINGS = (
    "use_dora",
    "alora_invocation_tokens",
    "layer_replication",
    "use_qalora",
    "arrow_config",
)
_BASE_CHANGING_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga")


class Adapter:
    def __init__(self, name: str, source: str, check_cancelled: CancelCheck = lambda: None) -> None:
        self._name = name
        self._config = read_json(find_file(source, "adapter_config.json", check_cancelled))
        if (kind := self._config.get("peft_type")) != "LORA":
            raise self._error(f"it is of the type {kind}, and not LORA")
        if setting := next(filter(self._config.get, _UNSUPPORTED_SETTINGS), None):
            raise self._error(f"{setting} is not supported")
        if str(init := self._config.get("init_lora_weights")).startswith(_BASE_CHANGING_INITS):
            raise self._error(f"{init} changes the base model; convert it to a plain LoRA")
        stored = Weights([find_file(source, "adapter_model.safetensors", check_cancelled)])
        self._weights = stored.renamed(lambda name: decoder_name(name.removeprefix(_PREFIX)))
        self._unread = set(self._weights)
        if not self._unread:
            raise self._error("its adapter_model.safetensors holds no tensors")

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

    def _error(self, problem: str) -> LoadError:
        return LoadError(f"cannot use the adapter {self._name}: {problem}")
