"""Compares embedders' and rerankers' throughput with sentence-transformers', on a CPU.

Both get the same texts, in the same dtype and on the same cores, in alternating rounds. Each figure
is the best round's. Over HTTP, vectors come as JSON floats, and the client's time counts.
"""

import random
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any

import torch
import transformers
import trio
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from typer import Option

from bench.common import cli
from tercet_engine import Engine, open_engine
from tercet_engine.checkpoints.checkpoint import Checkpoint
from tercet_engine.loading.machine import available_cores
from tests.support.client import fetch
from tests.support.launch import SERVE, launch

REAL = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
# Published shapes and poolings, with random weights and MiniLM's tokenizer.
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "bert-base": ("cls", {"model_type": "bert"}),
    "xlm-roberta-base": ("mean", {"model_type": "xlm-roberta", "max_position_embeddings": 514}),
    "modernbert-base": ("mean", {"model_type": "modernbert"}),
    "qwen3-0.6b": (
        "lasttoken",
        {
            "model_type": "qwen3",
            "vocab_size": 30522,
            "hidden_size": 1024,
            "intermediate_size": 3072,
            "num_hidden_layers": 28,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
        },
    ),
}
Model = cli.one_of([*REAL, *SHAPES])
WORDS = {"short": (4, 20), "long": (100, 170)}  # the long ones just fit MiniLM's 256 tokens
QUERY = "how does a loop end early"
_WEIGHTS_TIMES_WORDS = 5e10  # in a round, which then takes about a second on two cores


def model_folder(name: str, parent: Path) -> Path:
    if name in REAL:
        return Checkpoint(REAL[name]).weight_files()[0].parent
    if not (folder := parent / name).exists():
        pooling, settings = SHAPES[name]
        config = transformers.AutoConfig.for_model(**settings)
        tokenizer = transformers.AutoTokenizer.from_pretrained(Checkpoint(REAL["minilm"]).folder)
        with tempfile.TemporaryDirectory() as base:
            transformers.AutoModel.from_config(config).save_pretrained(base)
            tokenizer.save_pretrained(base)
            stack = [modules.Transformer(base), modules.Pooling(config.hidden_size, pooling)]
            SentenceTransformer(modules=stack).save(str(folder), create_model_card=False)
    return folder


def sample_texts(kind: str, total_words: float) -> list[str]:
    words = [word for word in " ".join(topics.values()).split() if word.isalpha()]
    chance, (fewest, most) = random.Random(0), WORDS[kind]
    count = max(round(2 * total_words / (fewest + most)), 2)
    starts = [chance.randrange(len(words) - most) for _ in range(count)]
    return [" ".join(words[start : start + chance.randint(fewest, most)]) for start in starts]


async def through_engine(engine: Engine, texts: list[str]) -> int:
    if engine.reranks:
        return (await engine.rerank(QUERY, texts, truncate=True)).prompt_tokens
    return (await engine.embed(texts, truncate=engine.max_context)).prompt_tokens


async def over_http(port: int, reranks: bool, texts: list[str]) -> None:
    if reranks:
        body = {"query": QUERY, "documents": texts, "truncate": True}
        response = await fetch(port, "/v1/rerank", body)
    else:
        body = {"input": texts, "truncate_prompt_tokens": -1}
        response = await fetch(port, "/v1/embeddings", body)
    reply = await response.json()
    assert response.status == 200, reply


async def through_library(model: Any, texts: list[str]) -> None:
    if isinstance(model, CrossEncoder):
        model.predict([(QUERY, text) for text in texts])
    else:
        model.encode(texts)


async def compare(name: str, folder: Path, dtype: str, port: int, rounds: int) -> None:
    kind = CrossEncoder if name == "cross-encoder" else SentenceTransformer
    theirs = kind(str(folder), device="cpu", model_kwargs={"dtype": getattr(torch, dtype)})
    weights = sum(x.numel() for key, x in theirs.named_parameters() if "embed" not in key)
    async with open_engine(folder, dtype=dtype, device="cpu") as engine:
        contenders: list[Callable[[list[str]], Awaitable[object]]] = [
            partial(through_library, theirs),
            partial(through_engine, engine),
            partial(over_http, port, engine.reranks),
        ]
        for length in WORDS:
            texts = sample_texts(length, _WEIGHTS_TIMES_WORDS / weights)
            tokens, best = await through_engine(engine, texts), [0.0] * len(contenders)
            for _ in range(rounds):
                for index, run in enumerate(contenders):
                    began = time.perf_counter()
                    await run(texts)
                    best[index] = max(best[index], tokens / (time.perf_counter() - began))
            ours = " | ".join(f"{rate:.0f} ({rate / best[0]:.2f}x)" for rate in best[1:])
            inputs = f"{len(texts)} of {tokens / len(texts):.0f} tokens"
            row = f"{name} | {dtype} | {engine.backend} | {inputs} | {best[0]:.0f} | {ours}"
            print(f"| {row} |", flush=True)


def main(
    models: list[Model] = tuple(Model),
    dtypes: list[str] = ("float32", "bfloat16"),
    rounds: cli.Rounds = 3,
    folder: Annotated[Path, Option(help="Keeps the random models.")] = Path("build/encoders"),
) -> None:
    torch.set_num_threads(available_cores())
    transformers.logging.disable_progress_bar()
    print("| Tokens/s | dtype | Backend | Inputs | sentence-transformers | Engine | HTTP |")
    print("| --- " * 7 + "|")
    for name in models:
        model = model_folder(name, folder)
        for dtype in dtypes:
            with launch([*SERVE, model, "--dtype", dtype, "--device", "cpu"]) as server:
                trio.run(compare, name, model, dtype, server.port, rounds)


if __name__ == "__main__":
    cli.run(main)
