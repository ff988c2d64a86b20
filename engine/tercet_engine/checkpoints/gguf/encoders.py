"""Restates a GGUF embedder or reranker as the files that sentence-transformers would have saved.

The converter records neither saved prompts nor whether vectors are normalized. As in llama.cpp and
Ollama, they always are.
"""

import logging
import re
from typing import Any

from gguf import PoolingType

from tercet_engine.checkpoints.gguf.configs import DECODERS, Config, Family, restate_config
from tercet_engine.checkpoints.gguf.metadata import Metadata
from tercet_engine.types.errors import LoadError

logger = logging.getLogger(__name__)

DENSE = re.compile(r"(dense_\d)\.(weight|bias)")
"""The tensors of a layer that follows the pooling."""

_POOLINGS = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}
_SCORE = "cls.output.weight"


def is_encoder(meta: Metadata) -> bool:
    pools = meta.get("pooling_type", PoolingType.NONE) != PoolingType.NONE
    return meta.architecture in _ENCODERS or pools or not meta.get("attention.causal", True)


def restate_encoder(meta: Metadata) -> dict[str, Any]:
    """Each JSON file, by its name."""
    dense = sorted({match[1] for match in map(DENSE.fullmatch, meta.file.tensors) if match})
    for key in "classifier.output_labels", "embedding_length_out":  # the tensors' shapes say these
        meta.get(key, None)
    files = {f"{name}/config.json": _dense(meta, name) for name in dense}
    config = restate_config(meta, DECODERS | _ENCODERS)
    if meta.architecture in DECODERS and not meta.get("attention.causal", True):
        config["is_causal"] = False
    if meta.architecture == "gemma-embedding" and not dense:
        logger.warning(
            "this file lacks EmbeddingGemma's dense layers, so its vectors are not the original's; "
            "convert it with --sentence-transformers-dense-modules"
        )
    if _SCORE in meta.file.tensors:
        return {"config.json": config | _classifier(meta)}
    if (pooling := _POOLINGS.get(meta.get("pooling_type", None))) is None:
        raise LoadError(
            "the GGUF file says neither how to pool its vectors nor how to score a pair; "
            "convert a folder that has the model's modules.json"
        )
    modules = [("Transformer", ""), ("Pooling", "pooling"), *(("Dense", name) for name in dense)]
    return files | {
        "config.json": config,
        "modules.json": [
            {"type": f"sentence_transformers.models.{kind}", "path": path}
            for kind, path in (*modules, ("Normalize", ""))
        ],
        "pooling/config.json": {"pooling_mode": pooling},
    }


def _dense(meta: Metadata, name: str) -> Config:
    outputs, inputs = meta.file.tensors[f"{name}.weight"].shape
    for side in "in", "out":
        meta.get(f"{name}_feat_{side}", None)
    return {
        "in_features": inputs,
        "out_features": outputs,
        "bias": f"{name}.bias" in meta.file.tensors,
        "activation_function": "torch.nn.Identity",
    }


def _classifier(meta: Metadata) -> Config:
    if meta.architecture == "bert" and "cls.weight" not in meta.file.tensors:
        raise LoadError(
            "llama.cpp's converter has left out this BERT reranker's pooler, without which its "
            "scores are wrong; serve the model's safetensors"
        )
    shape = meta.file.tensors[_SCORE].shape
    is_yes_or_no = meta.get("classifier.output_labels", None) == ["yes", "no"]
    labels = 1 if is_yes_or_no or len(shape) == 1 else shape[0]
    return {"architectures": ["ForSequenceClassification"], "num_labels": labels}


def _encoder(meta: Metadata, model_type: str) -> Config:
    tensors, layers = meta.file.tensors, meta.get("block_count")
    if "token_embd.weight" not in tensors:
        raise LoadError("the weights lack the tensor token_embd.weight")
    if not 0 < layers < len(tensors):
        raise LoadError(f"the GGUF metadata has {layers} layers, which does not fit its tensors")
    eps = meta.get("attention.layer_norm_rms_epsilon", None)  # ModernBERT's may be under this name
    types = tensors.get("token_types.weight")
    return {
        "model_type": model_type,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "type_vocab_size": types.rows if types else 0,
        "hidden_size": meta.size("embedding_length"),
        "intermediate_size": meta.size("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": meta.size("attention.head_count"),
        "max_position_embeddings": meta.positive("context_length"),
        "layer_norm_eps": meta.positive("attention.layer_norm_epsilon", eps or 0),
        "pad_token_id": meta.file.metadata.get("tokenizer.ggml.padding_token_id", 0),
    }


def _bert(meta: Metadata) -> Config:
    """RoBERTa and DistilBERT too. The converter cuts off the positions that RoBERTa skips."""
    return _encoder(meta, "bert") | {"hidden_act": meta.get("hidden_activation", "gelu")}


def _nomic_bert(meta: Metadata) -> Config:
    config = _encoder(meta, "nomic_bert")
    heads = meta.size("attention.head_count_kv", config["num_attention_heads"])
    return config | {
        "num_key_value_heads": heads,
        "head_dim": meta.size("attention.key_length", config["hidden_size"] // max(heads, 1)),
        "rope_parameters": _rope(meta, "rope.freq_base", 1000.0),
    }


def _modernbert(meta: Metadata) -> Config:
    config = _encoder(meta, "modernbert")
    period = meta.positive("attention.sliding_window_pattern", 3)
    kinds = ["full_attention", *["sliding_attention"] * min(period - 1, len(meta.file.tensors))]
    meta.get("rope.scaling.type", None)  # always "none"
    return config | {
        "norm_eps": config["layer_norm_eps"],
        "hidden_activation": meta.get("hidden_activation", "gelu"),
        "local_attention": meta.get("attention.sliding_window"),
        "layer_types": [kinds[index % period] for index in range(config["num_hidden_layers"])],
        "rope_parameters": {
            "full_attention": _rope(meta, "rope.freq_base", 160000.0),
            "sliding_attention": _rope(meta, "rope.freq_base_swa", 10000.0),
        },
        "classifier_pooling": _POOLINGS[meta.get("classifier.pooling_type", PoolingType.MEAN)],
        "classifier_activation": meta.get("classifier.activation", "gelu"),
        "classifier_bias": meta.has_tensor("cls.bias"),
        **dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"]),
    }


def _rope(meta: Metadata, key: str, default: float) -> Config:
    return {"rope_type": "default", "rope_theta": meta.positive(key, default)}


_ENCODERS: dict[str, Family] = {
    "bert": _bert,
    "nomic-bert": _nomic_bert,
    "modern-bert": _modernbert,
    "gemma-embedding": lambda meta: (
        DECODERS["gemma3"](meta) | {"use_bidirectional_attention": True}
    ),
}
