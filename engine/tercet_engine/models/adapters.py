"""Reads a PEFT LoRA adapter, from a folder or from the Hub."""

import re
from typing import Any

from torch import Tensor

from tercet_engine.models.checkpoint import find_file, read_json
from tercet_engine.models.weights.safetensors import Weights, decoder_name
from tercet_engine.types.errors import LoadError

_PREFIX = "base_model.model."
# Each of these changes what an adapter computes, in a way that its tensors do not show.
_REFUSED = (
    "use_dora",
    "alora_invocation_tokens",
    "layer_replication",
    "use_qalora",
    "arrow_config",
)
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class Adapter:
    def __init__(self, name: str, source: str) -> None:
        self._name = name
        self._config: dict[str, Any] = read_json(find_file(source, "adapter_config.json"))
        if (kind := self._config.get("peft_type")) != "LORA":
            raise self._refusal(f"it is of the type {kind}, and not LORA")
        for setting in filter(self._config.get, _REFUSED):
            raise self._refusal(f"{setting} is not supported")
        if str(start := self._config.get("init_lora_weights")).startswith(_CHANGING_THE_BASE):
            raise self._refusal(f"{start} changes the base model; convert it to a plain LoRA")
        stored = Weights([find_file(source, "adapter_model.safetensors")])
        self._weights = stored.renamed(lambda name: decoder_name(name.removeprefix(_PREFIX)))
        self._unread = set(self._weights)
        if not self._unread:
            raise self._refusal("its adapter_model.safetensors holds no tensors")

    def take(self, module: str, outputs: int, inputs: int) -> tuple[Tensor, Tensor] | None:
        """`down` and `up`, if it adapts this module. What it adds is `up @ down`."""
        names = [f"{module}.lora_{letter}.weight" for letter in "AB"]
        if names[0] not in self._weights:
            return None
        self._unread -= set(names)
        stored = self._weights.stored_name(names[0]).removeprefix(_PREFIX).rpartition(".lora_")[0]
        rank = self._for(stored, "rank_pattern", "r")
        alpha = self._for(stored, "alpha_pattern", "lora_alpha")
        try:
            down = self._weights.read(names[0], rank, inputs)
            up = self._weights.read(names[1], outputs, rank)
        except LoadError as error:
            raise self._refusal(f"{error}; is it for another model?") from error
        scale = alpha / (rank**0.5 if self._config.get("use_rslora") else rank)
        return down.float(), up.float() * scale

    def check_all_taken(self) -> None:
        if self._unread:
            name = self._weights.stored_name(min(self._unread))
            raise self._refusal(
                f"it has the tensor {name}, but only the projections of this decoder's "
                "attention and dense networks can be adapted"
            )

    def _for(self, module: str, exceptions: str, usual: str) -> Any:
        for pattern, value in (self._config.get(exceptions) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return self._config.get(usual, 8)

    def _refusal(self, problem: str) -> LoadError:
        return LoadError(f"cannot use the adapter {self._name}: {problem}")
