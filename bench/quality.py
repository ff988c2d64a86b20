"""Measures quantization loss: the mean KL divergence from bfloat16, on real text.

The method matches llama.cpp's `llama-perplexity --kl-divergence`, so the results are comparable:
the text is split into chunks of 512 tokens, and the second half of each is scored.
"""

import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated

from transformers import AutoTokenizer
from typer import Option

from bench.common import cli
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.loading.machine import available_cores
from tests.support.launch import DEFAULT_MODEL
from tests.support.scoring import CHUNK_TOKENS, divergence, scorer


def ours(model: str, backend: str, text: str, pieces: int, cache: str) -> dict[str, float]:
    tokenizer = AutoTokenizer.from_pretrained(Checkpoint(model).folder)
    tokens = tokenizer.encode(text, verbose=False)
    if len(tokens) < pieces * CHUNK_TOKENS:
        raise SystemExit(
            f"the text has {len(tokens)} tokens, and {pieces * CHUNK_TOKENS} are needed"
        )
    exact = scorer(model, backend, None)
    quantized = {f"int{bits}": scorer(model, backend, bits) for bits in (8, 4)}
    if cache:
        quantized[f"{cache} KV cache"] = scorer(model, backend, None, kv_dtype=cache)
    means = dict.fromkeys(quantized, 0.0)
    for start in range(0, pieces * CHUNK_TOKENS, CHUNK_TOKENS):
        piece = tokens[start : start + CHUNK_TOKENS]
        expected = exact(piece)
        for name, score in quantized.items():
            means[name] += divergence(expected, score(piece)) / pieces
    return means


def theirs(program: Path, files: list[Path], text: str, pieces: int) -> dict[str, float]:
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


_LLAMA_CPP = "llama-perplexity, a bfloat16 GGUF of the model, and the GGUFs to compare with that."


def main(
    model: str = DEFAULT_MODEL,
    backend: str = "auto",
    text: Annotated[Path | None, Option(help="By default, Python's language reference.")] = None,
    pieces: Annotated[int, Option(min=1, help="The number of chunks.")] = 16,
    kv_cache_dtype: Annotated[str, Option(help="Also score this kind of KV cache.")] = "",
    llama_cpp: Annotated[list[Path] | None, Option(help=_LLAMA_CPP)] = None,
) -> None:
    content = text.read_text() if text else "\n".join(topics.values())
    means = ours(model, backend, content, pieces, kv_cache_dtype)
    if llama_cpp:
        means |= theirs(llama_cpp[0], llama_cpp[1:], content, pieces)
    for name, mean in means.items():
        print(f"{name}: {mean:.5f}")


if __name__ == "__main__":
    cli.run(main)
