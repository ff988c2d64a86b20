"""A small random Whisper, and its logits from our device and from transformers."""

import shutil

import numpy as np
import torch
from transformers import WhisperConfig, WhisperForConditionalGeneration

from tercet_engine.audio.device import LocalSpeechDevice
from tercet_engine.audio.features import log_mel
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.checkpoints.whisper import read_whisper_config
from tercet_engine.models.whisper import Whisper
from tercet_engine.types.speech import Decoding, WindowPass
from tercet_kernels.selection import choose_backend

TOKENS = [7, 90, 31, 5, 64, 12]
_PROMPT = 4  # of those; the others go one at a time


def write_whisper(folder, tokenizer, width=64, heads=2, layers=(2, 2), **own):
    torch.manual_seed(0)
    sizes = {"d_model": width, "vocab_size": 100, "pad_token_id": 0, "bos_token_id": 0}
    for side, count in zip(("encoder", "decoder"), layers, strict=True):
        sizes |= {f"{side}_layers": count, f"{side}_attention_heads": heads, f"{side}_ffn_dim": 96}
    ends = {"eos_token_id": 0, "decoder_start_token_id": 1, "begin_suppress_tokens": None}
    model = WhisperForConditionalGeneration(WhisperConfig(**sizes | ends | own))
    for name, weight in model.named_parameters():
        scale = 0.3 if weight.ndim == 1 else 1.5 * weight[0].numel() ** -0.5
        weight.data.normal_(name.endswith("norm.weight"), scale)
    model.to(torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Checkpoint(tokenizer).folder / name, folder)
    return folder


def features(bins=80):
    noise = np.random.default_rng(0).normal(size=200_000) * np.sin(np.arange(200_000) / 999)
    return log_mel(noise.astype(np.float32), bins)


def our_logits(folder, backend, dtype, mel, device="cpu"):
    chosen, checkpoint = choose_backend(backend, device, dtype, None, 2), Checkpoint(str(folder))
    assert chosen.name.startswith(backend)
    config = read_whisper_config(checkpoint)
    model = Whisper(config, checkpoint.weights({}), chosen, None)
    run, rows = LocalSpeechDevice(model, config, chosen, 2).logits, []
    for end in range(_PROMPT, len(TOKENS) + 1):
        start = 0 if end == _PROMPT else end - 1
        window = WindowPass(
            1, None if start else mel, start, TOKENS[start:end], (), Decoding((), 0, 0)
        )
        rows.append(run([window])[0].copy())
    return torch.tensor(np.stack(rows))


def their_logits(folder, dtype, mel):
    model = WhisperForConditionalGeneration.from_pretrained(folder, dtype=dtype)
    with torch.no_grad():
        audio = torch.tensor(mel.T[None], dtype=dtype)
        output = model(audio, decoder_input_ids=torch.tensor([TOKENS]))
    return output.logits[0, _PROMPT - 1 :].float()


def error(logits, expected):
    return float((logits - expected).norm() / expected.norm())
