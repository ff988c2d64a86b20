"""What `tokenizer.json` says is what runs, whichever class `tokenizer_config.json` names."""

import json
import shutil

import pytest
import tokenizers
import transformers
from tokenizers import normalizers, pre_tokenizers

from bench.tiny_model import write_tiny_model
from tercet_engine.inputs.tokenizer import Tokenizer

TEXT = "the quick  fox\n\tb a 12 e\u0301 <s>a"


@pytest.fixture
def load_as(monkeypatch):
    """Use the named class, as transformers 5.17 does. Later releases correct a few cases."""

    def load(folder, name, **settings):
        def from_pretrained(folder, **_):
            return getattr(transformers, name).from_pretrained(folder)

        monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", from_pretrained)
        config = {"tokenizer_class": f"{name}Fast", **settings}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        return Tokenizer(folder)

    return load


def edit(folder, **parts):
    stored = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for name, part in parts.items():
        setattr(stored, name, part)
    stored.save(str(folder / "tokenizer.json"))
    return stored


@pytest.mark.parametrize("name", ["Llama", "Gemma", "Qwen2", "GPT2"])
def test_a_byte_level_tokenizer_survives_the_wrong_class(tmp_path, load_as, name):
    split = pre_tokenizers.Split("u", "isolated")
    steps = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    stored = edit(write_tiny_model(tmp_path), pre_tokenizer=steps)
    tokenizer = load_as(tmp_path, f"{name}Tokenizer")
    ids = tokenizer.encode(TEXT, add_special_tokens=True)
    assert (ids, tokenizer.decode(ids)) == (stored.encode(TEXT).ids, TEXT)


def test_the_class_still_supplies_the_end_token(tmp_path, load_as):
    assert load_as(write_tiny_model(tmp_path), "GPT2Tokenizer").eos_token_id == 0


def test_only_llama_2s_own_pipeline_is_left_to_its_class(tmp_path, piece_folder, load_as):
    shutil.copytree(piece_folder, tmp_path, dirs_exist_ok=True)
    spaces = normalizers.Replace(" ", "\u2581")
    stored = edit(tmp_path, normalizer=spaces, pre_tokenizer=None)
    tokenizer = load_as(tmp_path, "LlamaTokenizer")
    assert tokenizer.encode("a b", add_special_tokens=True) == stored.encode("a b").ids
    edit(tmp_path, normalizer=normalizers.Sequence([normalizers.Prepend("\u2581"), spaces]))
    tokenizer = load_as(tmp_path, "LlamaTokenizer", legacy=False)
    assert tokenizer.fast.encode("<s>a", add_special_tokens=False).tokens == ["<s>", "a"]
