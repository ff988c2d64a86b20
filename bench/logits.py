"""Compares a checkpoint's logits with transformers', on real text.

The error is relative to transformers in float32, which needs four bytes of memory for each weight.
"""

import argparse
import gc
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tercet_engine.checkpoints.checkpoint import Checkpoint
from tests.support.scoring import CHUNK_TOKENS, scorer


@torch.inference_mode()
def transformers_logits(model: str, dtype: str, tokens: list[int]) -> torch.Tensor:
    """At the positions that `scorer` gives."""
    theirs = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))
    logits: torch.Tensor = theirs(torch.tensor([tokens]), use_cache=False).logits
    return logits[0, -(len(tokens) // 2) : -1].float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=128, help=f"at most {CHUNK_TOKENS}")
    options = parser.parse_args()
    if not 4 <= options.tokens <= CHUNK_TOKENS:
        parser.error(f"--tokens must be from 4 to {CHUNK_TOKENS}")
    model, text = options.model, topics["with"] + topics["try"]
    tokens = AutoTokenizer.from_pretrained(Checkpoint(model).folder).encode(text)[: options.tokens]
    exact = transformers_logits(model, "float32", tokens)

    def report(name: str, logits: torch.Tensor) -> float:
        error = float((logits - exact).norm() / exact.norm())
        print(f"{name}: relative error {error:.2g}", flush=True)
        gc.collect()  # so that only one model is in memory at a time
        return error

    rounding = report("transformers in bfloat16", transformers_logits(model, "bfloat16", tokens))
    for backend, dtype, allowed in (
        ("reference", "float32", 1e-4),
        ("cpu", "bfloat16", 2 * rounding),
    ):
        logits = scorer(model, backend, None, dtype)(tokens)
        if not report(f"{backend} in {dtype}", logits) < allowed:
            raise SystemExit(f"that is more than the {allowed:.2g} allowed")


if __name__ == "__main__":
    main()
