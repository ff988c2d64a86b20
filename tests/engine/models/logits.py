"""Logits from our decoder and from transformers', and how far apart they may be."""

import random
from contextlib import contextmanager, nullcontext
from itertools import cycle, pairwise

import torch
from transformers import AutoModelForCausalLM

from tercet_engine.checkpoints.sources import open_checkpoint
from tercet_engine.models.decoder import load_decoder
from tercet_engine.models.families.registry import read_architecture
from tercet_engine.models.shard import UNSHARDED
from tercet_engine.types.options import EngineOptions
from tercet_kernels.cpu.loading import cpu_variants
from tercet_kernels.interface import Batch, Capacity, Span
from tercet_kernels.selection import choose_backend

BACKENDS = [
    ("reference", "float32"),
    ("reference", "bfloat16"),
    *((name, "bfloat16") for name in cpu_variants() or ["cpu"]),
]
# The prompt goes in chunks that end here, and the logits at each end are compared.
ENDS = [1, 2, 19, 51, 52, 130, 131, 132, 150]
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


@contextmanager
def unwritten_memory_as_nan():
    """So that a result which depends on padding fails every time, and not by chance."""
    torch.use_deterministic_algorithms(True, warn_only=True)  # it fills what `empty` returns
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def our_logits(
    model,
    backend_name,
    dtype,
    tokens,
    device="cpu",
    bits=None,
    adapters=(),
    adapter=-1,
    shard=UNSHARDED,
):
    backend = choose_backend(backend_name, device, dtype, None, 2)
    assert backend.name == backend_name
    checkpoint = open_checkpoint(str(model), EngineOptions(), lambda: None)
    shape = read_architecture(checkpoint.config)
    decoder = load_decoder(
        shape, checkpoint.weights(shape.names), backend, len(tokens), bits, adapters, shard
    )
    layout = backend.cache_layout(decoder.cache_specs)
    groups, size = len(layout.windows), layout.state_blocks
    count = 10 * groups + 2 * size
    blocks = random.Random(0).sample(range(count), count)
    tables = [blocks[10 * group :][:10] for group in range(groups)]
    state, slots = (), cycle([blocks[10 * groups :][:size], blocks[10 * groups + size :]])
    caches = backend.caches(layout, count)
    program = backend.record(lambda ops: decoder.forward(ops, caches), Capacity(80, 1, 160))
    logits, is_interpreted = [], (backend_name, device) == ("triton", "cpu")
    for start, end in pairwise([0, *(end for end in ENDS if end <= len(tokens))]):
        saves = [(end - start, next(slots))] if size else []
        span = Span(start, end - start, tables, 1, state, saves)
        batch = Batch(tokens[start:end], [span], adapters=[adapter] * (end - start))
        with unwritten_memory_as_nan() if is_interpreted else nullcontext():
            logits.append(program(batch)[:1].clone())
        state = saves[0][1] if saves else ()
    return torch.cat(logits).to("cpu", torch.float32)


class ReferenceLogits:
    def __init__(self, model, tokens, wrap=lambda theirs: theirs, auto_class=AutoModelForCausalLM):
        self._wrap, self._auto_class = wrap, auto_class
        self.exact, rounded = (self._logits(model, tokens, d) for d in ("float32", "bfloat16"))
        self.allowed = {"float32": 1e-4, "bfloat16": 2 * self.error(rounded)}
        self.allowed["float16"] = self.error(rounded) / 2  # it has three more bits

    @torch.inference_mode()
    def _logits(self, model, tokens, dtype):
        theirs = self._wrap(self._auto_class.from_pretrained(model, dtype=getattr(torch, dtype)))
        return (
            theirs(torch.tensor([tokens]), use_cache=False)
            .logits[0, [end - 1 for end in ENDS if end <= len(tokens)]]
            .float()
        )

    def error(self, logits):
        return float((logits - self.exact).norm() / self.exact.norm())
