"""Tiny random embedders and rerankers, in transformers' and sentence-transformers' formats."""

import json

import tokenizers
import torch
import transformers

from tests.support.tiny_model import TEMPLATE

WORDS = (
    "the quick brown fox jumps over a lazy dog while seven wizards brew tea for every user yes no"
)
SIZES = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 200,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
_DECODER = {"num_key_value_heads": 2, "head_dim": 16}
_MIXED_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
_MODERN = {"model_type": "modernbert", "local_attention": 8, "cls_token_id": 0, "sep_token_id": 2}
_ALL_BIASES = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
_GEMMA = {"model_type": "gemma3_text", **_DECODER, **_MIXED_WINDOWS}
FAMILIES = {
    "bert": {"model_type": "bert", "layer_norm_eps": 0.01},
    "roberta": {"model_type": "roberta", "hidden_act": "gelu_new"},
    "xlm-roberta": {"model_type": "xlm-roberta", "hidden_size": 52},
    "modernbert": _MODERN,
    "modernbert with biases": _MODERN | _ALL_BIASES | {"classifier_pooling": "mean"},
    "llama": {"model_type": "llama", **_DECODER},
    "mistral": {"model_type": "mistral", "sliding_window": 6, **_DECODER},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, **_DECODER, **_MIXED_WINDOWS},
    "qwen3": {"model_type": "qwen3", **_DECODER},
    "qwen3 both ways": {"model_type": "qwen3", "is_causal": False, **_DECODER},
    "embeddinggemma": _GEMMA | {"use_bidirectional_attention": True},
}
PAIR_TEMPLATE = (
    "{% set by_role = namespace(system='find it') %}"
    "{% for m in messages if m.role == 'system' %}{% set by_role.system = m.content %}{% endfor %}"
    "<|im_start|>{{ by_role.system }}\n"
    "{{ (messages | selectattr('role', 'eq', 'query') | first).content }}\n"
    "{{ (messages | selectattr('role', 'eq', 'document') | first).content }}<|im_end|>\nverdict"
)


def texts(*lengths):
    words = WORDS.split()
    return [" ".join(words[(n + i * i) % len(words)] for i in range(n)) for n in lengths]


def write_tokenizer(folder, *, chat_template=None, frames=True):
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    special = ["<s>", "<pad>", "</s>", "<|im_start|>", "<|im_end|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=special, initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([WORDS, "yes", "no"], trainer)
    if frames:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A </s>", "<s> $A </s> </s>:1 $B:1 </s>:1", [("<s>", 0), ("</s>", 2)]
        )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        eos_token="</s>",
        chat_template=chat_template,
        model_input_names=["input_ids", *["token_type_ids"] * frames, "attention_mask"],
    ).save_pretrained(folder)
    return tokenizer.get_vocab_size()


def write_transformer(folder, auto_class, settings, **tokenizer):
    """With the usual small weights attention is nearly uniform, which hides position bugs."""
    folder.mkdir(parents=True, exist_ok=True)
    sizes = SIZES | {"vocab_size": write_tokenizer(folder, **tokenizer), "num_labels": 1}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**sizes | settings)
    model = getattr(transformers, auto_class).from_config(config)
    for name, values in model.named_parameters():
        if values.ndim == 2:
            values.data.normal_(0, 1.3 * values.shape[1] ** -0.5)
        else:
            values.data.normal_(name.endswith("weight") and "gemma" not in config.model_type, 0.2)
    model.save_pretrained(folder)
    return model.eval()


def write_embedder(folder, settings, *poolings):
    model = write_transformer(folder, "AutoModel", settings)
    listed = [
        {"name": kind, "type": f"sentence_transformers.models.{kind}", "path": path}
        for kind, path in [("Transformer", ""), ("Pooling", "1_Pooling")]
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    pooling = {"embedding_dimension": model.config.hidden_size, "pooling_mode": poolings}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return model


def write_qwen3(folder, auto_class, chat_template=TEMPLATE, **settings):
    """With a chat template and no framing tokens, as Qwen3-Reranker and its conversions have."""
    settings = FAMILIES["qwen3"] | {"max_position_embeddings": 400} | settings
    return write_transformer(
        folder, auto_class, settings, chat_template=chat_template, frames=False
    )


def update(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
