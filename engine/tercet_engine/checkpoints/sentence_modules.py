"""Reads what a sentence-transformers checkpoint does with its transformer's output."""

from collections.abc import Mapping
from typing import Any, Literal

import torch

from tercet_engine.checkpoints.checkpoint import Checkpoint, read_json
from tercet_engine.checkpoints.saved_prompts import SavedPrompts
from tercet_engine.checkpoints.weights.safetensors import Weights
from tercet_engine.models.embedders.pooling import POOLINGS
from tercet_engine.models.heads import Dense, Head, HeadLayer, LayerNorm, Normalize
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
_AFTER_POOLING = {"Dense", "LayerNorm", "Dropout", "Normalize"}
# For each `transformer_task`: the class that computes it, its output, and that feature's name.
_TASKS = {
    "feature-extraction": ("AutoModel", "last_hidden_state", "token_embeddings"),
    "sequence-classification": ("AutoModelForSequenceClassification", "logits", "scores"),
    "text-generation": ("AutoModelForCausalLM", "logits", "causal_logits"),
}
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
}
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
_TEMPLATE_LIMITS = "max_length", "truncation", "padding", "restore_suffix"


class Modules:
    """Raises `LoadError` for an unsupported module, before the transformer is downloaded."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        task, listed = transformer_task(checkpoint), checkpoint.read("modules.json", list)
        if listed and listed[0].get("path") not in (None, "", "."):
            raise LoadError(f"a Transformer in the subfolder {listed[0]['path']} is not supported")
        transformer_settings(checkpoint)
        model, scores = checkpoint.read(_MODEL_CONFIG), is_reranker(checkpoint)
        if scores:
            _check_score_activation(checkpoint)
        else:
            _check(_MODEL_CONFIG, model.get("model_type"), ["SentenceTransformer"], "model_type")
        self.dimensions = kept = model.get("truncate_dim")
        if kept is not None and not (isinstance(kept, int) and kept > 0):
            raise LoadError(f"truncate_dim in {_MODEL_CONFIG} must be a positive integer")
        self.auto_class = _TASKS[task][0]
        self.classifies = task == "sequence-classification"
        self.logits = _logit_tokens(checkpoint, listed[1]) if task == "text-generation" else []
        """The tokens whose logits give the score: for "yes", and perhaps for "no"."""
        self.head = _head(checkpoint, listed, device) if task == "feature-extraction" else None
        """None if the transformer's own head gives the score."""
        self.normalized = bool(listed) and _kind(listed[-1]) == "Normalize"
        self.include_prompt = include_prompt(checkpoint)


def is_classifier(checkpoint: Checkpoint) -> bool:
    stated = checkpoint.config.get("architectures")
    names = stated if isinstance(stated, list) else [stated]
    return any(str(name).endswith("ForSequenceClassification") for name in names)


def is_reranker(checkpoint: Checkpoint) -> bool:
    is_cross_encoder = checkpoint.read(_MODEL_CONFIG).get("model_type") == "CrossEncoder"
    return is_cross_encoder or transformer_task(checkpoint) != "feature-extraction"


def transformer_task(checkpoint: Checkpoint) -> str:
    """What the transformer must give, for the modules that follow it."""
    kinds = [*map(_kind, checkpoint.read("modules.json", list))]
    if kinds in ([], ["Transformer"]) and is_classifier(checkpoint):
        return "sequence-classification"
    if kinds == ["Transformer", "LogitScore"]:
        return "text-generation"
    if kinds[:2] == ["Transformer", "Pooling"] and set(kinds[2:]) <= _AFTER_POOLING:
        return "feature-extraction"
    raise LoadError(
        f"the modules {', '.join(kinds)} are not supported: they must be a Transformer and a "
        "Pooling, and then any Dense, LayerNorm or Normalize; or a Transformer and a LogitScore; "
        "or a ForSequenceClassification Transformer alone"
    )


def transformer_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The Transformer module's config, which older releases named after the model's family."""
    names = [f"sentence_{family}_config.json" for family in _TRANSFORMER_NAMES]
    name = next(filter(checkpoint.read, names), names[0])
    config: dict[str, Any] = checkpoint.read(name) if checkpoint.has_modules else {}
    task, scores = transformer_task(checkpoint), is_reranker(checkpoint)
    if isinstance(modalities := config.get("modality_config"), dict):
        if not scores and ("text" not in modalities or "message" in modalities):
            raise LoadError(
                f"the modality_config in {name} is not supported: it must have a text entry, "
                "and no message entry, which sends every text through the chat template"
            )
        # An entry such as `image+text` is for inputs that have both.
        config["modality_config"] = {k: v for k, v in modalities.items() if "+" not in k}
    _, output, feature = _TASKS[task]
    method = {"method": ["forward"], "method_output_name": [output, [output]]}
    by_task = {
        "transformer_task": [task],
        "module_output_name": [feature],
        "processing_kwargs": {**_OTHER_MODALITIES, "chat_template": ...},
        "modality_config": {
            **_OTHER_MODALITIES,
            "text": method,
            "message": {**method, "format": ...},
        },
    }
    _check(name, config, _TRANSFORMER | by_task)
    for key in _TEMPLATE_LIMITS if scores else ():
        _check(name, template_variables(config).get(key), [], f"chat_template.{key}")
    tokenizer = config.get("tokenizer_args") or config.get("processor_kwargs") or {}
    config["max_seq_length"] = tokenizer.get("model_max_length", config.get("max_seq_length"))
    return config


def template_variables(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    return (settings.get("processing_kwargs") or {}).get("chat_template") or {}


def saved_prompts(checkpoint: Checkpoint) -> SavedPrompts:
    config = checkpoint.read(_MODEL_CONFIG)
    saved = {"query": "", "document": "", **(config.get("prompts") or {})}
    prompts = {name: "" if text is None else text for name, text in saved.items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise LoadError(f"the prompts in {_MODEL_CONFIG} must be texts")
    if (default := config.get("default_prompt_name")) and default not in prompts:
        raise LoadError(f"default_prompt_name in {_MODEL_CONFIG} is {default!r}, which it lacks")
    return SavedPrompts(prompts, prompts[default] if default else "")


def include_prompt(checkpoint: Checkpoint) -> bool:
    """Whether a prompt's tokens are pooled with the text's."""
    if transformer_task(checkpoint) != "feature-extraction":
        return True
    pooling = checkpoint.read("modules.json", list)[1]
    return bool(checkpoint.read(f"{pooling['path']}/config.json").get("include_prompt", True))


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


def _kind(module: Mapping[str, Any]) -> str:
    class_path = str(module.get("type"))
    is_builtin = class_path.startswith("sentence_transformers.")
    return class_path.rpartition(".")[2] if is_builtin else class_path


def _modes(config: Mapping[str, Any]) -> list[str]:
    flagged = [m for m in POOLINGS if config.get(f"pooling_mode_{_LEGACY_NAMES.get(m, m)}")]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = [named] if isinstance(named, str) else list(named)
    if unknown := set(modes).difference(POOLINGS):
        raise LoadError(f"the pooling mode {min(unknown)} is not supported")
    return modes


def _check_score_activation(checkpoint: Checkpoint) -> None:
    """A score is always the sigmoid of the logit, whether or not the checkpoint asks for one."""
    config = checkpoint.config
    stated = (
        checkpoint.read(_MODEL_CONFIG).get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    if stated and str(stated).rpartition(".")[2] not in ("Identity", "Sigmoid"):
        raise LoadError(f"a reranker whose activation_fn is {stated} is not supported")


def _logit_tokens(checkpoint: Checkpoint, module: Mapping[str, Any]) -> list[int]:
    config = checkpoint.read(name := f"{module['path']}/config.json")
    _check(name, config, _LOGIT_SCORE)
    true, false = config.get("true_token_id"), config.get("false_token_id")
    tokens = [true] if false is None else [true, false]
    size = (checkpoint.config.get("text_config") or checkpoint.config).get("vocab_size", 2**31)
    if not all(isinstance(token, int) and 0 <= token < size for token in tokens):
        raise LoadError(f"true_token_id and false_token_id in {name} must be the model's token ids")
    return tokens


def _head(checkpoint: Checkpoint, listed: list[Any], device: torch.device) -> Head:
    pooling = checkpoint.read(name := f"{listed[1]['path']}/config.json")
    _check(name, pooling, _POOLING)
    if (
        is_reranker(checkpoint)
        and saved_prompts(checkpoint).default
        and not include_prompt(checkpoint)
    ):
        raise LoadError("a reranker's prompt that is left out of the pooling is not supported")
    layers: list[HeadLayer] = []
    for module in listed[2:]:
        kind, folder = _kind(module), module.get("path")
        if kind == "Dense":
            gives_score = module is listed[-1] and is_reranker(checkpoint)
            layers.append(_dense(checkpoint, folder, device, gives_score=gives_score))
        elif kind == "LayerNorm":
            layers.append(_layer_norm(checkpoint, folder))
        elif kind == "Normalize":
            if folder:  # older releases saved no config for it
                name = f"{folder}/config.json"
                _check(name, read_json(checkpoint.folder / name), _NORMALIZE)
            layers.append(Normalize())
    return Head(_modes(pooling), layers)


def _layer_norm(checkpoint: Checkpoint, folder: str) -> LayerNorm:
    _check(name := f"{folder}/config.json", checkpoint.read(name), _LAYER_NORM)
    weights = Weights(checkpoint.weight_files(folder))
    weight = weights.read("norm.weight", -1)
    return LayerNorm(weight, weights.read("norm.bias", len(weight)), 1e-5)


def _dense(
    checkpoint: Checkpoint, folder: str, device: torch.device, *, gives_score: bool
) -> Dense:
    config = checkpoint.read(name := f"{folder}/config.json")
    _check(name, config, _DENSE | ({"module_output_name": ["scores"]} if gives_score else {}))
    activation_path = str(config.get("activation_function", "torch.nn.Tanh"))
    activation = activation_path.rpartition(".")[2]
    if activation not in _ACTIVATIONS or not activation_path.startswith("torch."):
        raise LoadError(f"the activation {activation_path} in {folder} is not supported")
    weights = Weights(checkpoint.weight_files(folder))
    outputs, inputs = config["out_features"], config["in_features"]
    weight = weights.read("linear.weight", outputs, inputs).to(device)
    bias = weights.read("linear.bias", outputs).to(device) if config.get("bias", True) else None
    return Dense(weight, bias, _ACTIVATIONS[activation])
