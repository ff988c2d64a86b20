"""Builds what a sentence-transformers checkpoint does with its transformer's output."""

from collections.abc import Mapping
from typing import Any, Literal

import torch

from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.checkpoints.sentence_modules import (
    MODEL_CONFIG,
    TASKS,
    SentenceConfig,
    check_config,
    kind_of,
)
from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.checkpoints.text_files import read_json
from tercet_engine.models.embedders.pooling import POOLINGS
from tercet_engine.models.heads import Dense, Head, HeadLayer, LayerNorm, Modules, Normalize
from tercet_engine.types.errors import LoadError
from tercet_kernels.interface import Function

_LEGACY_NAMES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "weightedmean": "weightedmean_tokens",
}
_ACTIVATIONS: Mapping[str, Function | Literal["relu"] | None] = {
    "Identity": None,
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu_erf",
    "Sigmoid": "sigmoid",
    "SiLU": "silu",
}

# What each module's config may hold, for `check_config`.
_POOLING = {
    **dict.fromkeys(["embedding_dimension", "word_embedding_dimension"], ...),
    **dict.fromkeys(["pooling_mode", "include_prompt"], ...),
    **{f"pooling_mode_{_LEGACY_NAMES.get(mode, mode)}": ... for mode in POOLINGS},
}
_NORMALIZE = {f"module_{end}_name": ["sentence_embedding"] for end in ("input", "output")}
_DENSE = {
    **_NORMALIZE,
    **dict.fromkeys(["in_features", "out_features", "bias", "activation_function"], ...),
}
_LOGIT_SCORE = {"true_token_id": ..., "false_token_id": ..., "module_input_name": ["causal_logits"]}
_LAYER_NORM = {"dimension": ...}


def load_modules(checkpoint: AnyCheckpoint, device: torch.device) -> Modules:
    """Raises `LoadError` for an unsupported module, before the transformer is downloaded."""
    saved = SentenceConfig(checkpoint)
    task, listed, model = saved.task, saved.modules, saved.model
    if listed and listed[0].get("path") not in (None, "", "."):
        raise LoadError(f"a Transformer in the subfolder {listed[0]['path']} is not supported")
    if saved.is_reranker:
        _check_score_activation(model, checkpoint.config)
    else:
        check_config(MODEL_CONFIG, model.get("model_type"), ["SentenceTransformer"], "model_type")
    kept = model.get("truncate_dim")
    if kept is not None and not (isinstance(kept, int) and kept > 0):
        raise LoadError(f"truncate_dim in {MODEL_CONFIG} must be a positive integer")
    return Modules(
        auto_class=TASKS[task][0],
        classifies=task == "sequence-classification",
        logits=_logit_tokens(checkpoint, listed[1]) if task == "text-generation" else [],
        head=_head(checkpoint, saved, device) if task == "feature-extraction" else None,
        dimensions=kept,
        normalized=bool(listed) and kind_of(listed[-1]) == "Normalize",
        include_prompt=saved.include_prompt,
    )


def _modes(config: Mapping[str, Any]) -> list[str]:
    flagged = [m for m in POOLINGS if config.get(f"pooling_mode_{_LEGACY_NAMES.get(m, m)}")]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = [named] if isinstance(named, str) else list(named)
    if unknown := set(modes).difference(POOLINGS):
        raise LoadError(f"the pooling mode {min(unknown)} is not supported")
    return modes


def _check_score_activation(model: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    """A score is always the sigmoid of the logit, whether or not the checkpoint asks for one."""
    stated = (
        model.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    if stated and str(stated).rpartition(".")[2] not in ("Identity", "Sigmoid"):
        raise LoadError(f"a reranker whose activation_fn is {stated} is not supported")


def _logit_tokens(checkpoint: AnyCheckpoint, module: Mapping[str, Any]) -> list[int]:
    config = checkpoint.read(name := f"{module['path']}/config.json")
    check_config(name, config, _LOGIT_SCORE)
    true, false = config.get("true_token_id"), config.get("false_token_id")
    tokens = [true] if false is None else [true, false]
    size = (checkpoint.config.get("text_config") or checkpoint.config).get("vocab_size", 2**31)
    if not all(isinstance(token, int) and 0 <= token < size for token in tokens):
        raise LoadError(f"true_token_id and false_token_id in {name} must be the model's token ids")
    return tokens


def _head(checkpoint: AnyCheckpoint, saved: SentenceConfig, device: torch.device) -> Head:
    listed = saved.modules
    pooling = checkpoint.read(name := f"{listed[1]['path']}/config.json")
    check_config(name, pooling, _POOLING)
    if saved.is_reranker and saved.prompts.default and not saved.include_prompt:
        raise LoadError("a reranker's prompt that is left out of the pooling is not supported")
    layers: list[HeadLayer] = []
    for module in listed[2:]:
        kind, folder = kind_of(module), module.get("path")
        if kind == "Dense":
            gives_score = module is listed[-1] and saved.is_reranker
            layers.append(_dense(checkpoint, folder, device, gives_score=gives_score))
        elif kind == "LayerNorm":
            layers.append(_layer_norm(checkpoint, folder))
        elif kind == "Normalize":
            if folder and isinstance(
                checkpoint, Checkpoint
            ):  # older releases saved no config for it
                name = f"{folder}/config.json"
                check_config(name, read_json(checkpoint.folder / name), _NORMALIZE)
            layers.append(Normalize())
    return Head(_modes(pooling), layers)


def _layer_norm(checkpoint: AnyCheckpoint, folder: str) -> LayerNorm:
    check_config(name := f"{folder}/config.json", checkpoint.read(name), _LAYER_NORM)
    weights = checkpoint.module_weights(folder)
    weight = weights.read("norm.weight", -1)
    return LayerNorm(weight, weights.read("norm.bias", len(weight)), 1e-5)


def _dense(
    checkpoint: AnyCheckpoint, folder: str, device: torch.device, *, gives_score: bool
) -> Dense:
    config = checkpoint.read(name := f"{folder}/config.json")
    check_config(name, config, _DENSE | ({"module_output_name": ["scores"]} if gives_score else {}))
    activation_path = str(config.get("activation_function", "torch.nn.Tanh"))
    activation = activation_path.rpartition(".")[2]
    if activation not in _ACTIVATIONS or not activation_path.startswith("torch."):
        raise LoadError(f"the activation {activation_path} in {folder} is not supported")
    weights = checkpoint.module_weights(folder)
    outputs, inputs = config["out_features"], config["in_features"]
    weight = weights.read("linear.weight", outputs, inputs).to(device)
    bias = weights.read("linear.bias", outputs).to(device) if config.get("bias", True) else None
    return Dense(weight, bias, _ACTIVATIONS[activation])
