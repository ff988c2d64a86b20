"""Tokenizers from llama.cpp's vocabulary files, beside which it keeps transformers' ids."""

import unicodedata

import pytest
from gguf import TokenType
from transformers import LlamaTokenizer
from transformers.tokenization_utils_base import generate_merges

from tercet_engine.checkpoints.gguf.files import read_gguf
from tercet_engine.checkpoints.gguf.tokenizer import GgufVocabulary
from tercet_engine.inputs.tokenizer import Tokenizer


def read(llama_cpp, name):
    """The metadata, and each sample text's ids."""
    path = llama_cpp / "models" / f"ggml-vocab-{name}.gguf"
    texts, ids = (path.with_suffix(f".gguf.{end}").read_bytes().decode() for end in ("inp", "out"))
    pairs = zip(texts.split("\n__ggml_vocab_test__\n")[:-1], ids.splitlines(), strict=False)
    return read_gguf([path]).metadata, {text: [*map(int, line.split())] for text, line in pairs}


def tokenizer_of(metadata):
    vocabulary = GgufVocabulary(metadata)
    return Tokenizer(vocabulary.tokenizer(), vocabulary.settings())


def assert_encodes(tokenizer, expected):
    assert len(expected) > 40
    assert tokenizer.encode_all([*expected], add_special_tokens=False) == [*expected.values()]


@pytest.mark.parametrize(
    ("name", "bos"),
    [
        ("gpt-2", []),
        ("llama-bpe", [128000]),
        ("qwen2", []),
        ("qwen35", []),
        ("refact", []),
        ("deepseek-coder", [32013]),
        ("phi-3", [1]),
        ("gemma-4", [2]),
    ],
)
def test_the_ids_are_those_of_transformers(llama_cpp, name, bos):
    metadata, expected = read(llama_cpp, name)
    # Qwen3.5's samples of combining marks are for llama.cpp, which does not apply its NFC.
    expected = {
        text: ids for text, ids in expected.items() if unicodedata.is_normalized("NFC", text)
    }
    assert_encodes(tokenizer := tokenizer_of(metadata), expected)
    assert [*map(tokenizer.decode, expected.values())] == [*expected]
    assert tokenizer.bos_and_eos() == (bos, [])


def test_a_sentencepiece_vocabulary_matches_the_class_of_transformers(llama_cpp):
    metadata, samples = read(llama_cpp, "llama-spm")
    tokens, scores = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "scores"))
    ids = {token: index for index, token in enumerate(tokens)}
    theirs = LlamaTokenizer(ids, generate_merges(ids, dict(zip(tokens, scores, strict=True))))
    texts = [*samples, "<s>[INST] Hi [/INST] Hello</s> again"]
    expected = {text: theirs.encode(text, add_special_tokens=False) for text in texts}
    assert_encodes(tokenizer_of(metadata), expected)


def test_gemma_3s_form_of_the_vocabulary_needs_no_merges(llama_cpp):
    metadata, expected = read(llama_cpp, "gemma-4")
    tokens, kinds = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    for index, token in enumerate(tokens):
        if len(token) > 1 and set(token) == {"\u2581"}:
            tokens[index], kinds[index] = " " * len(token), TokenType.USER_DEFINED
    del metadata["tokenizer.ggml.merges"]
    metadata["tokenizer.ggml.model"] = "llama"
    metadata["tokenizer.ggml.scores"] = [-index for index in range(len(tokens))]
    assert_encodes(tokenizer_of(metadata), expected)


def test_berts_ids_are_those_of_transformers(llama_cpp):
    metadata, expected = read(llama_cpp, "bert-bge")
    assert_encodes(tokenizer := tokenizer_of(metadata), expected)
    assert tokenizer.bos_and_eos() == ([101], [102])


def test_xlm_robertas_ids_are_those_of_transformers(llama_cpp):
    metadata = read_gguf([llama_cpp / "models/ggml-vocab-nomic-bert-moe.gguf"]).metadata
    metadata["general.architecture"] = "bert"
    found = tokenizer_of(metadata).fast.encode(" Héllo,  \ufb01ne\u3000東京\n", "①")
    assert found.ids == [0, 88064, 9284, 4, 5885, 6, 22888, 2, 2, 106, 2]
