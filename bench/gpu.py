"""Benchmarks the triton backend against its targets, on a Llama 8B with random weights.

`make gpu-check` runs this. It needs a GPU with 24 GB, and no network.
"""

import argparse
import json
import math
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import trio
from rich.console import Console
from rich.table import Table
from torch.nn import functional
from transformers import AutoModelForCausalLM, LlamaConfig

from bench.completions import Endpoint
from bench.launch import SERVE, launch
from bench.workloads import SAMPLING, Workload
from tercet_engine.models.families.registry import read_architecture
from tercet_engine.models.footprint import Footprint
from tercet_kernels.caches import BLOCK_SIZE, KVSpec
from tercet_kernels.gpu.attention import attention
from tercet_kernels.gpu.padding import Buffers
from tercet_kernels.interface import Batch, Capacity, Span
from tercet_kernels.selection import choose_backend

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


class Check:
    """The measurements. A rehearsal is a dry run on the CPU, whose results mean nothing."""

    def __init__(self, *, rehearsal: bool) -> None:
        self.on_gpu = not rehearsal
        self.device = "cuda" if self.on_gpu else "cpu"
        self.dtype = torch.bfloat16 if self.on_gpu else torch.float32
        self.config: dict[str, Any] = LLAMA_8B if self.on_gpu else REHEARSAL
        self.shape = read_architecture(self.config)
        tokens_out = 256 if self.on_gpu else 4
        self.single = Workload("single", 1, 1, 16, tokens_out)
        self.batch = Workload("batch", 64, 1, 64, tokens_out)

    def run(self) -> list[tuple[str, float, float, str]]:
        """Each result's name, value, target on an H100, and underlying measurements."""
        bandwidth = self.bandwidth()
        ours, theirs = self.attention_seconds(4096 if self.on_gpu else 32)
        single, batch, busy = self.serve()
        generate = self.transformers_speed()
        # A decode step reads every weight except the embedding table, of which it needs one row.
        embedding = self.shape.vocabulary * self.shape.hidden
        rate = single * (Footprint(self.shape).parameters - embedding) * self.dtype.itemsize
        return [
            (
                "batch-1 decode / memory bandwidth",
                *(rate / bandwidth, 0.75),
                f"{single:.0f} tokens/s; {bandwidth / 1e9:.0f} GB/s",
            ),
            (
                "prefill attention / PyTorch's",
                *(theirs / ours, 0.8),
                f"{ours * 1e3:.2f} ms; {theirs * 1e3:.2f} ms",
            ),
            ("GPU busy, 64 HTTP streams", busy, 0.95, "nvidia-smi"),
            (
                "batch 64 / transformers",
                *(batch / generate, 3),
                f"{batch:.0f} tokens/s; {generate:.0f} tokens/s",
            ),
        ]

    def seconds(self, work: Callable[[], object], repeats: int) -> float:
        """The mean time of a call, after one warm-up call."""
        wait = torch.cuda.synchronize if self.on_gpu else lambda: None
        work()
        wait()
        began = time.perf_counter()
        for _ in range(repeats if self.on_gpu else 1):
            work()
        wait()
        return (time.perf_counter() - began) / (repeats if self.on_gpu else 1)

    def bandwidth(self) -> float:
        """Bytes per second in a large device copy, counting both reads and writes."""
        source = torch.ones(2**29 if self.on_gpu else 2**10, device=self.device)
        return 2 * source.nbytes / self.seconds(partial(torch.empty_like(source).copy_, source), 20)

    def attention_seconds(self, tokens: int) -> tuple[float, float]:
        """Time our kernel and PyTorch's on one causal prefill, and check that they agree."""
        heads, kv_heads = self.config["num_attention_heads"], self.config["num_key_value_heads"]
        head_dim = self.shape.hidden // heads
        backend: Any = choose_backend("triton", self.device, "auto", None, 2)
        blocks = tokens // BLOCK_SIZE
        [cache] = backend.caches(backend.cache_layout([KVSpec(kv_heads, head_dim)]), blocks)
        cache.normal_()
        queries = cache.new_empty(tokens, heads * head_dim).normal_()
        buffers = Buffers(Capacity(tokens, 1, tokens), backend.device, backend.dtype)
        bucket = buffers.load(Batch([0] * tokens, [Span(0, tokens, [range(blocks)], True)]))
        scale = head_dim**-0.5
        ours = partial(
            attention, queries, cache, scale, None, buffers.inputs(bucket), backend.hardware
        )

        # [1, heads, tokens, head_dim] each. KV heads are repeated, as PyTorch is fastest that way.
        keys, values = (
            cache[-blocks:]
            .permute(1, 2, 0, 3, 4)
            .flatten(2, 3)
            .repeat_interleave(heads // kv_heads, dim=1)[:, None]
        )
        by_head = queries.unflatten(1, (heads, -1)).transpose(0, 1)[None].contiguous()
        theirs = partial(
            functional.scaled_dot_product_attention, by_head, keys, values, is_causal=True
        )
        expected = theirs()[0].transpose(0, 1).flatten(1)
        torch.testing.assert_close(ours(), expected, atol=0.03, rtol=0.03)
        return self.seconds(ours, 50), self.seconds(theirs, 50)

    def serve(self) -> tuple[float, float, float]:
        """Tokens per second with one stream and with 64, and GPU utilization with 64."""
        torch.cuda.empty_cache()
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "config.json").write_text(json.dumps(self.config))
            with launch([*SERVE, folder, "--random-weights", "--device", self.device]) as server:

                def speed(workload: Workload) -> float:
                    return trio.run(workload.run, Endpoint(server.port).complete, self.prompt).speed

                speed(self.batch)
                single, batch = (
                    statistics.median(speed(load) for _ in range(3))
                    for load in (self.single, self.batch)
                )
                with (
                    utilization()
                    if self.on_gpu and shutil.which("nvidia-smi")
                    else nullcontext([]) as readings
                ):
                    speed(Workload("streams", 64, 1, 64, 4 * self.batch.tokens_out))
        # The first and last readings span the time before and after the load.
        edge = len(readings) // 8
        return single, batch, statistics.mean(readings[edge : len(readings) - edge] or [math.nan])

    def prompt(self, tokens: int) -> list[int]:
        return random.choices(range(self.shape.vocabulary), k=tokens)

    def transformers_speed(self) -> float:
        with torch.device(self.device):
            config = LlamaConfig.from_dict(self.config)
            model = AutoModelForCausalLM.from_config(config, dtype=self.dtype).eval()
            prompts = torch.randint(
                self.shape.vocabulary, (self.batch.clients, self.batch.tokens_in)
            )
        generate = partial(
            model.generate,
            prompts,
            attention_mask=torch.ones_like(prompts),
            min_new_tokens=self.batch.tokens_out,
            max_new_tokens=self.batch.tokens_out,
            do_sample=True,
            pad_token_id=0,
            **SAMPLING,
        )
        return len(prompts) * self.batch.tokens_out / self.seconds(generate, 1)


@contextmanager
def utilization() -> Iterator[list[float]]:
    """When the block exits, the list holds GPU utilization from 0 to 1, sampled every 100 ms."""
    readings: list[float] = []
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="with TRITON_INTERPRET=1, no GPU")
    check = Check(rehearsal=parser.parse_args().rehearse)
    title = torch.cuda.get_device_name() if check.on_gpu else "A rehearsal: these mean nothing"
    table = Table("figure", "measured", "H100 target", "met", "from", title=title)
    for name, value, target, source in check.run():
        table.add_row(
            name, f"{value:.2f}", f"{target:g}", "yes" if value >= target else "NO", source
        )
    Console(width=110).print(table)


if __name__ == "__main__":
    main()
