"""Our decoder against transformers' own."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.engine.models.families import filled, rewrite
from tests.engine.models.logits import BACKENDS, ENDS, SHAPES, TOKENS, ReferenceLogits, our_logits
from tests.support.scoring import divergence, scorer
from tests.support.tiny_model import write_tiny_model


@pytest.mark.parametrize("shape", SHAPES)
def test_tiny_models_match_transformers(tmp_path, shape):
    model = write_tiny_model(tmp_path, **SHAPES[shape])
    expected = ReferenceLogits(model, TOKENS)
    for backend, dtype in BACKENDS:
        error = expected.error(our_logits(model, backend, dtype, TOKENS))
        assert error < expected.allowed[dtype], (backend, dtype)


def test_smollm2_matches_transformers(smol_folder):
    text = " ".join(f"On day {day} the ferry left the harbour before dawn." for day in range(15))
    tokens = AutoTokenizer.from_pretrained(smol_folder).encode(text)[: ENDS[-1]]
    expected = ReferenceLogits(smol_folder, tokens)
    for backend, dtype in BACKENDS:
        error = expected.error(our_logits(smol_folder, backend, dtype, tokens))
        assert error < expected.allowed[dtype], (backend, dtype)


@pytest.mark.parametrize(
    ("mistake", "zeroed"), [({"rope_theta": 20000.0}, "^$"), ({}, "attn.*bias"), ({}, "mlp.*bias")]
)
def test_the_comparison_catches_a_wrong_rope_or_bias(tmp_path, mistake, zeroed):
    model = write_tiny_model(tmp_path / "right", attention_bias=True, mlp_bias=True)
    wrong = rewrite(shutil.copytree(model, tmp_path / "wrong"), filled(zeroed, 0), **mistake)
    expected = ReferenceLogits(model, TOKENS)
    for backend, dtype in BACKENDS:
        assert expected.error(our_logits(wrong, backend, dtype, TOKENS)) > expected.allowed[dtype]


def test_a_sharded_float16_checkpoint_matches_transformers(tiny, tmp_path):
    theirs = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float16)
    theirs.save_pretrained(tmp_path, max_shard_size="50KB")
    shutil.copy(tiny / "tokenizer.json", tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    expected = ReferenceLogits(tmp_path, TOKENS)
    for backend, dtype in BACKENDS:
        error = expected.error(our_logits(tmp_path, backend, dtype, TOKENS))
        assert error < expected.allowed[dtype], (backend, dtype)


def test_a_quantized_real_model_stays_close(smol, smol_folder):
    text = (Path(__file__).parents[3] / "LICENSE").read_text()
    passage = " ".join(text.split()[200:400])
    tokens = AutoTokenizer.from_pretrained(smol_folder).encode(passage)[:192]
    exact, int8, int4 = (scorer(smol, "cpu", bits)(tokens) for bits in (None, 8, 4))
    assert 0 < divergence(exact, int8) < 0.004
    assert 0.004 < divergence(exact, int4) < 0.25
    int8_cache = scorer(smol, "cpu", None, kv_dtype="int8")(tokens)
    assert 0 < divergence(exact, int8_cache) < divergence(exact, int8)
