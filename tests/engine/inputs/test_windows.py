"""A long text is tokenized in windows, with the same result."""

import random
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tercet_engine.inputs import tokenizer as tokenizer_module
from tercet_engine.inputs import windows
from tercet_engine.inputs.tokenizer import Tokenizer

PARTS = ["x", " ", "\n", "12", "漢字", "😀", "e\u0301", "<|im_end|>", "</s>", "'s", "the fox. "]


@pytest.fixture
def sizes(monkeypatch):
    """Of each text in which a cut is looked for."""

    def find_cut(tokenizer, window, encoding):
        seen.append(len(window))
        return stock(tokenizer, window, encoding)

    seen, stock = [], windows._find_cut
    monkeypatch.setattr(windows, "_find_cut", find_cut)
    monkeypatch.setattr(windows, "WINDOW", 600)
    monkeypatch.setattr(windows, "_MARGIN", 200)
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["smol_folder", "piece_folder", "minilm_folder"])
def test_windows_give_the_tokens_of_the_whole_text(request, folder, sizes):
    tokenizer, pick = Tokenizer(request.getfixturevalue(folder)), random.Random(0)
    texts = [
        "".join(pick.choice(PARTS) * pick.choice([1, 1, 2, 3, 30, 700]) for _ in range(length))
        for length in [0, 1, 2, 30] * 4
    ]
    assert tokenizer.encode_all(texts) == [tokenizer.fast.encode(text).ids for text in texts]
    assert len(sizes) > 40


@pytest.mark.parametrize("part", ["x", "12", "😀", "the fox. "])
def test_a_huge_text_is_counted_only_until_it_is_too_long(smol_folder, sizes, monkeypatch, part):
    monkeypatch.setattr(tokenizer_module, "_COUNTED_ABOVE", 1000)
    assert Tokenizer(smol_folder).fewest_tokens(part * (30_000 // len(part)), 1000) == 1000
    assert max(sizes) < 610
    assert sum(sizes) < 10_000


@pytest.fixture
def minilm_folder(minilm):
    return Path(snapshot_download(minilm, allow_patterns=["*.json"]))
