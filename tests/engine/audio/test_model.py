"""Whisper's features and logits, against transformers'."""

import json

import numpy as np
import pytest
import torch
from transformers import WhisperFeatureExtractor

from tercet_engine import BlockingEngine, LoadError
from tercet_engine.audio.features import log_mel
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tests.engine.audio.whispers import error, features, our_logits, their_logits, write_whisper
from tests.engine.models.logits import BACKENDS
from tests.support.speech import RATE, recorded


@pytest.mark.parametrize("bins", [80, 128])
def test_the_spectrogram_matches_transformers(bins):
    samples = np.random.default_rng(0).normal(size=5 * RATE).astype(np.float32).cumsum() / 999
    expected = WhisperFeatureExtractor(bins)(samples, sampling_rate=RATE).input_features[0]
    assert np.abs(log_mel(samples, bins).T - expected).max() < 1e-3


def test_logits_match_transformers_on_every_backend(tmp_path, whisper):
    mel = features(128)
    folder = write_whisper(
        tmp_path, whisper, layers=(3, 2), num_mel_bins=128, tie_word_embeddings=False
    )
    expected = their_logits(folder, torch.float32, mel)
    in_bfloat16 = 2 * error(their_logits(folder, torch.bfloat16, mel), expected)
    for backend, dtype in BACKENDS:
        found = error(our_logits(folder, backend, dtype, mel), expected)
        assert found < (1e-4 if dtype == "float32" else in_bfloat16), backend


def test_real_logits_match_transformers(whisper):
    folder, mel = Checkpoint(whisper).folder, features()
    expected = their_logits(folder, torch.float32, mel)
    assert error(our_logits(folder, "reference", "float32", mel), expected) < 1e-4
    in_bfloat16 = 2 * error(their_logits(folder, torch.bfloat16, mel), expected)
    assert error(our_logits(folder, "cpu", "bfloat16", mel), expected) < in_bfloat16


def test_the_widths_of_large_v3_and_turbo_run(tmp_path, whisper):
    shape = {"num_mel_bins": 128, "vocab_size": 51866, "max_target_positions": 12}
    write_whisper(tmp_path, whisper, width=1280, heads=20, layers=(2, 1), **shape)
    with BlockingEngine(tmp_path) as engine:
        tone = np.sin(np.arange(RATE // 2) / 9) * np.linspace(0, 1, RATE // 2)
        assert engine.transcribe(recorded(tone)).duration == 0.5
        assert engine.statistics().generated_tokens


@pytest.mark.parametrize("setting", [{"activation_function": "relu"}, {"num_beams": 5}])
def test_a_setting_that_would_change_the_text_is_refused(tmp_path, whisper, setting):
    config = write_whisper(tmp_path, whisper) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | setting))
    with pytest.raises(LoadError, match=next(iter(setting))):
        BlockingEngine(tmp_path)
