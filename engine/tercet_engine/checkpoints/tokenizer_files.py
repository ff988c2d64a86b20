"""Loads a checkpoint's tokenizer with transformers, and corrects what checkpoints get wrong."""

import json
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from tokenizers import pre_tokenizers

from tercet_engine.checkpoints.configs import read_config
from tercet_engine.checkpoints.gguf.tokenizer import TEKKEN_SPLIT
from tercet_engine.checkpoints.hub import VOCABULARIES
from tercet_engine.checkpoints.tekken import load_tekken
from tercet_engine.checkpoints.text_files import in_plain_utf8, read_json

_LLAMA_2_NORMALIZER = r"Sequence\(normalizers=\[Prepend\([^,]*\), Replace\([^,]*,[^,]*\)\]\)"
_MISTRAL_TYPES = "mistral", "mistral3", "ministral", "pixtral", "voxtral"
_SMALLEST_TEKKEN = 100_000  # Mistral's earlier vocabularies have about 32,000 tokens


def load_tokenizer(folder: Path) -> Any:
    config = read_json(folder / "config.json")
    try:
        with in_plain_utf8(folder) as plain:
            loaded = _load(plain, config)
    except json.JSONDecodeError:
        for name in "tokenizer.json", "special_tokens_map.json", "added_tokens.json":
            read_json(folder / name)  # for an error that names the file
        raise
    if _has_wrong_tekken_split(backend := loaded.backend_tokenizer, config):
        backend.pre_tokenizer[0] = pre_tokenizers.Split(tokenizers.Regex(TEKKEN_SPLIT), "isolated")
    return loaded


def _load(folder: Path, stated: Mapping[str, Any]) -> Any:
    if [name for name in VOCABULARIES if (folder / name).is_file()] == ["tekken.json"]:
        return load_tekken(folder)
    settings = read_json(folder / "tokenizer_config.json")
    # With this keyword, transformers never turns to mistral-common, which has no chat template.
    options = {"fix_mistral_regex": bool(settings.get("fix_mistral_regex"))}
    as_stored = partial(transformers.PreTrainedTokenizerFast.from_pretrained, folder, **options)
    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    has_own_code = "auto_map" in settings and not hasattr(transformers, name)
    if has_own_code and not (folder / "tokenizer.json").is_file():
        raise ValueError("it needs code of its own, which is never run; add a tokenizer.json")
    if has_own_code or name == "MistralCommonBackend":
        return as_stored()
    # Unless it is given a config, AutoTokenizer asks to run an unknown model type's own code.
    is_known = str(stated.get("model_type")) in transformers.CONFIG_MAPPING
    config = read_config(stated) if is_known else transformers.PreTrainedConfig()
    loaded = transformers.AutoTokenizer.from_pretrained(
        folder, trust_remote_code=False, config=config, **options
    )
    is_generic = type(loaded) is transformers.PreTrainedTokenizerFast
    if is_generic or not (folder / "tokenizer.json").is_file():
        return loaded
    return _prefer_stored(as_stored(), loaded, settings)


def _prefer_stored(stored: Any, rebuilt: Any, settings: Mapping[str, Any]) -> Any:
    """Choose between `tokenizer.json` as it is, and what the `tokenizer_class` made of it.

    A class keeps only the file's vocabulary, and builds its own pipeline around that. Checkpoints
    often name the wrong class: with Llama's, DeepSeek's byte-level tokenizers lose all whitespace.
    So the class wins only for the stock pipelines that `tokenizer_config.json` is meant to adjust.
    """
    file, made = stored.backend_tokenizer, rebuilt.backend_tokenizer
    if not isinstance(file.model, tokenizers.models.BPE):
        is_stock = True  # BERT's `do_lower_case`, and the like
    elif file.pre_tokenizer is None:  # Llama 2's `legacy`
        is_stock = re.fullmatch(_LLAMA_2_NORMALIZER, repr(file.normalizer)) is not None
    else:  # RoBERTa's
        is_stock = settings.get("add_prefix_space", False) and all(
            isinstance(x.pre_tokenizer, pre_tokenizers.ByteLevel) for x in (file, made)
        )
    same_bytes = ("ByteLevel" in repr(file.decoder)) == ("ByteLevel" in repr(made.decoder))
    if is_stock and same_bytes and type(file.model) is type(made.model):
        return rebuilt
    for role, token in rebuilt.special_tokens_map.items():  # the class has defaults for these
        if role not in stored.special_tokens_map and file.token_to_id(token) is not None:
            stored.add_special_tokens({role: token})
    return stored


def _has_wrong_tekken_split(tokenizer: tokenizers.Tokenizer, config: Mapping[str, Any]) -> bool:
    """Mistral Small 3.1 and its fine-tunes have Mistral's vocabulary, with Llama 3's pattern.

    transformers' own fix goes by the model type alone, and would spoil any other vocabulary.
    """
    steps = tokenizer.pre_tokenizer
    if not isinstance(steps, pre_tokenizers.Sequence):
        return False
    pieces = ["'T", "he", "123"]  # Tekken's own pattern gives "'The", and each digit
    is_llamas = [piece for piece, _ in steps.pre_tokenize_str("".join(pieces))] == pieces
    has_tekkens_tags = [*map(tokenizer.token_to_id, ["[INST]", "[/INST]"])] == [3, 4]
    is_mistrals = (
        config.get("model_type") in _MISTRAL_TYPES
        and tokenizer.get_vocab_size() > _SMALLEST_TEKKEN
        and tokenizer.token_to_id("<|begin_of_text|>") is None  # which is Llama 3's
    )
    return is_llamas and (has_tekkens_tags or is_mistrals)
