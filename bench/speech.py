"""Compares speech to text with faster-whisper's, greedy on both sides, on a CPU.

It needs `pip install faster-whisper`, and espeak-ng, which speaks the recordings. The sides
alternate, and each figure is the median round's. The first picks faster-whisper's set-up.
"""

import io
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from bench.common import cli
from tercet_engine import BlockingEngine
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.loading.machine import available_cores
from tests.support.speech import RATE, SENTENCES, recorded, spoken, word_errors

Precision = cli.one_of(["default", "int8"])
# How many files are sent at once, the sentences in each, and the peer's set-ups that suit that.
WORKLOADS = {
    "one file": (1, 16, ("plain", "batched")),
    "eight at once": (8, 5, ("plain", "a worker a core")),
}

Transcribe = Callable[[bytes], str]


def recordings(files: int, sentences: int) -> tuple[list[bytes], list[str], float]:
    """The files, their texts, and their seconds in all."""
    texts = [random.Random(seed).sample(SENTENCES, sentences) for seed in range(files)]
    sounds = [np.concatenate([spoken(each, pause=0.3) for each in text]) for text in texts]
    return [*map(recorded, sounds)], [*map(" ".join, texts)], sum(map(len, sounds)) / RATE


def faster_whisper(model: str, precision: str, parent: Path) -> Iterator[tuple[str, Transcribe]]:
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    if not (folder := parent / Path(model).name).exists():
        source = str(Checkpoint(model).weight_files()[0].parent)
        TransformersConverter(source, copy_files=["tokenizer.json"]).convert(str(folder))

    def transcribe(peer: Any, audio: bytes) -> str:
        options = {"beam_size": 1, "temperature": 0, "without_timestamps": False}
        segments, _ = peer.transcribe(io.BytesIO(audio), language="en", **options)
        return "".join(segment.text for segment in segments)

    kind, cores = "int8" if precision == "int8" else "float32", available_cores()
    load = partial(WhisperModel, str(folder), "cpu", compute_type=kind)
    yield "plain", partial(transcribe, whole := load(cpu_threads=cores))
    yield "batched", partial(transcribe, BatchedInferencePipeline(whole))
    yield "a worker a core", partial(transcribe, load(cpu_threads=1, num_workers=cores))


def timed(transcribe: Transcribe, files: Sequence[bytes]) -> tuple[float, str]:
    with ThreadPoolExecutor(len(files)) as pool:
        began = time.perf_counter()
        text = " ".join(pool.map(transcribe, files))
        return time.perf_counter() - began, text


def compare(model: str, precision: str, rounds: int, folder: Path | None) -> None:
    with ExitStack() as stack:
        quantize = "int8" if precision == "int8" else None
        engine = stack.enter_context(BlockingEngine(model, quantize=quantize, device="cpu"))
        sides = {"ours": lambda audio: engine.transcribe(audio, language="en").text}
        sides |= faster_whisper(model, precision, folder) if folder else {}
        for transcribe in sides.values():
            transcribe(recorded(spoken("Hello there.")))
        for workload, (count, sentences, set_ups) in WORKLOADS.items():
            files, texts, seconds = recordings(count, sentences)
            first = {
                name: timed(sides[name], files) for name in ("ours", *set_ups) if name in sides
            }
            names = ["ours", *sorted({*first} - {"ours"}, key=first.__getitem__)[:1]]
            runs = [[first[name] for name in names]]
            runs += [[timed(sides[name], files) for name in names] for _ in range(rounds - 1)]
            results = []
            for name, own in zip(names, zip(*runs, strict=True), strict=True):
                speed = seconds / statistics.median(took for took, _ in own)
                results.append((speed, word_errors(own[0][1], " ".join(texts)), name))
            (speed, errors, _), *peers = results
            row = f"{Path(model).name} | {precision} | {workload} | {speed:.1f} | {errors:.1%}"
            for best, its_errors, name in peers:
                row += f" | {best:.1f} ({name}) | {its_errors:.1%} | {speed / best:.2f}"
            print(f"| {row} |", flush=True)


def main(
    models: list[str] = ("openai/whisper-base", "openai/whisper-small"),
    precisions: list[Precision] = tuple(Precision),
    rounds: cli.Rounds = 3,
    peer: Annotated[bool, Option(help="Also run faster-whisper.")] = True,
    folder: Annotated[Path, Option(help="Keeps its converted models.")] = Path("build/speech"),
) -> None:
    print("| Times real time | Weights | Work | Tercet | WER | faster-whisper | WER | Ratio |")
    print("| --- " * 8 + "|")
    for model in models:
        for precision in precisions:
            compare(model, precision, rounds, folder if peer else None)


if __name__ == "__main__":
    cli.run(main)
