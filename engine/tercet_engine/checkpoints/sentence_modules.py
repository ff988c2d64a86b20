"""Reads the settings of a sentence-transformers checkpoint, and refuses those that we lack."""

from collections.abc import Mapping
from typing import Any

from tercet_engine.checkpoints.saved_prompts import SavedPrompts
from tercet_engine.checkpoints.sources import AnyCheckpoint
from tercet_engine.types.errors import LoadError

_AFTER_POOLING = {"Dense", "LayerNorm", "Dropout", "Normalize"}
# For each `transformer_task`: the class that computes it, its output, and that feature's name.
TASKS = {
    "feature-extraction": ("AutoModel", "last_hidden_state", "token_embeddings"),
    "sequence-classification": ("AutoModelForSequenceClassification", "logits", "scores"),
    "text-generation": ("AutoModelForCausalLM", "logits", "causal_logits"),
}
MODEL_CONFIG = "config_sentence_transformers.json"
_FAMILIES = "bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"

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
_TEMPLATE_LIMITS = "max_length", "truncation", "padding", "restore_suffix"


class SentenceConfig:
    """A classifier that has none of these files gets the defaults."""

    def __init__(self, checkpoint: AnyCheckpoint) -> None:
        self.model = checkpoint.read(MODEL_CONFIG)
        self.modules = checkpoint.read("modules.json", list)
        self.task = _transformer_task([*map(kind_of, self.modules)], checkpoint)
        """What the transformer must give, for the modules that follow it."""
        pools = self.task == "feature-extraction"
        self.is_reranker = self.model.get("model_type") == "CrossEncoder" or not pools
        self.transformer = _transformer_settings(checkpoint, self.task, scores=self.is_reranker)
        self.prompts = _saved_prompts(self.model)
        pooling = checkpoint.read(f"{self.modules[1]['path']}/config.json") if pools else {}
        self.include_prompt = bool(pooling.get("include_prompt", True))
        """Whether a prompt's tokens are pooled with the text's."""


def is_encoder(checkpoint: AnyCheckpoint) -> bool:
    """Whether it computes each input in one pass, and generates nothing."""
    return checkpoint.has_modules or _is_classifier(checkpoint)


def _is_classifier(checkpoint: AnyCheckpoint) -> bool:
    stated = checkpoint.config.get("architectures")
    names = stated if isinstance(stated, list) else [stated]
    return any(str(name).endswith("ForSequenceClassification") for name in names)


def _transformer_task(kinds: list[str], checkpoint: AnyCheckpoint) -> str:
    if kinds in ([], ["Transformer"]) and _is_classifier(checkpoint):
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


def _transformer_settings(checkpoint: AnyCheckpoint, task: str, *, scores: bool) -> dict[str, Any]:
    """The Transformer module's config, which older releases named after the model's family."""
    names = [f"sentence_{family}_config.json" for family in _FAMILIES]
    name = next(filter(checkpoint.read, names), names[0])
    config: dict[str, Any] = checkpoint.read(name) if checkpoint.has_modules else {}
    if isinstance(modalities := config.get("modality_config"), dict):
        if not scores and ("text" not in modalities or "message" in modalities):
            raise LoadError(
                f"the modality_config in {name} is not supported: it must have a text entry, "
                "and no message entry, which sends every text through the chat template"
            )
        # An entry such as `image+text` is for inputs that have both.
        config["modality_config"] = {k: v for k, v in modalities.items() if "+" not in k}
    _, output, feature = TASKS[task]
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
    check_config(name, config, _TRANSFORMER | by_task)
    for key in _TEMPLATE_LIMITS if scores else ():
        check_config(name, template_variables(config).get(key), [], f"chat_template.{key}")
    tokenizer = config.get("tokenizer_args") or config.get("processor_kwargs") or {}
    config["max_seq_length"] = tokenizer.get("model_max_length", config.get("max_seq_length"))
    return config


def template_variables(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    return (settings.get("processing_kwargs") or {}).get("chat_template") or {}


def _saved_prompts(config: Mapping[str, Any]) -> SavedPrompts:
    saved = {"query": "", "document": "", **(config.get("prompts") or {})}
    prompts = {name: "" if text is None else text for name, text in saved.items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise LoadError(f"the prompts in {MODEL_CONFIG} must be texts")
    if (default := config.get("default_prompt_name")) and default not in prompts:
        raise LoadError(f"default_prompt_name in {MODEL_CONFIG} is {default!r}, which it lacks")
    return SavedPrompts(prompts, prompts[default] if default else "")


def check_config(file: str, value: Any, allowed: Any, key: str = "") -> None:
    """Refuse a setting that would change the vector, and that we do not apply."""
    if allowed is ... or (isinstance(allowed, list) and value in allowed):
        return
    if isinstance(allowed, dict) and isinstance(value, dict):
        for name, item in value.items():
            check_config(file, item, allowed.get(name, []), f"{key}.{name}".lstrip("."))
    # A nested key overrides a default of transformers, so it counts even if it is false.
    elif value or ("." in key and value not in (None, {})):
        raise LoadError(f"{file} sets {key} to {value!r}, which is not supported")


def kind_of(module: Mapping[str, Any]) -> str:
    class_path = str(module.get("type"))
    is_builtin = class_path.startswith("sentence_transformers.")
    return class_path.rpartition(".")[2] if is_builtin else class_path
