"""The sentence-transformers modules that follow the transformer: Pooling, Dense and Normalize."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tercet_engine.models.checkpoint import Checkpoint, read_json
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
_MODEL_CONFIG = "config_sentence_transformers.json"
_TRANSFORMER_NAMES = (
    "bert",
    "roberta",
    "distilbert",
    "camembert",
    "albert",
    "xlm-roberta",
    "xlnet",
)

# What each module's config may hold. A key has a list of the values that we compute, or a table of
# its own, or `...` if any value is applied or harmless. Any other key that is set is refused.
_LOADING = dict.fromkeys(["trust_remote_code", "revision", "token", "cache_dir"], ...)
_MODEL = _LOADING | dict.fromkeys(["dtype", "torch_dtype", "attn_implementation"], ...)
_TOKENIZER = _LOADING | dict.fromkeys(["model_max_length", "padding_side", "use_fast"], ...)
_OTHER_MODALITIES = dict.fromkeys(["image", "audio", "video"], ...)
_TRANSFORMER = {
    **dict.fromkeys(["max_seq_length", "do_lower_case", "unpad_inputs", "backend"], ...),
    **dict.fromkeys(["query_length", "document_length"], ...),  # `encode` uses neither
    **dict.fromkeys(["model_args", "model_kwargs"], _MODEL),
    **dict.fromkeys(["tokenizer_args", "processor_kwargs"], _TOKENIZER),
    **dict.fromkeys(["config_args", "config_kwargs"], _LOADING),
    "transformer_task": ["feature-extraction"],
    "module_output_name": ["token_embeddings"],
    "processing_kwargs": {**_OTHER_MODALITIES, "chat_template": ...},
    "modality_config": {
        **_OTHER_MODALITIES,
        "text": {
            "method": ["forward"],
            "method_output_name": ["last_hidden_state", ["last_hidden_state"]],
        },
    },
}
_POOLING = {
    **dict.fromkeys(["embedding_dimension", "word_embedding_dimension"], ...),
    **dict.fromkeys(["pooling_mode", "include_prompt"], ...),
    **{f"pooling_mode_{_LEGACY_NAMES.get(mode, mode)}": ... for mode in _POOLINGS},
}
_NORMALIZE = {f"module_{end}_name": ["sentence_embedding"] for end in ("input", "output")}
_DENSE = {
    **_NORMALIZE,
    **dict.fromkeys(["in_features", "out_features", "bias", "activation_function"], ...),
}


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
        if listed[0].get("path") not in (None, "", "."):
            raise LoadError(f"a Transformer in the subfolder {listed[0]['path']} is not supported")
        if (checkpoint.folder / "adapter_config.json").is_file():
            raise LoadError("an embedding model with an adapter_config.json is not supported")
        transformer_settings(checkpoint)
        model = checkpoint.read(_MODEL_CONFIG)
        _check(_MODEL_CONFIG, model.get("model_type"), ["SentenceTransformer"], "model_type")
        self._dimensions = kept = model.get("truncate_dim")
        if kept is not None and not (isinstance(kept, int) and kept > 0):
            raise LoadError(f"truncate_dim in {_MODEL_CONFIG} must be a positive integer")
        pooling = checkpoint.read(name := f"{listed[1]['path']}/config.json")
        _check(name, pooling, _POOLING)
        self.normalized = kinds[-1] == "Normalize"
        self.includes_prompt = bool(pooling.get("include_prompt", True))
        self._poolings = [_POOLINGS[mode] for mode in _modes(pooling)]
        self._after_pooling = [
            _dense(checkpoint, module["path"], device)
            if kind == "Dense"
            else _normalize(checkpoint, module.get("path"))
            for kind, module in zip(kinds[2:], listed[2:], strict=True)
        ]

    def __call__(self, states: list[Tensor]) -> Tensor:
        pooled = [torch.cat([pool(rows.float()) for pool in self._poolings]) for rows in states]
        vectors = torch.stack(pooled)  # [inputs, dimensions]
        for module in self._after_pooling:
            vectors = module(vectors)
        return vectors[:, : self._dimensions]  # sentence-transformers does not normalize again


def transformer_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The Transformer module's config, which older releases named after the model's family."""
    names = [f"sentence_{family}_config.json" for family in _TRANSFORMER_NAMES]
    name = next(filter(checkpoint.read, names), names[0])
    config: dict[str, Any] = checkpoint.read(name)
    if isinstance(modalities := config.get("modality_config"), dict):
        if "text" not in modalities or "message" in modalities:
            raise LoadError(
                f"the modality_config in {name} is not supported: it must have a text entry, "
                "and no message entry, which sends every text through the chat template"
            )
        # An entry such as `image+text` is for inputs that have both.
        config["modality_config"] = {k: v for k, v in modalities.items() if "+" not in k}
    _check(name, config, _TRANSFORMER)
    tokenizer = config.get("tokenizer_args") or config.get("processor_kwargs") or {}
    config["max_seq_length"] = tokenizer.get("model_max_length", config.get("max_seq_length"))
    return config


def default_prompt(checkpoint: Checkpoint) -> str:
    """The text that sentence-transformers puts before every input."""
    config = checkpoint.read(_MODEL_CONFIG)
    return (config.get("prompts") or {}).get(config.get("default_prompt_name")) or ""


def _check(file: str, value: Any, allowed: Any, key: str = "") -> None:
    """Refuse a setting that would change the vector, and that we do not apply."""
    if allowed is ... or (isinstance(allowed, list) and value in allowed):
        return
    if isinstance(allowed, dict) and isinstance(value, dict):
        for name, item in value.items():
            _check(file, item, allowed.get(name, []), f"{key}.{name}".lstrip("."))
    # A nested key overrides a default of transformers, so it counts even if it is false.
    elif value or ("." in key and value not in (None, {})):
        raise LoadError(f"{file} sets {key} to {value!r}, which is not supported")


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


def _normalize(checkpoint: Checkpoint, folder: str | None) -> Callable[[Tensor], Tensor]:
    if folder:  # older releases saved no config for it
        name = f"{folder}/config.json"
        _check(name, read_json(checkpoint.folder / name), _NORMALIZE)
    return functional.normalize


def _dense(checkpoint: Checkpoint, folder: str, device: torch.device) -> Callable[[Tensor], Tensor]:
    config = checkpoint.read(f"{folder}/config.json")
    _check(f"{folder}/config.json", config, _DENSE)
    activation_path = str(config.get("activation_function", "torch.nn.Tanh"))
    name = activation_path.rpartition(".")[2]
    if name not in _ACTIVATIONS or not activation_path.startswith("torch."):
        raise LoadError(f"the activation {activation_path} in {folder} is not supported")
    weights = Weights(checkpoint.weight_files(folder))
    outputs, inputs = config["out_features"], config["in_features"]
    weight = weights.read("linear.weight", outputs, inputs).to(device, torch.float32, copy=True)
    has_bias = config.get("bias", True)
    bias = weights.read("linear.bias", outputs).to(weight, copy=True) if has_bias else None
    activation = getattr(torch.nn, name)()
    return lambda vectors: activation(functional.linear(vectors, weight, bias))
