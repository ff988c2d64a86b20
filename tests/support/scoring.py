"""Measures quantization loss: the mean KL divergence from bfloat16, on real text.

The method matches llama.cpp's `llama-perplexity --kl-divergence`, so the results are comparable:
the text is split into chunks of 512 tokens, and the second half of each is scored.
"""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.checkpoints.sources import open_checkpoint
from tercet_engine.loading.machine import available_cores
from tercet_engine.models.decoder import load_decoder
from tercet_engine.models.families.registry import read_architecture
from tercet_engine.types.options import EngineOptions
from tercet_kernels.caches import BLOCK_SIZE
from tercet_kernels.interface import Batch, Capacity, Span
from tercet_kernels.selection import choose_backend
from tests.support.launch import DEFAULT_MODEL

CHUNK_TOKENS = 512


def scorer(
    model: str, backend_name: str, bits: int | None, dtype: str = "auto"
) -> Callable[[list[int]], torch.Tensor]:
    """Returns a function from tokens to next-token logits, over the second half of the tokens.

    The last position is left out, as in llama.cpp.
    """
    checkpoint = open_checkpoint(model, EngineOptions(), lambda: None)
    backend = choose_backend(backend_name, "auto", dtype, "bfloat16", available_cores())
    shape = read_architecture(checkpoint.config)
    decoder = load_decoder(shape, checkpoint.weights(shape.names), backend, CHUNK_TOKENS, bits)
    layout, length = backend.cache_layout(decoder.cache_specs), CHUNK_TOKENS // BLOCK_SIZE
    tables = [range(group * length, (group + 1) * length) for group in range(len(layout.windows))]
    caches = backend.caches(layout, max(len(tables), 1) * length)
    program = backend.record(
        lambda ops: decoder.forward(ops, caches), Capacity(*[CHUNK_TOKENS] * 3)
    )

    def score(tokens: list[int]) -> torch.Tensor:
        scored = len(tokens) // 2
        logits = program(Batch(tokens, [Span(0, len(tokens), tables, scored)]))
        return logits[: scored - 1].to("cpu", torch.float32, copy=True)

    return score


def divergence(exact: torch.Tensor, quantized: torch.Tensor) -> float:
    exact, quantized = exact.log_softmax(-1), quantized.log_softmax(-1)
    return float((exact.exp() * (exact - quantized)).sum(-1).mean())


def ours(model: str, backend: str, text: str, pieces: int) -> dict[str, float]:
    tokenizer = AutoTokenizer.from_pretrained(Checkpoint(model).folder)
    tokens = tokenizer.encode(text, verbose=False)
    if len(tokens) < pieces * CHUNK_TOKENS:
        raise SystemExit(
            f"the text has {len(tokens)} tokens, and {pieces * CHUNK_TOKENS} are needed"
        )
    exact = scorer(model, backend, None)
    quantized = {f"int{bits}": scorer(model, backend, bits) for bits in (8, 4)}
    means = dict.fromkeys(quantized, 0.0)
    for start in range(0, pieces * CHUNK_TOKENS, CHUNK_TOKENS):
        piece = tokens[start : start + CHUNK_TOKENS]
        expected = exact(piece)
        for name, score in quantized.items():
            means[name] += divergence(expected, score(piece)) / pieces
    return means


def llama_cpp(program: Path, files: list[Path], text: str, pieces: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "text").write_text(text)
        command = [program, "-f", path, "--kl-divergence-base", Path(folder) / "logits"]
        command += ["-c", str(CHUNK_TOKENS), "--chunks", str(pieces), "-t", str(available_cores())]

        def run(*arguments: str | Path) -> str:
            return subprocess.check_output(
                [*command, *arguments], stderr=subprocess.STDOUT
            ).decode()

        run("-m", files[0])
        reports = {file.stem: run("-m", file, "--kl-divergence") for file in files[1:]}
    return {name: float(re.findall(r"Mean\s+KLD:\s*(\S+)", r)[0]) for name, r in reports.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--pieces", type=int, default=16)
    parser.add_argument(
        "--llama-cpp",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="llama-perplexity, a bfloat16 GGUF of the model, and the GGUFs to compare with that",
    )
    options = parser.parse_args()
    text = options.text.read_text() if options.text else "\n".join(topics.values())
    means = ours(options.model, options.backend, text, options.pieces)
    if options.llama_cpp:
        means |= llama_cpp(options.llama_cpp[0], options.llama_cpp[1:], text, options.pieces)
    for name, mean in means.items():
        print(f"{name}: {mean:.5f}")


if __name__ == "__main__":
    main()
