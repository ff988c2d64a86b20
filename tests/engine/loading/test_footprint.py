"""The estimate of a quantized checkpoint's memory, against what its load allocates."""

import numpy as np
import pytest
import torch

from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.loading.memory.footprint import footprint_of
from tercet_engine.models.decoder import load_decoder
from tercet_engine.models.families.registry import read_architecture
from tercet_engine.models.shard import UNSHARDED
from tercet_kernels.cpu.loading import cpu_backend
from tercet_kernels.cpu.packing import pack
from tests.engine.checkpoints.weights.test_quantization import FORMATS
from tests.engine.models.families import rewrite
from tests.support.tiny_model import write_tiny_model

EIGHT_BITS = {r"+:.*(up|o)_proj": {"bits": 8, "group_size": 32}}
MLP_ONLY = {"group_0": {"targets": ["re:.*mlp"], "weights": {"type": "int", "num_bits": 4}}}
NAMES = [f"model.layers.{layer}.self_attn.{each}_proj" for layer in (0, 1) for each in "qkvo"]


def write(folder, format, settings):
    """The MLPs are quantized, and the attention, which is larger, is not."""
    (quantized, usual), random = FORMATS[format], np.random.default_rng(0)

    def change(tensors):
        for name in [name for name in tensors if ".mlp." in name]:
            stored, _ = quantized(name, tuple(tensors.pop(name).shape), random)
            tensors |= {name.replace("weight", last): its for last, its in stored.items()}
        return tensors

    write_tiny_model(folder, hidden_size=256, intermediate_size=512, head_dim=128)
    return rewrite(folder, change, quantization_config=usual | settings)


def estimate(folder, bits=None):
    checkpoint = Checkpoint(str(folder))
    footprint = footprint_of(read_architecture(checkpoint.config), checkpoint, UNSHARDED)
    return footprint.weight_bytes(torch.bfloat16, bits, compresses=cpu_backend(None, 1).compresses)


@pytest.fixture
def allocated(monkeypatch):
    def load(folder, bits=None):
        checkpoint, backend = Checkpoint(str(folder)), cpu_backend(None, 1, torch.bfloat16)
        tensors.clear()
        load_decoder(read_architecture(checkpoint.config), checkpoint.weights({}), backend, 8, bits)
        return pytest.approx(sum(each.nbytes for each in tensors if each is not None), rel=0.03)

    def packed(*arguments, **options):
        matrix = pack(*arguments, **options)
        tensors.extend(matrix.tensors)
        return matrix

    tensors = []
    monkeypatch.setattr("tercet_kernels.cpu.backend.pack", packed)
    return load


@pytest.mark.parametrize(
    ("format", "bits"),
    [
        *((each, None) for each in ("int4", "int8 by channel", "NVFP4", "GPTQ with overrides")),
        ("FP8 by tensor", None),
        ("FP8 by tensor", 4),
    ],
)
def test_the_tensors_tell_what_the_config_does_not(tmp_path, allocated, format, bits):
    folder = write(tmp_path, format, {"dynamic": {}})
    assert estimate(folder, bits) == allocated(folder, bits)


@pytest.mark.parametrize(
    ("format", "settings"),
    [
        ("int4", {"ignore": ["lm_head", r"re:.*self_attn\..*"]}),
        ("int4", {"ignore": [name.replace("model.", "model.language_model.") for name in NAMES]}),
        ("int4", {"config_groups": MLP_ONLY}),
        ("FP8 by tensor", {"modules_to_not_convert": ["self_attn"]}),
        ("FP8 by tensor", {"ignored_layers": NAMES}),
        ("ModelOpt NVFP4", {"exclude_modules": ["model.layers.*.self_attn*"]}),
        ("GPTQ with overrides", {"dynamic": {"-:.*self_attn": {}, **EIGHT_BITS}}),
    ],
)
def test_the_config_tells_before_the_download(tmp_path, allocated, format, settings):
    expected = allocated(folder := write(tmp_path, format, settings))
    (folder / "model.safetensors").unlink()
    assert estimate(folder) == expected


@pytest.mark.parametrize("tied", [False, True])
def test_compression_and_the_heads_screen_are_counted(tmp_path, allocated, tied):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "vocab_size": 4096}
    folder = write_tiny_model(tmp_path, tie_word_embeddings=tied, **sizes)
    assert estimate(folder) == allocated(folder)
    assert estimate(folder, 8) == allocated(folder, 8)
