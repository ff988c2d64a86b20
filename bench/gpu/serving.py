"""Measures a server on a GPU, with a Llama 8B's dimensions and random weights. It needs 24 GB."""

import json
import random
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import trio
from safetensors.torch import save_file

from bench.common.completions import Endpoint
from bench.common.workloads import Workload
from bench.gpu.figures import Stage, run_stage
from tercet_engine.checkpoints.weights.dummy_weights import dummy_tokenizer
from tercet_engine.loading.memory.footprint import Footprint
from tercet_engine.models.families.registry import read_architecture
from tests.support.launch import SERVE, launch

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8192,
}
REHEARSAL = {
    **LLAMA_8B,
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}


def config_of(stage: Stage) -> dict[str, Any]:
    return LLAMA_8B if stage.on_gpu else REHEARSAL


@contextmanager
def serving(stage: Stage, *flags: str, fp8: bool = False) -> Iterator[Callable[..., float]]:
    """It yields a function that runs some streams, and gives their tokens per second."""
    config = config_of(stage)
    torch.cuda.empty_cache()

    def speed(streams: int, tokens: int) -> float:
        def prompt(length: int) -> list[int]:
            return random.choices(range(config["vocab_size"]), k=length)

        load = Workload(
            "", stage.size(streams, min(streams, 2)), 1, stage.size(16, 2), stage.size(tokens, 2)
        )
        [run] = trio.run(load.run, Endpoint(server.port).complete, prompt)
        return run.speed

    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        if fp8:
            write_fp8(Path(folder), config, stage.device)
        command = [*SERVE, folder, *flags, *([] if fp8 else ["--random-weights"])]
        command += ["--backend", "triton", "--device", stage.device, "--dtype", stage.dtype]
        with launch(command + ([] if stage.on_gpu else ["--kv-cache-tokens", "256"])) as server:
            if stage.on_gpu:
                speed(4, 16)
            yield speed


def write_fp8(folder: Path, config: dict[str, Any], device: str) -> None:
    """Like published FP8 checkpoints, it keeps the embeddings and the head in bfloat16."""
    hidden, inner, vocabulary = (config[f"{k}_size"] for k in ("hidden", "intermediate", "vocab"))
    kv = config["num_key_value_heads"] * config["head_dim"]
    shapes = {f"self_attn.{n}": (kv if n in "kv" else hidden, hidden) for n in "qkvo"}
    shapes |= {"mlp.gate": (inner, hidden), "mlp.up": (inner, hidden), "mlp.down": (hidden, inner)}

    def noise(shape: tuple[int, int], dtype: torch.dtype, scale: float = 1) -> torch.Tensor:
        return (torch.randn(shape, device=device) * scale).to(dtype).cpu()

    tensors = {"model.norm.weight": torch.ones(hidden)}
    for name in "model.embed_tokens", "lm_head":
        tensors[f"{name}.weight"] = noise((vocabulary, hidden), torch.bfloat16, hidden**-0.5)
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        for name in "input", "post_attention":
            tensors[f"{layer}.{name}_layernorm.weight"] = torch.ones(hidden)
        for name, shape in shapes.items():
            tensors[f"{layer}.{name}_proj.weight"] = noise(shape, torch.float8_e4m3fn)
            tensors[f"{layer}.{name}_proj.weight_scale"] = torch.tensor(shape[1] ** -0.5)
    save_file(tensors, folder / "model.safetensors")
    dummy_tokenizer(vocabulary).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    quantized = config | {"quantization_config": {"quant_method": "fp8"}}
    (folder / "config.json").write_text(json.dumps(quantized))


def one_and_many(stage: Stage, speed: Callable[..., float]) -> tuple[float, float]:
    rounds = range(stage.size(3, 1))
    return statistics.median(speed(1, 256) for _ in rounds), speed(64, 256)


def bfloat16(stage: Stage) -> None:
    bandwidth, shape = stage.bandwidth(), read_architecture(config_of(stage))
    # A decode step reads every weight except the embedding table, of which it needs one row.
    weight_bytes = 2 * (Footprint(shape).parameters - shape.vocabulary * shape.hidden)
    with serving(stage) as speed:
        single = statistics.median(speed(1, 256) for _ in range(stage.size(3, 1)))
        source = f"{single:.0f} tokens/s, and {bandwidth / 1e9:.0f} GB/s"
        stage.report("batch-1 decode / bandwidth", single * weight_bytes / bandwidth, source, 0.8)
        with utilization(stage) as readings:
            total = speed(256, 1024)
    stage.report("256 streams, tokens/s", total, "over HTTP")
    if stage.on_gpu and not readings:
        raise RuntimeError("nvidia-smi gave no readings of the GPU's utilization")
    if readings:  # the first and the last span the time before and after the load
        busy = statistics.mean(readings[len(readings) // 8 : len(readings) * 7 // 8 + 1])
        stage.report("GPU busy, 256 streams", busy, "nvidia-smi", 0.95)


@cache
def baseline(stage: Stage) -> tuple[float, float]:
    with serving(stage) as speed:
        return one_and_many(stage, speed)


def compared(
    stage: Stage, name: str, flags: list[str], targets: tuple[float, float | None]
) -> None:
    usual = baseline(stage)
    with serving(stage, *flags, fp8=name == "FP8") as speed:
        found = one_and_many(stage, speed)
    for load, ours, theirs, target in zip(
        ("1 stream", "64 streams"), found, usual, targets, strict=True
    ):
        source = f"{ours:.0f} and {theirs:.0f} tokens/s"
        stage.report(f"{name} / bfloat16, {load}", ours / theirs, source, target)


@contextmanager
def utilization(stage: Stage) -> Iterator[list[float]]:
    """When the block exits, the list holds GPU utilization from 0 to 1, sampled every 100 ms."""
    readings: list[float] = []
    if not (stage.on_gpu and shutil.which("nvidia-smi")):
        yield readings
        return
    gpu = f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}"
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
    with subprocess.Popen(
        ["nvidia-smi", gpu, *query], stdout=subprocess.PIPE, text=True
    ) as monitor:
        try:
            yield readings
        finally:
            monitor.terminate()
        readings += [int(word) / 100 for word in monitor.communicate()[0].split() if word.isdigit()]


STAGES = {
    "serve": [bfloat16],
    "formats": [
        partial(compared, name="int4", flags=["--quantize", "int4"], targets=(2.2, None)),
        partial(compared, name="FP8", flags=[], targets=(1.6, None)),
        partial(compared, name="--exact", flags=["--exact"], targets=(0.9, 0.9)),
    ],
}

if __name__ == "__main__":
    run_stage(STAGES)
