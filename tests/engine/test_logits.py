"""Our decoder against transformers' own."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.tiny_model import write_tiny_model
from tercet_engine.models.checkpoint import Checkpoint
from tercet_engine.models.llama import load_decoder, read_architecture
from tercet_engine.models.weights import Weights
from tercet_kernels.cpu.loading import cpu_variants
from tercet_kernels.interface import Batch, Span
from tercet_kernels.selection import choose_backend

# The prompt goes in chunks that end here, and the logits at each end are compared.
ENDS = [1, 2, 19, 51, 52, 130, 131, 132, 150]
BACKENDS = [
    ("reference", "float32"),
    ("reference", "bfloat16"),
    *((name, "bfloat16") for name in cpu_variants() or ["cpu"]),
]
SHORT = {"original_max_position_embeddings": 64, "factor": 4.0}
SHAPES = {
    "plain": {},
    "odd sizes": {
        "hidden_size": 70,
        "intermediate_size": 131,
        "num_attention_heads": 5,
        "num_key_value_heads": 1,
        "head_dim": 18,
        "vocab_size": 401,
    },
    "tied, with biases": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "linear RoPE": {"rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "llama3 RoPE": {
        "rope_scaling": {
            "rope_type": "llama3",
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **SHORT,
        }
    },
    "YaRN": {"max_position_embeddings": 256, "rope_scaling": {"rope_type": "yarn", **SHORT}},
}
TOKENS = torch.randint(3, 256, (ENDS[-1],), generator=torch.Generator().manual_seed(0)).tolist()


def our_logits(model, backend_name, dtype, tokens):
    backend = choose_backend(backend_name, "cpu", dtype, None, 2)
    assert backend.name == backend_name
    checkpoint = Checkpoint(str(model))
    shape = read_architecture(checkpoint.config)
    decoder = load_decoder(shape, Weights(checkpoint.weight_files()), backend, len(tokens))
    caches = [backend.cache(layer, 10) for layer in shape.cache_shapes]
    program = backend.record(lambda ops: decoder.forward(ops, caches), len(tokens), 1)
    blocks = [7, 2, 9, 0, 4, 1, 8, 3, 6, 5]
    return torch.cat(
        [
            program(Batch(tokens[start:end], [Span(start, end - start, blocks, True)])).clone()
            for start, end in zip([0, *ENDS], ENDS, strict=False)
        ]
    ).float()


class Yardstick:
    def __init__(self, model, tokens):
        self.exact, rounded = (self._logits(model, tokens, d) for d in ("float32", "bfloat16"))
        self.allowed = {"float32": 1e-4, "bfloat16": 2 * self.error(rounded)}

    @torch.inference_mode()
    def _logits(self, model, tokens, dtype):
        theirs = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))
        return theirs(torch.tensor([tokens])).logits[0, [end - 1 for end in ENDS]].float()

    def error(self, logits):
        return float((logits - self.exact).norm() / self.exact.norm())


@pytest.mark.parametrize("shape", SHAPES)
def test_tiny_models_match_transformers(tmp_path, shape):
    model = write_tiny_model(tmp_path, **SHAPES[shape])
    yardstick = Yardstick(model, TOKENS)
    for backend, dtype in BACKENDS:
        error = yardstick.error(our_logits(model, backend, dtype, TOKENS))
        assert error < yardstick.allowed[dtype], (backend, dtype)


def test_smollm2_matches_transformers(smol):
    text = " ".join(f"On day {day} the ferry left the harbour before dawn." for day in range(15))
    tokens = AutoTokenizer.from_pretrained(smol).encode(text)[: ENDS[-1]]
    yardstick = Yardstick(smol, tokens)
    for backend, dtype in BACKENDS:
        error = yardstick.error(our_logits(smol, backend, dtype, tokens))
        assert error < yardstick.allowed[dtype], (backend, dtype)


@pytest.mark.parametrize(
    "mistake", [{"rope_theta": 20000.0}, {"attention_bias": False}, {"mlp_bias": False}]
)
def test_the_comparison_catches_a_wrong_rope_or_bias(tmp_path, mistake):
    model = write_tiny_model(tmp_path / "right", attention_bias=True, mlp_bias=True)
    wrong = shutil.copytree(model, tmp_path / "wrong")
    config = json.loads((model / "config.json").read_text())
    (wrong / "config.json").write_text(json.dumps(config | mistake))
    yardstick = Yardstick(model, TOKENS)
    for backend, dtype in BACKENDS:
        assert yardstick.error(our_logits(wrong, backend, dtype, TOKENS)) > yardstick.allowed[dtype]


def test_a_sharded_float16_checkpoint_matches_transformers(tiny, tmp_path):
    theirs = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float16)
    theirs.save_pretrained(tmp_path, max_shard_size="50KB")
    shutil.copy(tiny / "tokenizer.json", tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    yardstick = Yardstick(tmp_path, TOKENS)
    for backend, dtype in BACKENDS:
        error = yardstick.error(our_logits(tmp_path, backend, dtype, TOKENS))
        assert error < yardstick.allowed[dtype], (backend, dtype)
