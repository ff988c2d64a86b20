"""Compares a checkpoint's logits with transformers', on real text.

The error is relative to transformers in float32, which needs four bytes of memory for each weight.
"""

import gc
from pydoc_data.topics import topics
from typing import Annotated

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer import Option

from bench.common import cli
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tests.support.scoring import CHUNK_TOKENS, scorer


@torch.inference_mode()
def transformers_logits(model: str, dtype: str, tokens: list[int]) -> torch.Tensor:
    """At the positions that `scorer` gives."""
    theirs = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))
    logits: torch.Tensor = theirs(torch.tensor([tokens]), use_cache=False).logits
    return logits[0, -(len(tokens) // 2) : -1].float()


def main(model: str, tokens: Annotated[int, Option(min=4, max=CHUNK_TOKENS)] = 128) -> None:
    tokenizer = AutoTokenizer.from_pretrained(Checkpoint(model).folder)
    token_ids = tokenizer.encode(topics["with"] + topics["try"])[:tokens]
    exact = transformers_logits(model, "float32", token_ids)

    def report(name: str, logits: torch.Tensor) -> float:
        error = float((logits - exact).norm() / exact.norm())
        print(f"{name}: relative error {error:.2g}", flush=True)
        gc.collect()  # so that only one model is in memory at a time
        return error

    rounding = report("transformers in bfloat16", transformers_logits(model, "bfloat16", token_ids))
    for backend, dtype, allowed in (
        ("reference", "float32", 1e-4),
        ("cpu", "bfloat16", 2 * rounding),
    ):
        logits = scorer(model, backend, None, dtype)(token_ids)
        if not report(f"{backend} in {dtype}", logits) < allowed:
            raise SystemExit(f"that is more than the {allowed:.2g} allowed")


if __name__ == "__main__":
    cli.run(main)
