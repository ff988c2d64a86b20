"""What `tokenizer.json` says is what runs, whichever class `tokenizer_config.json` names."""

import json
import shutil

import pytest
import tokenizers
import transformers
from tokenizers import normalizers, pre_tokenizers
from transformers.models.auto import tokenization_auto

from tercet_engine.inputs.tokenizer import Tokenizer
from tests.helpers import extended
from tests.support.tiny_model import write_tiny_model

TEXT = "the quick  fox\n\tb a 12 e\u0301 <s>a"
CASES = "'The\n123"
LLAMA_3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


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


def write_with_split(folder, pattern, model_type, tags, size=0):
    """Every piece of `CASES` is a token, so the ids show how the text was split."""
    words = ["'T", "he", "'The", "123"]
    names = [*tags, *sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    names += map("<{}>".format, range(len(names), size))
    model = tokenizers.models.BPE({n: i for i, n in enumerate(names)}, [], ignore_merges=True)
    tokenizer = tokenizers.Tokenizer(model)
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"model_type": model_type, "transformers_version": "4.50.0"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return tokenizer


def test_mistral_smalls_split_is_fixed_as_transformers_fixes_it(tmp_path):
    stored = write_with_split(tmp_path, LLAMA_3_SPLIT, "mistral3", [], size=100_001)
    fixed = transformers.AutoTokenizer.from_pretrained(tmp_path, fix_mistral_regex=True)
    ours = Tokenizer(tmp_path)
    assert ours.encode(CASES, add_special_tokens=False) == fixed.encode(CASES)
    assert fixed.encode(CASES) != stored.encode(CASES).ids
    assert ours.fast.pre_tokenizer.__getstate__() == (
        fixed.backend_tokenizer.pre_tokenizer.__getstate__()
    )


@pytest.mark.parametrize(
    ("model_type", "tags", "size", "is_fixed"),
    [
        ("llava", ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"], 0, True),
        ("llama", [], 0, False),
        ("mistral", [], 0, False),
        extended("mistral", ["<|begin_of_text|>"], 100_001, False),
    ],
)
def test_only_mistrals_vocabulary_gets_that_fix(tmp_path, model_type, tags, size, is_fixed):
    stored = write_with_split(tmp_path, LLAMA_3_SPLIT, model_type, tags, size)
    ids = Tokenizer(tmp_path).encode(CASES, add_special_tokens=False)
    assert (ids != stored.encode(CASES).ids) == is_fixed


@pytest.mark.parametrize("settings", [{}, {"tokenizer_class": "MistralCommonBackend"}])
def test_mistral_common_is_never_used(tmp_path, monkeypatch, settings):
    """As if it were installed: transformers then prefers it, for a folder with a tekken.json."""
    monkeypatch.setitem(
        tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend"
    )
    monkeypatch.setattr(tokenization_auto, "_use_mistral_format", lambda *_, **__: True)
    path = write_tiny_model(tmp_path, model_type="mistral") / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    assert Tokenizer(tmp_path).eos_token_id == 2
