import json
from pathlib import Path

import pytest
import tokenizers

from tercet_engine.inputs.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def piece_folder(tmp_path_factory):
    """A tokenizer of Llama 2's kind: it strips a first space, falls back to bytes, adds a BOS."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    names += ["\u2581", "a", "b", "\u2581a", "\u2581b"]
    model = tokenizers.models.BPE(
        {name: index for index, name in enumerate(names)},
        [("\u2581", "a"), ("\u2581", "b")],
        byte_fallback=True,
    )
    tokenizer, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    tokenizer.add_special_tokens(names[:3])
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("\u2581", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    folder = tmp_path_factory.mktemp("pieces")
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": "{{ bos_token }}{% for m in messages %}{{ m.content }}</s>{% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text("{}")
    return folder


@pytest.fixture(scope="session")
def pieces(piece_folder):
    return Tokenizer(piece_folder)


@pytest.fixture(scope="session")
def llama_cpp():
    """Its source, which `make test` downloads."""
    if not (folder := Path(__file__).parents[2] / "build" / "llama.cpp").is_dir():
        pytest.skip("llama.cpp's source is missing; run `make build/llama.cpp`")
    return folder
