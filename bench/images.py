"""Times an image's first token, from the file's bytes, beside transformers on the same threads.

Run it with nothing else running. Only ratios from one run mean anything.
"""

import io
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import tokenizers
import torch
import transformers
import trio
from PIL import Image
from rich.console import Console
from rich.table import Table
from typer import Option

from bench.common import cli
from tercet_engine import IMAGE, Chat, Engine, Sampling, open_engine
from tercet_engine.checkpoints import transformers_internals
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tests.support.shapes import SHAPES
from tests.support.tiny_model import write_tiny_tokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QWEN_SHAPE = "qwen3.5-0.8b"
_QWEN_TOWER = {
    "depth": 12,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_heads": 12,
    "out_hidden_size": 1024,
    "patch_size": 16,
    "num_position_embeddings": 2304,
}
_QWEN_PROCESSOR = {
    "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
_PROCESSORS = {"idefics3": "Idefics3", "smolvlm": "SmolVLM", "gemma3": "Gemma3"}  # or Qwen's


class Timing(NamedTuple):
    first_token: float
    image: float
    """The part of it that comes before the decoder: preprocessing, and the tower."""


def write_qwen(folder: Path) -> None:
    """Qwen3.5-0.8B's shape with random weights, and the tiny model's tokenizer."""
    write_tiny_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "preprocessor_config.json").write_text(json.dumps(_QWEN_PROCESSOR))
    config = transformers.AutoConfig.for_model(
        "qwen3_5",
        text_config=dict(SHAPES[QWEN_SHAPE]),
        vision_config=dict(_QWEN_TOWER),
        image_token_id=tokenizer.token_to_id("<|image_pad|>"),
        tie_word_embeddings=True,
    )
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    for name, weight in model.named_parameters():
        bound = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1
        weight.data.uniform_(-bound, bound).add_("norm" in name and name.endswith("weight"))
    model.save_pretrained(folder)


def photograph(seed: int, size: Sequence[int]) -> bytes:
    """A JPEG of smooth colours. Each seed gives other pixels, so no cache has them."""
    colours = np.random.default_rng(seed).integers(256, size=(24, 32, 3), dtype=np.uint8)
    Image.fromarray(colours).resize((size[0], size[1])).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def _chat(image: bytes, opening: str = "Look.") -> Chat:
    return Chat([{"role": "user", "content": f"{opening}{IMAGE}What is this?"}], images=[image])


async def with_tercet(engine: Engine, image: bytes) -> Timing:
    async def first_token(chat: Chat) -> float:
        began = time.perf_counter()
        async with engine.generate(chat, Sampling(max_tokens=1, temperature=0)) as stream:
            await anext(stream)
            return time.perf_counter() - began

    whole = await first_token(_chat(image))
    # The image's embeddings are now cached, but after other words its keys and values are not.
    return Timing(whole, whole - await first_token(_chat(image, "See.")))


class Transformers:
    """It is given the prompt's tokens, which are the same for every image of one size."""

    def __init__(self, folder: Path, dtype: str, token_ids: Sequence[int]) -> None:
        auto = transformers.AutoModelForImageTextToText
        self._model = auto.from_pretrained(folder, dtype=getattr(torch, dtype))
        name = _PROCESSORS.get(self._model.config.model_type, "Qwen2VL")
        processor = transformers_internals.find(f"{name}ImageProcessorPil")
        self._processor = processor.from_pretrained(folder)
        self._prompt = {"input_ids": (ids := torch.tensor([token_ids]))}
        if key := {"Qwen2VL": "mm_token_type_ids", "Gemma3": "token_type_ids"}.get(name):
            self._prompt[key] = (ids == self._model.config.image_token_id).long()
        self._decoder_began = 0.0
        self._model.get_decoder().register_forward_pre_hook(self._note_decoder)

    def _note_decoder(self, *_: Any) -> None:
        self._decoder_began = time.perf_counter()

    @torch.inference_mode()
    def time(self, image: bytes) -> Timing:
        began = time.perf_counter()
        pixels = self._processor(images=[Image.open(io.BytesIO(image))], return_tensors="pt")
        pixels.pop("num_crops", None)
        self._model(**self._prompt, **pixels.to(self._model.dtype), logits_to_keep=1)
        return Timing(time.perf_counter() - began, self._decoder_began - began)


async def measure(
    folder: Path, size: tuple[int, int], dtypes: Sequence[str], rounds: int, **options: Any
) -> dict[str, Any]:
    images = (photograph(seed, size) for seed in count())
    runs: dict[str, list[Timing]] = defaultdict(list)
    # The engine also sets PyTorch's threads.
    async with open_engine(folder, **options) as engine:
        token_ids = await engine.tokenize(_chat(next(images)))
        peers = {
            f"transformers {dtype}": Transformers(folder, dtype, token_ids) for dtype in dtypes
        }
        for _ in range(1 + rounds):  # interleaved, so that noise affects all equally
            image = next(images)
            for name in "Tercet", *peers:
                ran = peers[name].time(image) if name in peers else await with_tercet(engine, image)
                runs[name].append(ran)
                print(f"{name}: {ran.first_token:.2f} s, of which {ran.image:.2f} s", flush=True)
        return {
            "backend": engine.backend,
            "threads": torch.get_num_threads(),
            "prompt_tokens": len(token_ids),
            # The first round is a warm-up.
            "seconds": {name: [t._asdict() for t in each[1:]] for name, each in runs.items()},
        }


def show(report: dict[str, Any]) -> None:
    title = "{model} on {backend}, {threads} threads, {prompt_tokens} tokens".format(**report)
    table = Table("", "first token, s", "ratio", "image alone, s", "ratio", title=title)
    medians = {
        name: [statistics.median(run[part] for run in runs) for part in Timing._fields]
        for name, runs in report["seconds"].items()
    }
    for name, times in medians.items():
        pairs = zip(times, medians["Tercet"], strict=True)
        table.add_row(
            name, *(f"{x:.2f}" for theirs, ours in pairs for x in (theirs, theirs / ours))
        )
    Console().print(table)


def main(
    model: Annotated[
        str, Option(help=f"A SmolVLM, Gemma 3 or Qwen model, or {QWEN_SHAPE} for random weights.")
    ] = DEFAULT_MODEL,
    size: Annotated[tuple[int, int], Option(help="In pixels.")] = (1024, 768),
    backend: str = "auto",
    threads: int | None = None,
    rounds: cli.Rounds = 3,
    dtypes: Annotated[
        list[str], Option("--transformers", help="The dtypes that transformers runs in.")
    ] = ("bfloat16", "float32"),
    out: Annotated[Path | None, Option("--json", help="Also write the results here.")] = None,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        if model == QWEN_SHAPE:
            write_qwen(folder := Path(scratch))
        else:
            folder = Checkpoint(model).weight_files()[0].parent
        measuring = partial(measure, backend=backend, threads=threads)
        report = trio.run(measuring, folder, size, [*filter(None, dtypes)], rounds)
    show(report := {"model": model, **report})
    if out:
        out.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    cli.run(main)
