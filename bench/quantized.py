"""Measures a quantized checkpoint on `cpu`: its logprobs' error, and its weights' peak memory.

The error is against the same weights, dequantized, on `reference` in float32. Run it on Linux.
"""

import argparse
import gc
import re
from pathlib import Path
from pydoc_data.topics import topics

import torch

from tercet_engine.checkpoints.sources import open_checkpoint
from tercet_engine.loading.description import describe
from tercet_engine.loading.sizing import release_unused_memory
from tercet_engine.types.options import EngineOptions
from tests.support.scoring import CHUNK_TOKENS, scorer


def memory(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    model = parser.parse_args().model
    checkpoint = open_checkpoint(model, EngineOptions(), lambda: None)
    size = sum(path.stat().st_size for path in checkpoint.weight_files())
    text = topics["with"] + topics["try"]
    tokens = describe(checkpoint, 1).tokenizer.encode(text, add_special_tokens=True)[:CHUNK_TOKENS]

    release_unused_memory()
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = memory("VmRSS")
    score = scorer(model, "cpu", None)
    print(f"peak memory while loading: {(memory('VmHWM') - before) / size:.3f} times the files")

    found = score(tokens).log_softmax(-1)
    del score
    gc.collect()
    exact = scorer(model, "reference", None, "float32")(tokens).log_softmax(-1)
    actual = torch.tensor(tokens[-len(exact) :])[:, None]
    errors = (found - exact).gather(1, actual).abs()
    print(f"logprobs of the text's last {len(exact)} tokens: mean error {errors.mean():.4f}")


if __name__ == "__main__":
    main()
