"""The sentence-transformers modules that follow the transformer: Pooling, Dense and Normalize."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tercet_engine.models.checkpoint import Checkpoint
from tercet_engine.models.weights.safetensors import Weights
from tercet_engine.types.errors import LoadError

# Each pools one input's `[tokens, hidden]` states. Legacy configs concatenate them in this order.
_POOLINGS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states: _position_weights(states) @ states,
    "lasttoken": lambda states: states[-1],
}
_LEGACY_NAMES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "weightedmean": "weightedmean_tokens",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")


class Modules:
    """Raises `LoadError` for an unsupported module, before the transformer is downloaded."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        listed = checkpoint.read("modules.json", list)
        kinds = [_kind(str(module.get("type"))) for module in listed]
        if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
            raise LoadError(
                f"the modules {', '.join(kinds)} are not supported: an embedding model must be a "
                "Transformer and a Pooling, and then any Dense or Normalize"
            )
        pooling = checkpoint.read(f"{listed[1]['path']}/config.json")
        self.normalized = kinds[-1] == "Normalize"
        self.includes_prompt = bool(pooling.get("include_prompt", True))
        self._poolings = [_POOLINGS[mode] for mode in _modes(pooling)]
        self._after_pooling = [
            _dense(checkpoint, module["path"], device) if kind == "Dense" else functional.normalize
            for kind, module in zip(kinds[2:], listed[2:], strict=True)
        ]

    def __call__(self, states: list[Tensor]) -> Tensor:
        pooled = [torch.cat([pool(rows.float()) for pool in self._poolings]) for rows in states]
        vectors = torch.stack(pooled)  # [inputs, dimensions]
        for module in self._after_pooling:
            vectors = module(vectors)
        return vectors


def default_prompt(checkpoint: Checkpoint) -> str:
    """The text that sentence-transformers puts before every input."""
    config = checkpoint.read("config_sentence_transformers.json")
    return (config.get("prompts") or {}).get(config.get("default_prompt_name")) or ""


def _kind(class_path: str) -> str:
    is_builtin = class_path.startswith("sentence_transformers.")
    return class_path.rpartition(".")[2] if is_builtin else class_path


def _modes(config: Mapping[str, Any]) -> list[str]:
    flagged = [m for m in _POOLINGS if config.get(f"pooling_mode_{_LEGACY_NAMES.get(m, m)}")]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = [named] if isinstance(named, str) else list(named)
    if unknown := set(modes).difference(_POOLINGS):
        raise LoadError(f"the pooling mode {min(unknown)} is not supported")
    return modes


def _position_weights(states: Tensor) -> Tensor:
    weights = torch.arange(1, len(states) + 1, device=states.device, dtype=states.dtype)
    return weights / weights.sum()


def _dense(checkpoint: Checkpoint, folder: str, device: torch.device) -> Callable[[Tensor], Tensor]:
    config = checkpoint.read(f"{folder}/config.json")
    name = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    if name not in _ACTIVATIONS or config.get("use_residual"):
        raise LoadError(f"the Dense module in {folder} is of a kind that is not supported")
    weights = Weights([checkpoint.fetch(f"{folder}/model.safetensors")])
    outputs, inputs = config["out_features"], config["in_features"]
    weight = weights.read("linear.weight", outputs, inputs).to(device, torch.float32)
    bias = weights.read("linear.bias", outputs).to(weight) if config.get("bias", True) else None
    activation = getattr(torch.nn, name)()
    return lambda vectors: activation(functional.linear(vectors, weight, bias))
